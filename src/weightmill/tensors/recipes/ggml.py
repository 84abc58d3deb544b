"""ggml's block encodings: writing q8_0 and q4_0, and reading any that the gguf package decodes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.tensors.kernels.ggml import quantize_q4_0, quantize_q8_0
from weightmill.tensors.recipes.recipe import Recipe, naming_faults
from weightmill.tensors.recipes.tensor import Stored, Tensor

BLOCK = 32
BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}
_PLAIN = {"f64": "F64", "f32": "F32", "f16": "F16", "bf16": "BF16"}
_PLAIN |= {"i8": "I8", "i16": "I16", "i32": "I32", "i64": "I64"}


@dataclass(frozen=True, eq=False)
class Blocks(Recipe):
    """Blocks of 32 values of a row, each with an f16 scale. Rows must divide into blocks."""

    encoding: Literal["q8_0", "q4_0"]

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.tensor.size // BLOCK * BLOCK_BYTES[self.encoding],)

    def chunks(self) -> Iterator[Array]:
        quantize = quantize_q8_0 if self.encoding == "q8_0" else quantize_q4_0
        with naming_faults(self.tensor, self.encoding):
            for chunk in self.tensor.chunks():
                yield quantize(chunk)


@dataclass(frozen=True, eq=False)
class Decoded(Tensor):
    blocks: Stored  # bytes, one row of them per row of values
    encoding: str

    def read(self, rows: range, cols: range) -> Array:
        from gguf import GGMLQuantizationType, dequantize

        if not rows or not cols:
            return np.empty((len(rows), len(cols)), np.float32)
        data = self.blocks.read(rows, range(self.blocks.cols))
        try:
            with np.errstate(all="ignore"):  # A damaged scale gives NaN, for the caller to see.
                values = dequantize(data, GGMLQuantizationType[self.encoding.upper()])
        except NotImplementedError:
            raise WeightmillError(
                f"{self.name} is stored as {self.encoding}, which the gguf package cannot decode."
            ) from None
        return np.ascontiguousarray(values[:, cols.start : cols.stop], np.float32)


def decode_blocks(
    name: str, path: str, offset: int, shape: tuple[int, ...], encoding: str
) -> Tensor:
    """The values of a ggml tensor in a file. Quantised ones read as float32."""
    if encoding in _PLAIN:
        return Stored(name, _PLAIN[encoding], shape, str(path), offset)
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    values, size = GGML_QUANT_SIZES[GGMLQuantizationType[encoding.upper()]]
    blocks = Stored(name, "U8", (*shape[:-1], shape[-1] // values * size), str(path), offset)
    return Decoded(name, "F32", shape, blocks, encoding)
