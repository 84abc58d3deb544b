"""output/vllm beside llm-compressor, which pins another transformers and so has its own Python."""

import json
import os
from pathlib import Path

from benchmarks.bench import Bench, command_line
from benchmarks.published import FAMILIES, download
from benchmarks.rows import Row, memory_row, peer_row
from weightmill.sources.checkpoints.safetensors import read_header
from weightmill.tensors.kernels.compressed import SCHEMES

MODEL, PEER, PYTHON = "ibm-granite/granite-4.0-350m", "llm-compressor", "LLM_COMPRESSOR_PYTHON"
MODEL_FREE = """
import sys
from llmcompressor import model_free_ptq
source, scheme, *ignore = sys.argv[1:]
model_free_ptq(source, "theirs", scheme.upper(), ignore=ignore, device="cpu")
"""


def _differing(ours: Path, theirs: Path) -> list[str]:
    first, second = (read_header(folder / "model.safetensors") for folder in (ours, theirs))
    return sorted(first.keys() ^ second.keys()) or [
        name for name in first if first[name].load().tobytes() != second[name].load().tobytes()
    ]


def vllm(bench: Bench) -> list[Row]:
    """granite-4.0-350m in each scheme of output/vllm."""
    python = os.environ.get(PYTHON)
    if python is None:
        raise SystemExit(f"The vllm group needs {PYTHON}: a Python that has llmcompressor 0.15.")
    source, ours = download(MODEL, FAMILIES[MODEL]), bench.folder / "output" / "vllm"
    names = {scheme: f"granite-4.0-350m to {scheme}" for scheme in SCHEMES}
    for repeat in range(bench.repeats):
        for scheme, name in names.items():
            bench.fresh(name, source, command_line(source, "vllm", scheme=scheme), " 0 of ")
            if repeat >= bench.slow_repeats:
                continue
            ignore = json.loads((ours / "config.json").read_text())["quantization_config"]["ignore"]
            bench.run(f"{name}, {PEER}", [python, "-c", MODEL_FREE, str(source), scheme, *ignore])
            if differing := _differing(ours, bench.folder / "theirs"):
                raise SystemExit(f"{name}: {differing[0]} is not {PEER}'s.")
    rows = [peer_row(bench, name, PEER, 5) for name in names.values()]
    return [*rows, memory_row(bench, "granite-4.0-350m to these schemes", *names.values())]
