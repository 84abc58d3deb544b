"""What both versions of .pap share: the header, sections, and how tensors lie."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from weightmill.models.decoder.model import DecoderConfig
from weightmill.tensors.kernels.q8 import q8_bytes

MAGIC = b"PAP1"
HEADER = struct.Struct("<4s13IB3xf")
U32 = struct.Struct("<I")
SHAPE = struct.Struct("<2I")  # version 1: rows and columns
PLACE = struct.Struct("<3IQ")  # version 2: rows, columns, dtype and offset
DTYPES = ("f32", "f16", "q8")  # by their numbers in the file
ALIGNMENT = 64
TABLES = ("wte", "wpe")  # looked up by row, and so the only matrices that are not transposed
MOST_SECTION_BYTES = 256 << 20


class Header(NamedTuple):
    version: int
    dtype: int
    vocab_size: int
    n_layer: int
    d_model: int
    n_head: int
    d_ff: int
    moe_n_experts: int
    moe_top_k: int
    d_expert: int
    max_seq_len: int
    num_merges: int
    n_special: int
    tie_weights: int
    rmsnorm_eps: float


def header_of(
    config: DecoderConfig, version: int, dtype: str, num_merges: int, n_special: int
) -> Header:
    experts = config.experts
    return Header(
        version=version,
        dtype=DTYPES.index(dtype),
        vocab_size=config.vocab_size,
        n_layer=config.n_layer,
        d_model=config.d_model,
        n_head=config.n_head,
        d_ff=config.d_ff,
        moe_n_experts=experts.count if experts else 0,
        moe_top_k=experts.top_k if experts else 0,
        d_expert=experts.d_expert if experts else 0,
        max_seq_len=config.max_seq_len,
        num_merges=num_merges,
        n_special=n_special,
        tie_weights=int(config.tied),
        rmsnorm_eps=config.norm_eps,
    )


def mask_of(config: DecoderConfig) -> bytes:
    return bytes(config.experts.mask) if config.experts else bytes(config.n_layer)


def sized(*pieces: bytes) -> bytes:
    """A section, a token or a name: its length, then its bytes."""
    return b"".join((U32.pack(sum(map(len, pieces))), *pieces))


def stored_shape(name: str, shape: Sequence[int]) -> tuple[int, int]:
    """A matrix is stored (in, out), and a vector as one row."""
    if len(shape) == 1:
        return 1, shape[0]
    return (shape[0], shape[1]) if name in TABLES else (shape[1], shape[0])


def data_bytes(count: int, dtype: str) -> int:
    return q8_bytes(count) if dtype == "q8" else count * (4 if dtype == "f32" else 2)


def aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT
