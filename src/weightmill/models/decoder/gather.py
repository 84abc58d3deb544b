"""Finding each canonical tensor in a checkpoint, and accounting for all the others."""

import re
from collections.abc import Iterator, Mapping

from weightmill.dtypes import FLOATS
from weightmill.errors import Problems
from weightmill.models.decoder.anatomy import Slot, slots
from weightmill.models.decoder.model import DecoderConfig
from weightmill.models.reading.family import Family, Saved, spellings_of
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import reshape, slice_rows, transpose

# Left by DistributedDataParallel and torch.compile, in any order.
WRAPPERS = r"(?:module\.|_orig_mod\.)*"
NUMBER = re.compile(r"\d+(?=\.)")
MOST_NAMES_SHOWN = 8


def short_names(family: Family, names: Mapping[str, Tensor]) -> dict[str, str]:
    """Names as the family's table spells them -> names as they were saved."""
    prefix = re.compile(f"^{WRAPPERS}(?:{re.escape(family.prefix)})?{WRAPPERS}")
    return {prefix.sub("", name): name for name in sorted(names)}


def gather(
    family: Family,
    config: DecoderConfig,
    tensors: Mapping[str, Tensor],
    label: str,
    problems: Problems,
) -> dict[str, Tensor]:
    saved_as = short_names(family, tensors)
    table = {role: spellings_of(family.names, role) for role in family.names}
    found: dict[str, Tensor] = {}
    used: set[str] = set()
    missing: list[Slot] = []
    unfit: dict[str, list[str]] = {}
    for slot in slots(config):
        for saved, short in _candidates(table[slot.role], slot):
            if name := saved_as.get(short):
                if complaint := _unfit(tensors[name], saved, slot, config):
                    if name not in used:
                        unfit.setdefault(complaint, []).append(name)
                else:
                    found[slot.name] = _cut(tensors[name], saved, slot)
                used.add(name)
                break
        else:
            missing.append(slot)
    if missing:
        problems.add(
            f"{label} lacks {_listed(_expected_names(family, missing, saved_as))}. Its config.json "
            f"describes a {family.title} model that needs each: check that the checkpoint is "
            "complete and that config.json is its own."
        )
    for complaint, names in unfit.items():
        problems.add(f"{label}: {_listed(names)}: {complaint}")
    spare = [n for n in sorted(tensors) if n not in used and not _is_buffer(family, n)]
    if spare:
        problems.add(
            f"{label} holds {_listed(spare)}, which the {family.title} model in its config.json "
            "has no place for. Correct config.json, or remove what the model does not use."
        )
    return found


def _is_buffer(family: Family, name: str) -> bool:
    return any(name == ending or name.endswith(f".{ending}") for ending in family.ignored)


def _candidates(spellings: tuple[Saved, ...], slot: Slot) -> Iterator[tuple[Saved, str]]:
    for saved in spellings:
        module = saved.module.format(layer=slot.layer, expert=slot.expert)
        yield saved, f"{module}.bias" if slot.bias else f"{module}.weight"
        if saved.stacked:
            # transformers keeps stacked experts as bare parameters.
            yield saved, module


def _unfit(tensor: Tensor, saved: Saved, slot: Slot, config: DecoderConfig) -> str | None:
    shape = (slot.shape[0] * saved.parts, *slot.shape[1:])
    if saved.transposed:
        shape = shape[::-1]
    if saved.stacked and config.experts:
        shape = (config.experts.count, *shape)
    if tensor.dtype not in FLOATS:
        return (
            f"the type is {tensor.dtype}, and weights must be floats or FP8 with scales. Convert "
            "the checkpoint that this one was quantised from."
        )
    if tensor.shape != shape:
        return (
            f"the shape is {list(tensor.shape)}, and config.json implies {list(shape)}. Check that "
            "config.json belongs to these weights."
        )
    return None


def _cut(tensor: Tensor, saved: Saved, slot: Slot) -> Tensor:
    if saved.transposed and not slot.bias:
        tensor = transpose(tensor)
    if saved.parts == 1 and not saved.stacked:
        return tensor
    size = slot.shape[0]
    run = saved.part + ((slot.expert or 0) * saved.parts if saved.stacked else 0)
    if slot.bias:
        return reshape(slice_rows(reshape(tensor, (saved.parts, size)), run, run + 1), slot.shape)
    return slice_rows(tensor, run * size, (run + 1) * size)


def _expected_names(family: Family, missing: list[Slot], saved_as: Mapping[str, str]) -> list[str]:
    """Spelled as the checkpoint spells the same tensor of other layers, where it has one."""
    prefixes = {NUMBER.sub("", short): name[: -len(short)] for short, name in saved_as.items()}
    usual = family.prefix if family.prefix in prefixes.values() else ""
    names = []
    for slot in missing:
        shorts = [short for _, short in _candidates(spellings_of(family.names, slot.role), slot)]
        short = next((s for s in shorts if NUMBER.sub("", s) in prefixes), shorts[0])
        prefix = prefixes.get(NUMBER.sub("", short), "" if slot.role == "lm_head" else usual)
        names.append(prefix + short)
    return list(dict.fromkeys(names))


def _listed(names: list[str]) -> str:
    text = ", ".join(names[:MOST_NAMES_SHOWN])
    more = len(names) - MOST_NAMES_SHOWN
    return f"{text} and {more} more" if more > 0 else text
