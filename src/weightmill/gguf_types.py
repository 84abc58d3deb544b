"""The values of `dtype` and `tensor_types` that a GGUF file takes. This loads no library."""

import re
from typing import NamedTuple

from weightmill.errors import WeightmillError

FLOATS = ("f32", "f16", "bf16")
# One encoding for every matrix, but for q4_0's output.
PLAIN = (*FLOATS, "q8", "q4_0")
# llama-quantize's mixes of the encodings that we have.
MIXES = (
    *("q2_k", "q2_k_s", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m"),
    *("q6_k", "q4_1", "q5_0", "q5_1", "iq4_nl", "iq4_xs"),
)
NEED_A_MATRIX = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "iq3_xs")
# Types that llama-quantize makes from our GGUF file.
BY_LLAMA_QUANTIZE = (*NEED_A_MATRIX, "iq3_s", "iq3_m", "tq1_0", "tq2_0", "mxfp4_moe")
GGUF_DTYPES = (*PLAIN, *MIXES, *BY_LLAMA_QUANTIZE)

# The types of single tensors, by ggml's names in lower case.
OUR_ENCODINGS = (
    *(*FLOATS, "q8_0", "q6_k", "q5_k", "q5_1", "q5_0"),
    *("q4_k", "q4_1", "q4_0", "iq4_nl", "iq4_xs", "q3_k", "q2_k"),
)
OTHER_ENCODINGS = (
    *("iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s"),
    *("tq2_0", "tq1_0", "mxfp4"),
)

# A comma before the "=" belongs to the pattern, as in blk\.[0-9]{1,2}\.ffn_down=q6_k.
_ITEM = re.compile(r"[^\s,][^\s=]*(?:=[^\s,]*)?")


class Override(NamedTuple):
    """The encoding of the tensors in whose names the pattern is found."""

    pattern: re.Pattern[str]
    encoding: str


def label(dtype: str) -> str:
    """The type as llama.cpp and the names of GGUF files spell it."""
    return "Q8_0" if dtype == "q8" else dtype.upper()


def overrides(tensor_types: str | None) -> list[Override]:
    # llama-quantize lowers the patterns too.
    return [_override(item) for item in _ITEM.findall((tensor_types or "").lower())]


def by_llama_quantize(dtype: str, tensor_types: str | None) -> bool:
    """Whether the file holds an encoding that only llama-quantize makes."""
    if dtype in BY_LLAMA_QUANTIZE:
        return True
    items = _ITEM.findall((tensor_types or "").lower())
    return any(item.partition("=")[2] in OTHER_ENCODINGS for item in items)


def _override(item: str) -> Override:
    pattern, _, encoding = item.partition("=")
    if not pattern or not encoding:
        raise WeightmillError(
            f"tensor_types holds {item}, which is not PATTERN=TYPE. Write, for example, "
            "tensor_types=attn_v=q8_0,ffn_down=q6_k."
        )
    if encoding not in OUR_ENCODINGS + OTHER_ENCODINGS:
        raise WeightmillError(
            f"tensor_types holds {item}, and {encoding} is not the type of a tensor. Choose one of "
            f"{', '.join(OUR_ENCODINGS + OTHER_ENCODINGS)}."
        )
    try:
        return Override(re.compile(pattern), encoding)
    except (re.error, RecursionError, OverflowError) as error:
        raise WeightmillError(
            f"tensor_types holds {pattern}, which is not a regular expression: {error}."
        ) from None
