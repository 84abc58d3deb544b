"""Builds of published models, beside the floor and the peers."""

import shutil
from pathlib import Path

from huggingface_hub import snapshotdownload

from benchmarks.bench import Bench, script, workflow
from benchmarks.rows import Row, disk_rows, floor_row, idle_row, memory_row, peer_row
from weightmill.sources.checkpoints.safetensors import read_header

GRANITE = ("ibm-granite/granite-3.1-1b-a400m-instruct", "0da7a48b0276d500ce5922fd2b33944091fc6c09")
SMOLLM2 = ("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac")
EDITED_TENSOR = "model.layers.11.block_sparse_moe.input_linear.weight"
CONVERTER = "llama.cpp's converter"
MLX_SCRIPT = "a script on MLX"


def download(repo: str, commit: str) -> Path:
    patterns = ["model.safetensors", "config.json", "*token*.json", "vocab.json", "merges.txt"]
    return Path(snapshotdownload(repo, revision=commit, allow_patterns=patterns))


def _convert(bench: Bench, name: str, source: Path) -> None:
    if bench.llama_cpp is not None:
        converter = bench.llama_cpp / "convert_hf_to_gguf.py"
        command = script(converter, source, "--outtype", "q8_0", "--outfile", "model.gguf")
        bench.fresh(f"{name}, {CONVERTER}", source, command)


def _converter_rows(bench: Bench, model: str, names: list[str], faster_by: float) -> list[Row]:
    if bench.llama_cpp is None:
        print(f"  not run: {CONVERTER}, which needs --llama-cpp")
        return []
    theirs = bench.median(f"{model}, {CONVERTER}")
    return [
        Row(name, bench.median(name), theirs, CONVERTER, "s", None, faster_by) for name in names
    ]


def _edit(source: Path, place: int) -> None:
    """Flip the lowest bit of one weight. A new place each time is never in the cache."""
    path = source / "model.safetensors"
    offset = read_header(path)[EDITED_TENSOR].offset + 2 * place
    with path.open("r+b") as file:
        file.seek(offset)
        low = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([low ^ 1]))


def granite(bench: Bench) -> list[Row]:
    """granite MoE to q8: empty cache, one tensor edited, nothing to do."""
    source = bench.scratch / "granite-edited"
    shutil.copytree(download(*GRANITE), source, copy_function=shutil.copyfile, dirs_exist_ok=True)
    pap, gguf = "granite to q8 .pap", "granite to q8 GGUF"
    for repeat in range(bench.repeats):
        for name, target in ((pap, "model.pap"), (gguf, "model.gguf")):
            size = bench.build(name, source, target, dtype="q8")
            command = workflow(source, target, dtype="q8")
            if repeat == 0:
                bench.idle(name, command)
            _edit(source, 2 * repeat + (name == gguf))
            bench.run(f"{name}, one tensor edited", command, r"\b[1-9]\d* of \d+ parts reused")
            bench.floor(f"{name}, floor", source, size)
        bench.build(f"{gguf}, keep_parts=false", source, "model.gguf", dtype="q8", keep_parts=False)
        _convert(bench, "granite", source)
    shutil.rmtree(source)
    return [
        *_converter_rows(bench, "granite", [pap, gguf], 4),
        *(floor_row(bench, name, 1.3) for name in (pap, gguf)),
        *(floor_row(bench, f"{name}, one tensor edited", 1, name) for name in (pap, gguf)),
        *(idle_row(bench, name, 1.3) for name in (pap, gguf)),
        memory_row(bench, "granite to q8", pap, gguf, f"{gguf}, keep_parts=false"),
        *disk_rows(bench, gguf, size),
    ]


def experts(bench: Bench) -> list[Row]:
    """granite MoE to output/experts."""
    source, name = download(*GRANITE), "granite to experts"
    for _ in range(bench.repeats):
        bench.floor(f"{name}, floor", source, bench.build(name, source, "experts"))
        bench.fresh(f"{name}, {MLX_SCRIPT}", source, script("mlx_experts.py", source))
    return [
        floor_row(bench, name, 2),
        peer_row(bench, name, MLX_SCRIPT, 1),
        memory_row(bench, name, name),
    ]


def smollm2(bench: Bench) -> list[Row]:
    """SmolLM2 to q8 GGUF and to ncnn."""
    source, gguf, ncnn = download(*SMOLLM2), "SmolLM2 to q8 GGUF", "SmolLM2 to ncnn"
    for _ in range(bench.repeats):
        bench.build(gguf, source, "model.gguf", dtype="q8")
        _convert(bench, "SmolLM2", source)
        size = bench.build(
            ncnn, source, "model.ncnn.param", "model.ncnn.bin", "model_tokenizer.bin"
        )
        bench.floor(f"{ncnn}, floor", source, size)
    return [
        *_converter_rows(bench, "SmolLM2", [gguf], 2),
        floor_row(bench, ncnn, 2),
        memory_row(bench, "SmolLM2", gguf, ncnn),
    ]
