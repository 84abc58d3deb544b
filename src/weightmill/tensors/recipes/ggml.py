"""ggml's block encodings: writing those of `ENCODINGS`, and reading any that gguf decodes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.gguf_types import ENCODINGS
from weightmill.tensors.kernels.cast import cast
from weightmill.tensors.kernels.ggml import dequantize_q8_0
from weightmill.tensors.kernels.quants import quantize
from weightmill.tensors.recipes.recipe import Recipe, naming_faults
from weightmill.tensors.recipes.tensor import Stored, Tensor

BLOCK = ENCODINGS["q8_0"].values
_PLAIN = {"f64": "F64", "f32": "F32", "f16": "F16", "bf16": "BF16"}
_PLAIN |= {"i8": "I8", "i16": "I16", "i32": "I32", "i64": "I64"}


@dataclass(frozen=True, eq=False)
class Blocks(Recipe):
    """Each row as blocks of 32 or 256 values. Rows must divide into blocks."""

    encoding: str  # A key of ENCODINGS.
    importance: Tensor | None = None  # One row, with a weight for each column.

    @property
    def sizes(self) -> tuple[int, ...]:
        block = ENCODINGS[self.encoding]
        return (self.tensor.size // block.values * block.nbytes,)

    def chunks(self) -> Iterator[Array]:
        importance = None
        if self.importance is not None:
            with naming_faults(self.importance, "f32"):
                importance = cast(self.importance.load(), np.float32)
        with naming_faults(self.tensor, self.encoding):
            for chunk in self.tensor.chunks():
                yield quantize(chunk, self.encoding, importance)


@dataclass(frozen=True, eq=False)
class Decoded(Tensor):
    blocks: Stored  # bytes, one row of them per row of values
    encoding: str

    def read(self, rows: range, cols: range) -> Array:
        if not rows or not cols:
            return np.empty((len(rows), len(cols)), np.float32)
        data = self.blocks.read(rows, range(self.blocks.cols))
        with np.errstate(all="ignore"):  # A damaged scale gives NaN, for the caller to see.
            values = dequantize_q8_0(data) if self.encoding == "q8_0" else self._by_gguf(data)
        return np.ascontiguousarray(values[:, cols.start : cols.stop], np.float32)

    def _by_gguf(self, data: Array) -> Array:
        from gguf import GGMLQuantizationType, dequantize

        try:
            # As one row, or gguf would decode 16 at a time.
            values = dequantize(data.reshape(1, -1), GGMLQuantizationType[self.encoding.upper()])
            return values.reshape(len(data), -1)
        except NotImplementedError:
            raise WeightmillError(
                f"{self.name} is stored as {self.encoding}, which the gguf package cannot decode."
            ) from None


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
