"""Finding the rule that makes a local input, so that it runs before the plan."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from weightmill.configuration.sheet import READ_BY_SNAKEMAKE
from weightmill.store.signatures import signature

# What a rule with wildcards in the folder's name may write into it.
USUAL_FILES = (
    *("config.json", "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"),
    *("adapter_config.json", "adapter_model.safetensors", "tokenizer.json", "tokenizer.model"),
)


def made_by_rules(path: str, is_made: Callable[[str], bool], outputs: Sequence[str]) -> list[str]:
    """The path, a folder above it or files inside it, spelled as the rule that makes them does."""
    spellings = [os.path.relpath(path), os.path.abspath(path)]
    above = [str(each) for name in spellings for each in (Path(name), *Path(name).parents)]
    for name in above:
        for spelling in (name, f"./{name}", f"{name}/"):
            if is_plain(spelling) and Path(name).name not in ("", "..") and is_made(spelling):
                return [spelling]
    names = {os.path.basename(name) for name in outputs if is_plain(os.path.basename(name))}
    names |= set(os.listdir(path) if os.path.isdir(path) else ())
    inside = [f"{folder}/{name}" for folder in spellings for name in names]
    inside += [name for name in outputs if os.path.abspath(name).startswith(f"{spellings[1]}/")]
    meant = {name for name in inside if any(_is_meant(name, pattern) for pattern in outputs)}
    return sorted(name for name in meant if is_plain(name) and is_made(name))


def _is_meant(path: str, pattern: str) -> bool:
    """A pattern such as "{name}.json" matches a checkpoint's files only by accident."""
    start, end = pattern.partition("{")[0], pattern.rpartition("}")[2]
    is_specific = "/" in start or ("/" in end and os.path.basename(end) in USUAL_FILES)
    return is_specific and path.startswith(start) and path.endswith(end)


def is_plain(path: str) -> bool:
    return not READ_BY_SNAKEMAKE.search(path)


def can_be_input(path: str) -> bool:
    """Snakemake fails a job whose output is older than an input, as one from a fast clock is."""
    known = signature(path) if os.path.isabs(path) and is_plain(path) else None
    return known is not None and known[2] < time.time_ns() and not Path.cwd().is_relative_to(path)
