"""The tokens by id: a tokenizer's own, those added to it, and padding up to the embedding."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from weightmill.errors import Problems, WeightmillError, warn
from weightmill.sources.tokenizers.declarations import ROLES, Added, Declarations
from weightmill.sources.tokenizers.vocabulary import TokenType

_PADDING = re.compile(r"(?i)[<\[]\|?(pad|padding|pad_token)\|?[>\]]")
# Published text models keep the placeholders of their multimodal kin, without a row.
_PLACEHOLDER = re.compile(r"<(image|audio)_soft_token>")


@dataclass(frozen=True)
class Table:
    ids: dict[str, int]  # every real token, in the order of ids
    tokens: tuple[str, ...]  # one per embedding row
    types: list[TokenType]
    added: Mapping[int, Added]
    special: dict[str, int]
    named: dict[str, str]  # as a chat template names them
    stop_ids: tuple[int, ...]


def tabulate(
    own: Mapping[str, int], added: Mapping[int, Added], declared: Declarations, rows: int, file: str
) -> Table:
    """Join a tokenizer's own tokens with the added and the declared ones. No id moves."""
    ids = dict(own)
    names = dict(zip(ids.values(), ids, strict=True))
    if len(names) != len(ids):
        twin = next(name for name, number in ids.items() if names[number] != name)
        raise ValueError(f"{twin!r} and {names[ids[twin]]!r} both have id {ids[twin]}")
    added = _with_added(ids, names, {**declared.added, **added}, file)
    roles = {role: name for role, name in declared.assumed_roles.items() if name in ids}
    roles.update(declared.roles)
    for name in (*roles.values(), *declared.special_names):
        if name not in ids:  # transformers appends it, and so must we to give the same ids.
            ids[name] = max(names) + 1
            names[ids[name]] = name
        token = added.setdefault(ids[name], Added(name, special=True, normalized=False))
        if name in roles.values():
            added[ids[name]] = replace(token, special=True)
    in_use = {name for role, name in roles.items() if role != "pad"}
    for number, name in [(number, names[number]) for number in added if number >= rows]:
        is_padding = name == roles.get("pad") or _PADDING.fullmatch(name)
        if name in own or name in in_use or not (is_padding or _PLACEHOLDER.fullmatch(name)):
            continue
        del ids[name], names[number], added[number]
        if is_padding:
            warn(
                f"The added token {name!r} has id {number}, beyond the {rows} rows of the "
                "embedding. It only fills space, so it is left out."
            )
    _refuse_beyond(names, own, rows, file)

    tokens = list(map(names.get, range(rows)))
    types = [TokenType.NORMAL] * rows
    if len(names) < rows:
        for number in set(range(rows)).difference(names):
            tokens[number], types[number] = _unused_name(number, ids), TokenType.UNUSED
    for number, token in added.items():
        types[number] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    special = {role: number for role, number in declared.role_ids.items() if number in names}
    special.update((role, ids[name]) for role, name in roles.items() if name in ids)
    if list(names) != sorted(names):
        ids = {names[number]: number for number in sorted(names)}
    named = {**declared.named, **{f"{role}_token": name for role, name in roles.items()}}
    return Table(
        ids=ids,
        tokens=tuple(tokens),  # type: ignore[arg-type]  # the gaps were filled above
        types=types,
        added=dict(sorted(added.items())),
        special={role: special[role] for role in ROLES if role in special},
        named=dict(sorted(named.items())),
        stop_ids=tuple(sorted(names.keys() & {special.get("eos", -1), *declared.stop_ids})),
    )


def _with_added(
    ids: dict[str, int], names: dict[int, str], added: dict[int, Added], file: str
) -> dict[int, Added]:
    problems = Problems()
    for number, token in sorted(added.items()):
        name = token.content
        if names.setdefault(number, name) != name:
            clash = f"which belongs to {names[number]!r}"
        elif ids.setdefault(name, number) != number:
            clash = f"but also id {ids[name]}"
        else:
            continue
        problems.add(
            f"The added token {name!r} has id {number}, {clash} in {file}. The tokenizer's files "
            "do not belong together: save the tokenizer again."
        )
    problems.raise_if_any()
    return added


def _refuse_beyond(names: Mapping[int, str], own: Mapping[str, int], rows: int, file: str) -> None:
    if set(map(type, names)) != {int} or min(names) < 0:
        raise ValueError("it needs tokens, with ids that are whole numbers from 0")
    if max(names) >= rows:
        beyond = sorted(number for number in names if number >= rows)
        others = f" (as do {len(beyond) - 1} more, up to {beyond[-1]})" if beyond[1:] else ""
        name = names[beyond[0]]
        raise WeightmillError(
            f"The token {name!r} {'of' if name in own else 'that is added to'} {file} has id "
            f"{beyond[0]}, and lies beyond the {rows} rows of the embedding{others}. Call "
            "resize_token_embeddings before saving the model, or use the tokenizer that it was "
            "trained with. If it comes from a LoRA adapter, save the adapter again with "
            "save_embedding_layers=True."
        )


def _unused_name(number: int, taken: Mapping[str, int]) -> str:
    name = f"[PAD{number}]"
    while name in taken:
        name += "_"
    return name
