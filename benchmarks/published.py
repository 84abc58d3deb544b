"""Builds of published models, beside the floor and the peers."""

import shutil
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.bench import Bench, command_line, script, workflow
from benchmarks.rows import Row, disk_rows, floor_row, idle_row, memory_row, peer_row
from weightmill.sources.checkpoints.safetensors import read_header

GRANITE = ("ibm-granite/granite-3.1-1b-a400m-instruct", "0da7a48b0276d500ce5922fd2b33944091fc6c09")
SMOLLM2 = ("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac")
FAMILIES = {
    "EleutherAI/pythia-70m": "a39f36b100fe8a5377810d56c3f4789b9c53ac42",
    "ibm-granite/granite-4.0-350m": "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
    "google-t5/t5-small": "df1b051c49625cf57a3d0d8d3863ed4d13564fe4",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "233902d25c440f23af6f7d6e94d2946bac0bee0a",
    "FacebookAI/xlm-roberta-base": "e73636d4f797dec63c3081bb6ed5c7b0bb3f2089",
}
EDITED_TENSOR = "model.layers.11.block_sparse_moe.input_linear.weight"
CONVERTER = "llama.cpp's converter"
MLX_SCRIPT = "a script on MLX"


def download(repo: str, commit: str) -> Path:
    patterns = ["model.safetensors", "*.json", "vocab.txt", "merges.txt", "*.model", "*.jinja"]
    found = snapshot_download(
        repo, revision=commit, allow_patterns=patterns, ignore_patterns=["onnx/*", "openvino/*"]
    )
    return Path(found)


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


def flip_a_bit(source: Path, place: int) -> None:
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
            flip_a_bit(source, 2 * repeat + (name == gguf))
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


def edit(bench: Bench) -> list[Row]:
    """granite MoE to q8 GGUF: one tensor edited, against an empty cache."""
    source = bench.scratch / "granite-edited"
    shutil.copytree(download(*GRANITE), source, copy_function=shutil.copyfile, dirs_exist_ok=True)
    commands = {
        "weightmill build": command_line(source, "model.gguf", dtype="q8"),
        "snakemake": workflow(source, "model.gguf", dtype="q8"),
    }
    for repeat in range(bench.repeats):
        for name, command in commands.items():
            bench.fresh(name, source, command, " 0 of ")
            flip_a_bit(source, repeat)
            bench.run(f"{name}, edited", command, r"\b[1-9]\d* of \d+ parts reused")
    shutil.rmtree(source)
    return [
        Row(
            f"granite to q8 GGUF, one tensor edited, by {name}",
            bench.median(f"{name}, edited"),
            bench.median(name),
            "an empty cache",
            "s",
            0.7,
        )
        for name in commands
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
    typed = f"{gguf}, by weightmill build"
    for _ in range(bench.repeats):
        bench.build(gguf, source, "model.gguf", dtype="q8")
        bench.fresh(typed, source, command_line(source, "model.gguf", dtype="q8"), " 0 of ")
        _convert(bench, "SmolLM2", source)
        size = bench.build(
            ncnn, source, "model.ncnn.param", "model.ncnn.bin", "model_tokenizer.bin"
        )
        bench.floor(f"{ncnn}, floor", source, size)
    return [
        *_converter_rows(bench, "SmolLM2", [gguf, typed], 2.5),
        floor_row(bench, ncnn, 2),
        memory_row(bench, "SmolLM2", gguf, ncnn),
    ]


def families(bench: Bench) -> list[Row]:
    """A published model of each further family, to q8 GGUF."""
    rows, names = [], []
    for repo, commit in FAMILIES.items():
        source, model = download(repo, commit), repo.partition("/")[2]
        names.append(name := f"{model} to q8 GGUF")
        # Starting is most of so short a build, so this times the command that users type.
        command = command_line(source, "model.gguf", dtype="q8", accept="token_types")
        for _ in range(bench.repeats):
            bench.fresh(name, source, command, " 0 of ")
            try:
                _convert(bench, model, source)
            except SystemExit:
                print(f"  {CONVERTER} fails on {model}")
        if f"{model}, {CONVERTER}" in bench.costs:
            rows += _converter_rows(bench, model, [name], 2)
    return [*rows, memory_row(bench, "These families", *names)]


def mlx(bench: Bench) -> list[Row]:
    """granite MoE to 4-bit MLX."""
    source, name, peer = download(*GRANITE), "granite to 4-bit MLX", "mlx_lm.convert"
    command = [sys.executable, "-m", "mlx_lm", "convert", "-q", "--hf-path", str(source)]
    for repeat in range(bench.repeats):
        bench.build(name, source, "mlx")
        if repeat < bench.slow_repeats:
            bench.fresh(f"{name}, {peer}", source, command)
    return [peer_row(bench, name, peer, 2), memory_row(bench, name, name)]
