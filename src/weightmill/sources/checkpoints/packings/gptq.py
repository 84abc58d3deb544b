"""GPTQ and AWQ, which both name their tensors qweight, qzeros and scales."""

from collections.abc import Mapping
from typing import Any

from weightmill.dtypes import FLOATS
from weightmill.errors import WeightmillError
from weightmill.sources.checkpoints.packings.parts import Parts, group_size, misfit
from weightmill.tensors.recipes.coded import Coded
from weightmill.tensors.recipes.stored_scales import Incremented
from weightmill.tensors.recipes.streams import unpacked
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import slice_cols, transpose

GPTQ_BITS = (2, 3, 4, 8)
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # a word holds its even codes, and then its odd ones
LAYOUTS = ("gptq", "gptq_v2", "gemm", "gemv")


def qweight(parts: Parts, name: str) -> Coded:
    module, packing = name.removesuffix("qweight"), "GPTQ or AWQ"
    layout = _layout(parts.scheme)
    words = parts.take(name, ["I32"], packing)
    scales = parts.take(f"{module}scales", FLOATS, packing)
    zeros = parts.take(f"{module}qzeros", ["I32"], packing)
    if any(len(each.shape) != 2 for each in (words, scales, zeros)) or zeros.rows != scales.rows:
        raise misfit(packing, words, scales, zeros)
    if layout == "gemv":
        return _awq_by_row(parts, f"{module}weight", words, scales, zeros)
    if words.cols == scales.cols:
        return _gptq(parts, module, words, scales, zeros, is_first_format=layout != "gptq_v2")
    return _awq(f"{module}weight", words, scales, zeros)


def _layout(scheme: Mapping[str, Any]) -> str | None:
    """Others, such as Marlin's, may have the same shapes."""
    keys = ("checkpoint_format", "format", *["version"] * (scheme.get("quant_method") != "gptq"))
    layout = next((scheme[key].lower() for key in keys if type(scheme.get(key)) is str), None)
    if scheme.get("quant_method") == "auto-round":
        # Its own format stores zeros as they are, and so does the one that it names gptqmodel.
        packing = str(scheme.get("packing_format") or scheme.get("backend") or "gptq")
        layout = "gptq" if "gptq" in packing and "gptqmodel" not in packing else "gptq_v2"
    if scheme.get("is_marlin_format"):
        layout = "marlin"
    if scheme.get("backend") == "llm-awq":
        layout = "llm-awq"
    if layout not in (None, *LAYOUTS):
        raise WeightmillError(
            f"The weights are packed in the {layout} layout of GPTQ or AWQ, and those supported "
            f"are {', '.join(LAYOUTS)}. Use the checkpoint that this one was made from."
        )
    return layout


def _gptq(
    parts: Parts, module: str, words: Tensor, scales: Tensor, zeros: Tensor, is_first_format: bool
) -> Coded:
    """All are stored (in, out). Codes are packed along the inputs, and zeros along the outputs."""
    rows, scheme = scales.cols, parts.scheme
    index = parts.take_if_any(f"{module}g_idx", ["I32", "I64"], "GPTQ")
    fitting = [bits for bits in GPTQ_BITS if zeros.cols * 32 == rows * bits]
    if not fitting or words.rows * 32 % fitting[0]:
        raise misfit("GPTQ", words, scales, zeros)
    bits = fitting[0]
    cols = words.rows * 32 // bits
    group = group_size(cols, scales.rows, scheme.get("group_size"))
    if group is None or (index is not None and index.shape != (cols,)):
        raise misfit("GPTQ", words, scales, index)
    if is_first_format:
        zeros = Incremented(zeros.name, "U32", zeros.shape, zeros, bits)
    is_ordered = _all_say(scheme, "desc_act", False) or _all_say(scheme, "static_groups", True)
    return Coded(
        f"{module}weight",
        scales.dtype,
        (rows, cols),
        f"{bits}-bit GPTQ",
        unpacked(transpose(words), bits, cols),
        bits,
        transpose(scales),
        group,
        zeros=transpose(unpacked(zeros, bits, rows)),
        index=index,
        is_ordered=index is None or scales.rows == 1 or is_ordered,
        is_symmetric=_all_say(scheme, "sym", True),
    )


def _all_say(scheme: Mapping[str, Any], key: str, value: bool) -> bool:
    """GPTQModel and AutoRound let a config make exceptions for some modules."""
    tables = (scheme.get("dynamic"), scheme.get("extra_config"))
    exceptions = [each for table in tables if isinstance(table, Mapping) for each in table.values()]
    own = [each[key] for each in exceptions if isinstance(each, Mapping) and key in each]
    return all(each is value for each in (scheme.get(key), *own))


def _awq(name: str, words: Tensor, scales: Tensor, zeros: Tensor) -> Coded:
    """All are stored (in, out), and packed along the outputs."""
    rows, cols = scales.cols, words.rows
    group = group_size(cols, scales.rows)
    if group is None or words.cols * 8 != rows or zeros.cols != words.cols:
        raise misfit("GPTQ or 4-bit AWQ", words, scales, zeros)
    codes, zeros = (transpose(unpacked(each, 4, rows, AWQ_ORDER)) for each in (words, zeros))
    return Coded(name, scales.dtype, (rows, cols), "AWQ", codes, 4, transpose(scales), group, zeros)


def _awq_by_row(parts: Parts, name: str, words: Tensor, scales: Tensor, zeros: Tensor) -> Coded:
    """GEMV's layout is (out, in), and pads the rows of scales and zeros."""
    cols, group = words.cols * 8, parts.scheme.get("group_size", parts.scheme.get("q_group_size"))
    group = cols if group == -1 else group
    groups = cols // group if type(group) is int and group > 0 and cols % group == 0 else 0
    if words.rows != scales.rows or not 0 < groups <= min(scales.cols, zeros.cols * 8):
        raise misfit("AWQ GEMV", words, scales, zeros)
    codes, zeros = unpacked(words, 4, cols), unpacked(zeros, 4, groups)
    scales = slice_cols(scales, 0, groups)
    return Coded(name, scales.dtype, codes.shape, "AWQ", codes, 4, scales, cols // groups, zeros)
