"""The checks of a tokenizer: its vocabulary, and the ids that it gives the prompts."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from weightmill.formats.inputs import Sources
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.tokenizers.chat import Unrenderable, example_prompt
from weightmill.sources.tokenizers.codec import Codec
from weightmill.sources.tokenizers.declarations import CLASS_ROLES, read_text
from weightmill.sources.tokenizers.library import JsonTokenizer
from weightmill.sources.tokenizers.load import read_sentencepiece, read_vocabulary
from weightmill.verification.checks import Finding, NotRun
from weightmill.verification.declared import Declared, declared_by
from weightmill.verification.prompts import PROMPTS, SPECIAL
from weightmill.verification.reference import attempting, require_memory, require_torch

# From a text, and whether to frame it with such tokens as BOS, to its ids.
Encode = Callable[[str, bool], Sequence[int]]
_BYTE_FALLBACK = re.compile(r'"byte_fallback":\s*true')


class SourceTokenizer(NamedTuple):
    name: str
    encode: Encode


@dataclass(frozen=True)
class Chat:
    """What a conversation is rendered with."""

    template: str | None
    tokens: Mapping[str, str]  # by role


def chat_of(declared: Declared) -> Chat:
    return Chat(declared.templates.get("default"), declared.names)


def check_vocabulary(expected: Sequence[bytes], actual: Sequence[bytes]) -> Finding:
    pairs = enumerate(zip(expected, actual, strict=False))
    moved = [number for number, (true, found) in pairs if true != found]
    faults = []
    if len(actual) != len(expected):
        faults.append(f"the output has {len(actual)} tokens, and the source {len(expected)}")
    if moved:
        first = moved[0]
        faults.append(
            f"{len(moved)} tokens differ from the source's, and the first is token {first}: "
            f"{actual[first]!r:.60} for {expected[first]!r:.60}"
        )
    return Finding(faults, {"tokens": len(actual), "differing": len(moved)})


def check_ids(
    readings: Sequence[SourceTokenizer],
    runtime: str,
    encode: Encode,
    chats: tuple[Chat, Chat] | None = None,
    spaced_after: Sequence[str] = (),
) -> Finding:
    """`chats` are the source's and the output's, if the format matches special tokens in a text.

    `spaced_after` are tokens after which the runtime puts a space, whatever a file says.
    """
    texts = {name: (text, text, True) for name, text in PROMPTS.items()}
    faults, notes = [], list[str]()
    if chats is not None:
        try:
            texts |= _with_special_tokens(*chats, notes)
        except Unrenderable as error:
            faults.append(f"the output's chat template cannot be rendered: {error}")
    found = {name: list(encode(text, framed)) for name, (_, text, framed) in texts.items()}

    def departures(source: SourceTokenizer) -> tuple[list[str], list[str], int]:
        wrong, excused, count = [], [], 0
        for name, (text, _, framed) in texts.items():
            expected = list(source.encode(text, framed))
            count += len(expected)
            if found[name] == expected:
                continue
            if spaced_after and found[name] == source.encode(_spaced(text, spaced_after), framed):
                excused.append(
                    f"{runtime} puts a space after each special token of prompt '{name}', and "
                    "the source does not. No file can stop it"
                )
            else:
                wrong.append(departure(name, expected, found[name]))
        return wrong, excused, count

    results = {source.name: departures(source) for source in readings}
    closest = min(results, key=lambda name: len(results[name][0]))
    wrong, excused, count = results[closest]
    if closest != readings[0].name:
        notes.append(
            f"the source's tokenizer gives other ids in {readings[0].name} than in {closest}, and "
            f"the output follows {closest}"
        )
    figures = {
        "reference": closest,
        "runtime": runtime,
        "prompts": len(texts),
        "same_ids": len(texts) - len(wrong) - len(excused),
        "tokens": count,
    }
    return Finding([*faults, *wrong], figures, [*notes, *excused])


def departure(prompt: str, expected: list[int], found: list[int]) -> str:
    """In words, where two different lists of ids part."""
    place = next(n for n in range(len(expected) + 1) if expected[n : n + 1] != found[n : n + 1])
    return (
        f"prompt '{prompt}' has the ids {found[place : place + 4]} from position {place}, where "
        f"the source gives {expected[place : place + 4]}"
    )


def source_tokenizers(sources: Sources, rows: int) -> list[SourceTokenizer]:
    """The source's tokenizer in transformers, and in the library that wrote its file.

    An output must follow one of them throughout.
    """
    checkpoint, readings, reasons = sources.source, [], []
    if checkpoint.pap is not None:
        return [SourceTokenizer("the source .pap", Codec(sources.decoder().vocabulary).encode)]
    for read in (partial(_in_transformers, sources), partial(_by_its_file, checkpoint, rows)):
        try:
            readings.append(_with_trained_bos(read(), checkpoint))
        except NotRun as reason:
            reasons.append(reason)
    if not readings:
        raise reasons[0]
    if [reading.name for reading in readings] != ["transformers", "tokenizers"]:
        return readings
    # transformers 5 rebuilds the pipeline from the tokenizer's class, and can lose steps of it on
    # the way, such as SmolLM2's split of digits. It then judges only the texts with special
    # tokens, some of which it alone may know.
    rebuilt, saved = readings
    if all(rebuilt.encode(text, True) == saved.encode(text, True) for text in PROMPTS.values()):
        return readings

    def mixed(text: str, framed: bool) -> Sequence[int]:
        return (saved if framed else rebuilt).encode(text, framed)

    return [saved, SourceTokenizer("transformers", mixed)]


def _in_transformers(sources: Sources) -> SourceTokenizer:
    require_memory(0, 0, sources.settings.verify_memory)
    require_torch("The reference")
    from weightmill.verification.torch_models import tokenizer_of

    with attempting("transformers cannot load the source's tokenizer"):
        tokenizer = tokenizer_of(sources.source)

    def encode(text: str, framed: bool) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=framed, verbose=False))

    return SourceTokenizer("transformers", encode)


def _by_its_file(checkpoint: Checkpoint, rows: int) -> SourceTokenizer:
    files = checkpoint.companions
    with attempting("the source's tokenizer cannot be loaded"):
        if file := files.get("tokenizer.json"):
            return SourceTokenizer("tokenizers", JsonTokenizer(read_text(file)).encode)
        # What frames a text, and which tokens match in it, is declared beside such a model.
        if vocabulary := read_sentencepiece(checkpoint, rows):
            return SourceTokenizer("sentencepiece", Codec(vocabulary).encode)
        if "tiktoken.model" in files:  # for which transformers would run the checkpoint's code
            return SourceTokenizer(
                "tiktoken.model", Codec(read_vocabulary(checkpoint, rows)).encode
            )
    raise NotRun("only transformers reads the source's tokenizer")


def _with_trained_bos(reading: SourceTokenizer, checkpoint: Checkpoint) -> SourceTokenizer:
    """transformers 5 leaves out a BOS that only the files beside the tokenizer ask for."""
    declared, files = declared_by(checkpoint), checkpoint.companions
    options, asked = declared.options, declared.options.get("add_bos_token")
    kind = str(
        options.get("tokenizer_class", "" if "tokenizer.json" in files else "LlamaTokenizer")
    )
    usual = {} if "bos_token" in options else CLASS_ROLES.get(kind.removesuffix("Fast"), {})
    bos = declared.names.get("bos", usual.get("bos"))
    if "tokenizer.json" in files:
        is_gemmas = bos == "<bos>" and _BYTE_FALLBACK.search(read_text(files["tokenizer.json"]))
        asked = asked is True or bool(is_gemmas)
    elif asked is None:
        asked = "tokenizer.model" in files and "T5" not in kind
    start = list(reading.encode(bos, False)) if bos and asked else []
    bare, framed = (list(reading.encode("a", frames)) for frames in (False, True))
    if len(start) != 1 or framed[: len(bare)] != bare:
        return reading

    def encode(text: str, frames: bool) -> list[int]:
        return start * frames + list(reading.encode(text, frames))

    return reading._replace(encode=encode)


def _with_special_tokens(
    source: Chat, output: Chat, notes: list[str]
) -> dict[str, tuple[str, str, bool]]:
    """The source's text and the output's, which hold their own special tokens."""
    if source.template is not None:
        try:
            text = _rendered(source.template, source.tokens)
        except Unrenderable as error:
            notes.append(f"the source's chat template renders no conversation: {error}")
        else:
            tokens = {**source.tokens, **output.tokens}
            # A role that the source leaves empty is empty in its template too.
            tokens = {role: tokens[role] for role in source.tokens}
            return {"conversation": (text, _rendered(output.template or "", tokens), False)}
    with suppress(KeyError):
        return {"special": (SPECIAL.format(**source.tokens),) * 2 + (False,)}
    return {}


def _rendered(template: str, tokens: Mapping[str, str]) -> str:
    return example_prompt(template, {f"{role}_token": text for role, text in tokens.items()})


def _spaced(text: str, tokens: Sequence[str]) -> str:
    special = "|".join(map(re.escape, sorted(filter(text.__contains__, tokens), key=len)[::-1]))
    return re.sub(f"({special})(?!{special}|\\Z)", r"\1 ", text) if special else text
