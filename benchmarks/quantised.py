"""K-quants and a release, beside llama.cpp's converter and llama-quantize."""

import os
import shutil
from pathlib import Path

import numpy as np
from gguf import GGUFReader, GGUFWriter

from benchmarks.bench import Bench, script, workflow
from benchmarks.floor import read_all
from benchmarks.published import CONVERTER, GRANITE, download, flip_a_bit
from benchmarks.rows import Row, disk_rows, memory_row

QUANTIZE = "llama-quantize"
BOTH = f"the converter and {QUANTIZE}"
PLAIN, MEASURED, IQ4 = (
    f"granite to {each}" for each in ("q4_k_m", "q4_k_m with a matrix", "iq4_xs")
)
RELEASE = "granite to a release's four types"
OTHERS = ("q8_0", "q6_k", "q5_k_m")


def _write_matrix(model: Path, path: Path) -> None:
    """Random importances. No kernel's time depends on them, and a real matrix takes minutes."""
    writer, random = GGUFWriter(path, "none"), np.random.default_rng(0)
    writer.add_array("imatrix.datasets", ["random"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 512)
    for tensor in GGUFReader(model).tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) > 1:
            experts = int(tensor.shape[2]) if len(tensor.shape) == 3 else 1
            sums = random.lognormal(3, 1, (experts, int(tensor.shape[0])))
            writer.add_tensor(f"{tensor.name}.in_sum2", sums.astype(np.float32))
            writer.add_tensor(f"{tensor.name}.counts", np.full((experts, 1), 512, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _peers(bench: Bench, source: Path, matrix: Path, converter: Path) -> None:
    command = script(converter, source, "--outtype", "bf16", "--outfile", "exact.gguf")
    bench.fresh(f"granite to bf16, {CONVERTER}", source, command)
    _write_matrix(bench.folder / "exact.gguf", matrix)
    runs = {PLAIN: ("q4_k_m", []), MEASURED: ("q4_k_m", ["--imatrix", str(matrix)])}
    runs |= {IQ4: ("iq4_xs", [])} | {f"granite to {each}": (each, []) for each in OTHERS}
    for name, (dtype, flags) in runs.items():
        threads = str(len(os.sched_getaffinity(0)))
        bench.run(
            f"{name}, {QUANTIZE}", [QUANTIZE, *flags, "exact.gguf", "out.gguf", dtype, threads]
        )
        (bench.folder / "out.gguf").unlink()


def quants(bench: Bench) -> list[Row]:
    """granite MoE to q4_k_m, with a matrix, to iq4_xs, and to a release."""
    if bench.llama_cpp is None or not shutil.which(QUANTIZE):
        raise SystemExit(f"The quants group needs --llama-cpp, and {QUANTIZE} on PATH.")
    source, matrix = bench.scratch / "granite-edited", bench.scratch / "matrix.gguf"
    shutil.copytree(download(*GRANITE), source, copy_function=shutil.copyfile, dirs_exist_ok=True)
    lean, edited = f"{PLAIN}, keep_parts=false", f"{PLAIN}, one tensor edited"
    for repeat in range(bench.repeats):
        if repeat < bench.slow_repeats:
            _peers(bench, source, matrix, bench.llama_cpp / "convert_hf_to_gguf.py")
        size = bench.build(PLAIN, source, "model.gguf", dtype="q4_k_m")
        flip_a_bit(source, repeat)
        read_all(source)
        one_part = (
            r"(?s)\A(?:(?!rule serialize_weights).)*rule serialize_weights(?!.*rule serialize_w)"
        )
        bench.run(edited, workflow(source, "model.gguf", dtype="q4_k_m"), one_part)
        bench.build(lean, source, "model.gguf", dtype="q4_k_m", keep_parts=False)
        bench.build(MEASURED, source, "model.gguf", dtype="q4_k_m", imatrix=matrix)
        bench.build(IQ4, source, "model.gguf", dtype="iq4_xs")
        bench.build(RELEASE, source, "release", evaluation="none")
    shutil.rmtree(source)

    def beside(name: str, faster_by: float, *types: str) -> Row:
        theirs = [f"granite to bf16, {CONVERTER}", *(f"{each}, {QUANTIZE}" for each in types)]
        return Row(
            name, bench.median(name), sum(map(bench.median, theirs)), BOTH, "s", None, faster_by
        )

    alone = bench.median(f"{PLAIN}, {QUANTIZE}")
    return [
        beside(PLAIN, 8, PLAIN),
        Row(PLAIN, bench.median(PLAIN), alone, f"{QUANTIZE} alone", "s", None, 6),
        beside(MEASURED, 6, MEASURED),
        beside(IQ4, 6, IQ4),
        beside(RELEASE, 6, PLAIN, *(f"granite to {each}" for each in OTHERS)),
        memory_row(bench, "granite to these types", PLAIN, lean, edited, MEASURED, IQ4, RELEASE),
        *disk_rows(bench, PLAIN, size, (2.1, 1.3)),
    ]
