"""The block encoders, compiled for arm64 and run in QEMU, give the bytes of ggml on x86-64."""

import io
import itertools
import subprocess
from pathlib import Path

import numpy as np
from ggml_library import ggml_accepts, ggml_quantize
from quant_cases import IMPORTANCES, hard_matrix, importance_for
from support import require

from weightmill.gguf_types import ENCODINGS
from weightmill.tensors.kernels import stamp
from weightmill.tensors.kernels.backend import KIND, OVERFLOW
from weightmill.tensors.kernels.encoders import TWINS
from weightmill.tensors.kernels.grid_encoders import GRID_TWINS
from weightmill.tensors.kernels.grids import grid_of
from weightmill.tensors.kernels.quants import quantize

KERNELS = Path(stamp.__file__).parent
COLUMNS = 768


def test_neon_equals_ggml(tmp_path):
    compiler, emulator = require("aarch64-linux-gnu-gcc"), require("qemu-aarch64")
    ggml, program = require("llama-quantize"), tmp_path / "quantize"
    sources = [Path(__file__).with_name("quantize_main.c"), KERNELS / "quants.c"]
    options = [*stamp.FLAGS, "-static", "-I", KERNELS, "-o", program]
    subprocess.run([compiler, *options, *sources, "-lm"], check=True)

    jobs, expected = [], {}
    on_grids = itertools.product(GRID_TWINS, ["measured", "sparse"])
    cases = zip([*itertools.product(TWINS, IMPORTANCES), *on_grids], itertools.cycle(KIND))
    for seed, ((encoding, style), dtype) in enumerate(cases):
        matrix = hard_matrix(seed, COLUMNS, dtype=dtype)
        importance = importance_for(style, seed, COLUMNS)
        grid = grid_of(encoding).tables.tobytes() if encoding in GRID_TWINS else b""
        # test_quants.py holds these to ggml, which is slow to set up its grids.
        if grid or encoding == "mxfp4":
            blocks = quantize(matrix, encoding, importance)
        else:
            blocks = ggml_quantize(ggml, matrix, encoding, importance)
        fits = np.array([ggml_accepts(ggml, row, encoding) for row in blocks])
        weights = b"" if importance is None else importance.tobytes()
        for fault, rows in [(0, fits), (OVERFLOW, ~fits)]:
            if rows.any():
                numbers = [ENCODINGS[encoding].number, KIND[dtype], rows.sum(), COLUMNS]
                header = np.array([*numbers, len(weights), blocks[rows].size, len(grid)], np.int64)
                jobs += [header.tobytes(), matrix[rows].tobytes(), weights, grid]
                expected[encoding, style, fault] = blocks[rows].tobytes()

    output = io.BytesIO(subprocess.check_output([emulator, program], input=b"".join(jobs)))
    for (encoding, style, fault), blocks in expected.items():
        assert output.read(1)[0] == fault, (encoding, style)
        same = output.read(len(blocks)) == blocks
        assert same or fault, (encoding, style)
