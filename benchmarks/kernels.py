"""The kernels on one core, against their twins, ggml, torch and MLX."""

import os
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.bench import Bench
from benchmarks.rows import Row
from tests.ggml_library import ggml_quantize
from weightmill.dtypes import NUMPY, Array
from weightmill.gguf_types import ENCODINGS
from weightmill.tensors.kernels.affine import quantize_affine
from weightmill.tensors.kernels.backend import twin_reason
from weightmill.tensors.kernels.cast import cast
from weightmill.tensors.kernels.fp8 import widen_fp8
from weightmill.tensors.kernels.ggml import quantize_q4_0, quantize_q8_0
from weightmill.tensors.kernels.lora import add_low_rank
from weightmill.tensors.kernels.q8 import dequantize_q8, quantize_q8
from weightmill.tensors.kernels.quants import quantize
from weightmill.tensors.kernels.transpose import transpose

# A band of 128 rows is one of the engine's chunks, and one row of FP8 blocks.
COLUMNS, BLOCK, RANK = 4096, 128, 16
UNIT = "ps a value"
FP8, AFFINE = "FP8 to BF16", "BF16 to 4-bit affine"
# The encodings that search for their scales: always, and only with an importance matrix.
SEARCHING = ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs")
GRIDS = tuple(name for name, kind in ENCODINGS.items() if kind.kernel == "grids")
SEARCHING_WITH_MATRIX = ("q4_0", "q4_1", "q5_0", "q5_1")
# Bits in a vector: their name, and the target for q4_k and q5_k. That of the others is 4.
VECTORS = {512: ("AVX-512", 12), 256: ("AVX2", 7), 128: ("128-bit vectors", None)}


def _time(kernel: Callable[[Any], object], inputs: Sequence[Any], rows: int, repeats: int) -> float:
    """CPU picoseconds for each value. The first pass warms up, and is not counted."""
    seconds = []
    for _ in range(2 * repeats):
        start = time.process_time()
        for each in inputs:
            kernel(each)
        seconds.append(time.process_time() - start)
    return statistics.median(seconds[1:]) / (rows * COLUMNS) * 1e12


def _bands(matrix: Array) -> list[Array]:
    return np.split(matrix, len(matrix) // BLOCK)


def kernels(bench: Bench) -> list[Row]:
    """Each C kernel against its twin, or against ggml, torch or MLX."""
    if reason := twin_reason():
        raise SystemExit(f"There are no C kernels to measure. {reason}")
    rows = BLOCK if bench.small else COLUMNS
    rng = np.random.default_rng(0)
    normal = rng.standard_normal((rows, COLUMNS), np.float32)
    matrix = (normal * 0.02).astype(NUMPY["BF16"])
    codes = (normal * 100).clip(-448, 448).astype(NUMPY["F8_E4M3"])
    scales = rng.uniform(1e-4, 3e-4, (rows // BLOCK, COLUMNS // BLOCK)).astype(np.float32)
    b, a = normal[:BLOCK, :RANK].copy(), normal[:RANK]
    bands = _bands(matrix)
    cases: dict[str, tuple[Callable[[Any], object], Sequence[Any]]] = {
        "BF16 to F16": (partial(cast, dtype=NUMPY["F16"]), bands),
        "BF16 transposed": (transpose, bands),
        "BF16 to q8": (quantize_q8, bands),
        "q8 to F32": (partial(dequantize_q8, count=bands[0].size), list(map(quantize_q8, bands))),
        "BF16 to Q8_0": (quantize_q8_0, bands),
        "BF16 to Q4_0": (quantize_q4_0, bands),
        FP8: (
            lambda pair: widen_fp8(pair[0], pair[1], (BLOCK, BLOCK)),
            list(zip(_bands(codes), scales[:, None], strict=True)),
        ),
        AFFINE: (partial(quantize_affine, bits=4, group=64), bands),
        f"LoRA of rank {RANK}": (partial(add_low_rank, b=b, a=a, scale=2.0), bands),
    }
    clock = partial(_time, rows=rows, repeats=bench.repeats)
    ours = {name: clock(*case) for name, case in cases.items()}
    with patch.dict(os.environ, WEIGHTMILL_KERNELS="numpy"):
        peers = [(name, "its twin", clock(*case), 5) for name, case in cases.items()]
    peers += [
        (FP8, "torch", clock(*_torch_fp8(codes, scales)), 8),
        (AFFINE, "mlx.core.quantize", clock(*_mlx_affine(matrix)), 5),
    ]
    return [
        Row(f"Kernel: {name}", ours[name], theirs, peer, UNIT, faster_by=target)
        for name, peer, theirs, target in peers
    ] + _against_ggml(bands[0][:8] if bench.small else bands[0], bench.repeats)


def _against_ggml(band: Array, repeats: int) -> list[Row]:
    """The searching encoders on one chunk, which ggml gets already widened to F32."""
    program = shutil.which("llama-quantize")
    if program is None:
        print("  not run: ggml's encoders, which need llama-quantize on PATH")
        return []
    limit_vectors = import_module("weightmill.tensors.kernels._native").limit_vectors
    widths = [bits for bits in (512, 256) if limit_vectors(bits) == bits] or [128]
    importance = np.random.default_rng(0).lognormal(0, 1, COLUMNS).astype(np.float32)
    cases: list[tuple[str, Array | None]] = [(encoding, None) for encoding in SEARCHING]
    cases += [(encoding, importance) for encoding in (*SEARCHING, *SEARCHING_WITH_MATRIX, *GRIDS)]
    clock, rows = partial(_time, rows=len(band), repeats=repeats), []
    for encoding, weights in cases:
        ours = partial(quantize, encoding=encoding, importance=weights)
        ggml = partial(ggml_quantize, program, encoding=encoding, importance=weights)
        theirs, expected = clock(ggml, [band.astype(np.float32)]), ggml(band)
        for bits in widths:
            limit_vectors(bits)
            vectors, headline = VECTORS[bits]
            name = f"Kernel: {encoding}{'' if weights is None else ' with a matrix'}, {vectors}"
            if not np.array_equal(ours(band), expected):
                print(f"  {name}: this build of ggml gives other bytes")
            target = headline if headline and encoding in ("q4_k", "q5_k") else 4
            rows.append(Row(name, clock(ours, [band]), theirs, "ggml", UNIT, faster_by=target))
    limit_vectors(widths[0])
    return rows


def _torch_fp8(codes: Array, scales: Array) -> tuple[Callable[[Any], object], list[Any]]:
    """The expression as converters write it, on a whole matrix."""
    import torch

    torch.set_num_threads(1)
    grid = torch.from_numpy(scales)

    def widen(weight: torch.Tensor) -> torch.Tensor:
        spread = grid.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
        return (weight.float() * spread).bfloat16()

    return widen, [torch.from_numpy(codes.view(np.uint8)).view(torch.float8_e4m3fn)]


def _mlx_affine(matrix: Array) -> tuple[Callable[[Any], object], list[Any]]:
    mx = import_module("mlx.core")
    array = mx.array(matrix.view(np.uint16)).view(mx.bfloat16)
    return lambda weight: mx.eval(mx.quantize(weight, 64, 4, stream=mx.cpu)), [array]
