"""The values of `dtype` that a GGUF file takes, and the types of its tensors. Loads no library."""

from typing import NamedTuple

FLOATS = ("f32", "f16", "bf16")
# One encoding for every matrix, but for q4_0's output.
PLAIN = (*FLOATS, "q8", "q4_0")
# llama-quantize's mixes.
MIXES = (
    *("q2_k", "q2_k_s", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m"),
    *("q6_k", "q4_1", "q5_0", "q5_1", "iq4_nl", "iq4_xs"),
    *(
        "iq1_s",
        "iq1_m",
        "iq2_xxs",
        "iq2_xs",
        "iq2_s",
        "iq2_m",
        "iq3_xxs",
        "iq3_xs",
        "iq3_s",
        "iq3_m",
    ),
    *("tq1_0", "tq2_0", "mxfp4_moe"),
)
GGUF_DTYPES = (*PLAIN, *MIXES)


class Encoding(NamedTuple):
    """The type of a single tensor."""

    number: int  # in ggml's `enum ggml_type`
    values: int  # in a block
    nbytes: int  # of a block
    group: int  # the values that share a scale
    kernel: str  # the module of tensors/kernels that encodes it
    fallback: str  # for rows that are not whole blocks
    error: (
        float  # without a matrix, the most that a value is off, as a share of its block's largest
    )
    uses_matrix: bool = True
    needs_matrix: bool = False

    @property
    def bits(self) -> float:
        """For each value."""
        return 8 * self.nbytes / self.values


# By ggml's names in lower case. The bounds of the types that search for their scales may clip, so
# they are chosen and not derived.
ENCODINGS = {
    "f32": Encoding(0, 1, 4, 1, "cast", "f32", 2**-24, uses_matrix=False),
    "f16": Encoding(1, 1, 2, 1, "cast", "f16", 2**-11, uses_matrix=False),
    "bf16": Encoding(30, 1, 2, 1, "cast", "bf16", 2**-8, uses_matrix=False),
    "q8_0": Encoding(8, 32, 34, 32, "ggml", "f16", 0.5 / 127 + 2**-10, uses_matrix=False),
    "q6_k": Encoding(14, 256, 210, 16, "quants", "q8_0", 1 / 16),
    "q5_1": Encoding(7, 32, 24, 32, "quants", "f16", 1 / 8),
    "q5_k": Encoding(13, 256, 176, 32, "quants", "q5_1", 1 / 8),
    "q5_0": Encoding(6, 32, 22, 32, "quants", "f16", 1 / 8),
    "q4_1": Encoding(3, 32, 20, 32, "quants", "f16", 1 / 4),
    "q4_k": Encoding(12, 256, 144, 32, "quants", "q5_0", 1 / 4),
    "q4_0": Encoding(2, 32, 18, 32, "quants", "f16", 1 / 8 + 2**-10),
    "iq4_nl": Encoding(20, 32, 18, 32, "quants", "f16", 1 / 4),
    "iq4_xs": Encoding(23, 256, 136, 32, "quants", "iq4_nl", 1 / 4),
    "mxfp4": Encoding(39, 32, 17, 32, "quants", "f16", 0.3, uses_matrix=False),
    "q3_k": Encoding(11, 256, 110, 16, "quants", "q4_0", 1 / 2),
    "iq3_s": Encoding(21, 256, 110, 32, "grids", "iq4_nl", 3),
    "iq3_xxs": Encoding(18, 256, 98, 32, "grids", "iq4_nl", 3, needs_matrix=True),
    "q2_k": Encoding(10, 256, 84, 16, "quants", "q4_0", 1),
    "iq2_s": Encoding(22, 256, 82, 16, "grids", "iq4_nl", 4, needs_matrix=True),
    "iq2_xs": Encoding(17, 256, 74, 16, "grids", "iq4_nl", 4, needs_matrix=True),
    "iq2_xxs": Encoding(16, 256, 66, 32, "grids", "iq4_nl", 4, needs_matrix=True),
    "tq2_0": Encoding(35, 256, 66, 256, "quants", "q4_0", 0.501, uses_matrix=False),
    "iq1_m": Encoding(29, 256, 56, 16, "grids", "iq4_nl", 8, needs_matrix=True),
    "tq1_0": Encoding(34, 256, 54, 256, "quants", "q4_0", 0.501, uses_matrix=False),
    "iq1_s": Encoding(19, 256, 50, 32, "grids", "iq4_nl", 8, needs_matrix=True),
}


def label(dtype: str) -> str:
    """The type as llama.cpp and the names of GGUF files spell it."""
    return "Q8_0" if dtype == "q8" else dtype.upper()


def fitting(encoding: str, cols: int) -> str:
    """The encoding, or what stands in for it when a row is not whole blocks."""
    while cols % ENCODINGS[encoding].values:
        encoding = ENCODINGS[encoding].fallback
    return encoding


def is_fitted(dtype: str) -> bool:
    return dtype.startswith("fit-")
