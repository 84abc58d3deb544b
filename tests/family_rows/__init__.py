"""The rows of the families' proof, tests/families/test_proof.py.

Each other file in this folder has a `ROWS`, by the name that the test shows.
"""

import importlib
import os
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from models import TEXT, reference_logits, tiny_model
from support import current_llama_cpp, require

from weightmill.runtime import llama_cpp

PROMPT = TEXT[:180]
# Rows of 256 values are the narrowest that K-quants take.
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": None,
}


def saved_model(row, folder):
    return tiny_model(row.model_type, folder, spread=row.spread, auto=row.auto, **row.config)


def logits(row, source, path, **changes):
    ids, ours = llama_cpp.evaluate(path, PROMPT)
    assert len(ids) >= 64
    return ours, reference_logits(source, ids, auto=row.auto, **changes)


@dataclass(frozen=True)
class Row:
    model_type: str
    config: Mapping = field(default_factory=dict)  # for transformers' class
    auto: str = "AutoModelForCausalLM"
    spread: float = 0.06  # of the random weights
    # The largest error at f32, in standard deviations of transformers' results. ggml takes GELU
    # from a table of f16 values, so a family with GELU needs about 1e-2.
    tolerance: float = 1e-3
    # Changes to the config, each of which must give other results: the row shows what it sets.
    shows: tuple[Mapping, ...] = ()
    settings: Mapping = field(default_factory=dict)  # ours, such as the task
    lora: Mapping = field(default_factory=lambda: {"target_modules": "all-linear"})  # PEFT's
    # An option of a family that has another row: only its results at f32 are compared.
    variant: bool = False
    # The builds of llama.cpp that run it. The first also judges its quantising and verification.
    judges: tuple[str, ...] = ("9222", "current")
    # How output/mlx is proved: "converted" holds it to mlx_lm.convert and to transformers' logits,
    # and "run" to the logits alone. tests/formats/test_mlx.py lists the rows that say nothing.
    mlx: str | None = None
    mlx_tolerance: float = 1e-3
    make: Callable = saved_model  # (row, folder) -> the folder
    results: Callable = logits  # (row, source, GGUF file) -> llama.cpp's and transformers'


def use_judge(monkeypatch, judge):
    """Put that build's programs first on PATH."""
    if judge == "current":
        monkeypatch.setenv("PATH", str(current_llama_cpp()), prepend=os.pathsep)
    require(llama_cpp.EVALUATE)


def all_rows():
    names = (module.name for module in pkgutil.iter_modules(__path__))
    files = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return {name: row for file in files for name, row in file.ROWS.items()}
