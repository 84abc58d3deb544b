"""ggml's own encoders, from the library of llama-quantize. The benchmarks time them too."""

import ctypes
from functools import cache
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from weightmill.dtypes import Array


@cache
def _library(program: str) -> ctypes.CDLL:
    folder = Path(program).resolve().parent
    found = [*folder.parent.glob("lib*/libggml-base.*"), *folder.glob("libggml-base.*")]
    library = ctypes.CDLL(str(found[0]))
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    library.ggml_quantize_chunk.argtypes = [ctypes.c_int, *[pointer] * 2, *[count] * 3, pointer]
    library.ggml_quantize_chunk.restype = ctypes.c_size_t
    library.ggml_validate_row_data.argtypes = [ctypes.c_int, pointer, ctypes.c_size_t]
    library.ggml_validate_row_data.restype = ctypes.c_bool
    return library


def ggml_quantize(
    program: str, matrix: Array, encoding: str, importance: Array | None = None
) -> Array:
    """A row of bytes for each row. `program` is the path of llama-quantize."""
    kind = GGMLQuantizationType[encoding.upper()]
    values, nbytes = GGML_QUANT_SIZES[kind]
    matrix = np.require(matrix, np.float32, ["C", "A"])
    rows, columns = matrix.shape
    out = np.empty((rows, columns // values * nbytes), np.uint8)
    if importance is not None:
        importance = np.require(importance, np.float32, ["C", "A"])
    weights = None if importance is None else importance.ctypes.data
    written = _library(program).ggml_quantize_chunk(
        kind, matrix.ctypes.data, out.ctypes.data, 0, rows, columns, weights
    )
    assert written == out.size
    return out


def ggml_accepts(program: str, blocks: Array, encoding: str) -> bool:
    """Whether llama-quantize would write these blocks. It refuses a scale that is not finite."""
    kind = GGMLQuantizationType[encoding.upper()]
    return bool(_library(program).ggml_validate_row_data(kind, blocks.ctypes.data, blocks.size))
