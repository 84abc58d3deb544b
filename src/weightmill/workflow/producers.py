"""Finding the rule that makes a local input, so that it runs before the plan."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from weightmill.configuration.sheet import READ_BY_SNAKEMAKE

# What a rule with wildcards may write into a folder that is not there yet.
USUAL_FILES = (
    *("config.json", "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"),
    *("adapter_config.json", "adapter_model.safetensors", "tokenizer.json", "tokenizer.model"),
)


def made_by_rules(path: str, is_made: Callable[[str], bool], outputs: Iterable[str]) -> list[str]:
    """The path, a folder above it or files inside it, spelled as the rule that makes them does."""
    spellings = [os.path.relpath(path), os.path.abspath(path)]
    above = [str(each) for name in spellings for each in (Path(name), *Path(name).parents)]
    for name in above:
        for spelling in (name, f"./{name}", f"{name}/"):
            if is_plain(spelling) and Path(name).name not in ("", "..") and is_made(spelling):
                return [spelling]
    names = {*USUAL_FILES, *(os.listdir(path) if os.path.isdir(path) else ())}
    inside = [f"{folder}/{name}" for folder in spellings for name in names]
    inside += [name for name in outputs if os.path.abspath(name).startswith(f"{spellings[1]}/")]
    return sorted({name for name in inside if is_plain(name) and is_made(name)})


def is_plain(path: str) -> bool:
    return not READ_BY_SNAKEMAKE.search(path)
