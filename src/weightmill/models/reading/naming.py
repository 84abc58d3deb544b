"""llama.cpp's name for each row of a table."""

import re
from collections.abc import Mapping
from functools import cache

from weightmill.models.reading.rows import Weight

_LAYER = re.compile(r"^.*?\b\d+\.")


def gguf_name(row: Weight, architecture: str, prefix: str) -> str:
    """Without its ending. `prefix` is the family's."""
    if row.name:
        return row.block + row.name
    module = row.modules[0]
    first_layer = re.sub(r"\b\d+\.", "0.", module, count=1)
    spellings = (prefix + first_layer, first_layer, _LAYER.sub("model.layers.0.", module))
    for names in (_standard_names(architecture), _standard_names("llama")):
        if name := next(filter(None, map(names.get, spellings)), None):
            return row.block + name.removeprefix("blk.0.")
    raise LookupError(f"gguf has no name for {module} in {architecture}: give the row its own")


@cache
def _standard_names(architecture: str) -> Mapping[str, str]:
    """Empty for an architecture that is newer than the gguf package."""
    from gguf import MODEL_ARCH_NAMES, TensorNameMap  # Not every format needs this import.

    known = [arch for arch, name in MODEL_ARCH_NAMES.items() if name == architecture]
    mapping = TensorNameMap(known[0], 1).mapping if known else {}
    return {module: name for module, (_, name) in mapping.items()}
