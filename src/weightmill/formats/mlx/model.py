"""A checkpoint's tensors under mlx-lm's names, arranged as its models hold them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from weightmill import losses
from weightmill.dtypes import FLOATS
from weightmill.errors import Problems, WeightmillError, WrongTarget, warn
from weightmill.formats import shards
from weightmill.formats.inputs import Sources
from weightmill.formats.mlx.config import mlx_config, require_computable
from weightmill.models.gguf.tensors import stepped
from weightmill.models.reading.config import Config
from weightmill.models.reading.family import Port
from weightmill.models.reading.registry import family_of, found_in, open_model, towers_note
from weightmill.models.reading.rows import Found
from weightmill.models.reading.task import task_of
from weightmill.models.reading.wrapper import Nested
from weightmill.tensors.recipes.mxfp4 import Repacked
from weightmill.tensors.recipes.recipe import Recipe
from weightmill.tensors.recipes.rounded import rounded
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import concatenate, reshape

DTYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    dtype: str  # before quantisation; U8 for the bytes of MXFP4
    parts: tuple[Tensor, ...]  # whose rows follow each other, so that a fault names its expert
    is_quantisable: bool = False
    has_eight_bits: bool = False

    def whole(self) -> Tensor:
        joined = self.parts[0] if len(self.parts) == 1 else concatenate(self.parts)
        return reshape(joined, self.shape)


@dataclass(frozen=True)
class MlxModel:
    config: Mapping[str, Any]  # that of the unquantised folder
    parameters: Mapping[str, Parameter]
    checks: Sequence[Recipe]  # of no bytes, which refuse a source by its values
    reach: int  # the tokens of a text for which mlx-lm computes what transformers does


def mlx_model(sources: Sources) -> MlxModel:
    checkpoint, asked = sources.source, sources.settings.context_length
    shards.require_tensors(checkpoint, "output/mlx")
    family, text, wrapper = family_of(checkpoint)
    nested, port = wrapper if isinstance(wrapper, Nested) else None, family.mlx
    if port is None or (nested and text["model_type"] not in nested.mlx):
        kind = f"{checkpoint.config['model_type']} around " if nested else ""
        raise WrongTarget(
            f"{checkpoint.label} has model_type {kind}{text['model_type']}, which mlx-lm has no "
            "model for."
        )
    c = open_model(checkpoint, sources.weights(checkpoint), asked, "generate")
    found = _take_all(c, task_of(family, checkpoint, None))
    require_computable(c, port)
    document, reach = mlx_config(c, port, text, nested, asked)
    if note := towers_note(checkpoint):
        warn(f"{note} It reads only text.")

    # mlx_lm.convert goes by these two keys alone. Without them each tensor keeps its type.
    declared = document.get("torch_dtype") or document.get("text_config", {}).get("dtype")
    start = port.outer if nested or port.model_type else ""
    parameters = {}
    for name, parameter in _arranged(c, port, found):
        if parameter.dtype in FLOATS and not re.search(port.uncast, name):
            parameter = replace(parameter, dtype=DTYPES.get(str(declared), parameter.dtype))
        module = name.removesuffix(".weight")
        is_matrix = module != name and len(parameter.shape) > 1 and parameter.shape[-1] > 1
        if is_matrix and parameter.dtype in FLOATS and not re.search(port.unquantised, module):
            is_finer = re.search(port.eight_bits, module) is not None
            parameter = replace(parameter, is_quantisable=True, has_eight_bits=is_finer)
        is_outside = module.partition(".")[0] == "lm_head"
        parameters[start + (name if is_outside else port.prefix + name)] = parameter
    return MlxModel(document, parameters, c.saved.checks, reach)


def _take_all(c: Config, task: str) -> list[Found]:
    """Tensors that are missing, unfit or spare are refused. `task` is what the model is for."""
    label, c.mtp_layers = c.saved.checkpoint.label, 0
    found = [each for each in found_in(c) if each.key]
    c.saved.account(problems := Problems())
    try:
        problems.raise_if_any()
    except WeightmillError as refusal:
        if task == "generate":
            raise
        raise WrongTarget(
            f"{label} is made to {task}, and mlx-lm needs a language model. {refusal}"
        ) from None
    if task not in ("generate", "rerank"):  # A reranker that has a head answers by its logits.
        losses.refuse("task", f"{label} is made to {task}. mlx-lm loads it as a language model.")
    if c.saved.mtp:
        warn(f"mlx-lm has no use for the MTP layers of {label}. They are left out.")
    return found


def _arranged(c: Config, port: Port, found: Sequence[Found]) -> Iterator[tuple[str, Parameter]]:
    for each in found:
        row, name, parts, is_stack = each.row, each.key, list(each.parts), each.row.stacked
        dtype = _saved_type(c, parts)
        if row.name == "output" and row.ending == ".weight" and c.tied:
            name = f"{c.table.head[0]}.weight"
            if port.head != "always" and not (port.head == "saved" and c.saved.has(name)):
                continue
        elif row.name in port.like_gguf:
            parts, is_stack = stepped(each)
        elif row.plus_one and port.plus_one:
            parts = [rounded(value, dtype) for value in each.values]
        elif len(row.shape) == 3 and not is_stack:  # A convolution has its channels last.
            parts = [reshape(parts[0], (row.shape[0], row.shape[2], 1))]
        name = port.name_of(name, row.name)

        if packed := [part for part in parts if isinstance(part, Repacked)]:
            scales = name.removesuffix("weight") + "scales"
            yield name, _stack("U8", [part.codes for part in packed])
            yield scales, _stack("U8", [part.scales for part in packed])
        elif is_stack:
            yield name, _stack(dtype, parts)
        else:
            yield name, Parameter(parts[0].shape, dtype, tuple(parts))


def _stack(dtype: str, parts: Sequence[Tensor]) -> Parameter:
    return Parameter((len(parts), *parts[0].shape), dtype, tuple(parts))


def _saved_type(c: Config, parts: Sequence[Tensor]) -> str:
    """What an adapter has changed goes back to the type that it had, as in PEFT's merge."""
    saved, embedding = c.saved.checkpoint.tensors, c.saved.peek(f"{c.table.embedding}.weight")
    ends = (saved.get(embedding.name, embedding), embedding) if embedding else ()
    usual = next((each.dtype for each in ends if each.dtype in FLOATS), "BF16")  # It may be packed.

    def of(part: Tensor) -> str:
        if (original := saved.get(part.name)) and original.dtype.startswith(("F", "BF")):
            return original.dtype if original.dtype in FLOATS else "BF16"  # FP8
        # It was packed, or is a head that an adapter unties.
        return part.dtype if part.dtype in ("F16", "BF16") else usual

    types = {each.replace("F64", "F32") if each in FLOATS else "BF16" for each in map(of, parts)}
    return types.pop() if len(types) == 1 else "F32"
