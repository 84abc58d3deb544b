"""A checkpoint's tensors under mlx-lm's names, arranged as its models hold them."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from typing import Any

from weightmill.dtypes import FLOATS
from weightmill.errors import Problems, WeightmillError, WrongTarget, warn
from weightmill.formats import shards
from weightmill.formats.inputs import Sources
from weightmill.formats.mlx.config import mlx_config, reach
from weightmill.formats.mlx.families import NESTED, PORTS, Port
from weightmill.models.decoder.gather import gather
from weightmill.models.reading.registry import family_of, read_config
from weightmill.models.reading.task import task_of
from weightmill.models.reading.weights import Weights
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.tensors.recipes.arithmetic import add_one
from weightmill.tensors.recipes.recipe import Recipe
from weightmill.tensors.recipes.rounded import rounded
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import (
    concatenate,
    reshape,
    slice_rows,
    split,
    take,
    take_cols,
    transpose,
    unstack,
)

DTYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}
EMBEDDINGS = ("embed_tokens.weight", "embed_in.weight", "wte.weight")
HEADS = ("lm_head.weight", "embed_out.weight")
GATE_UP = ("gate_proj", "up_proj")
PROJECTIONS = {
    **{"gate_up_proj": GATE_UP, "input_linear": GATE_UP, "output_linear": ("down_proj",)},
    **{"w1": ("gate_proj",), "w3": ("up_proj",), "w2": ("down_proj",)},
}
EXPERT = re.compile(
    r"(?P<block>layers\.\d+\.(?:(?!shared)\w+\.)?)"
    r"(?:experts\.(?:(?P<number>\d+)\.)?|switch_mlp\.|(?=(?:in|out)put_linear))"
    r"(?P<matrix>\w+?)(?:_(?P<kind>bias|blocks|scales))?(?:\.weight)?"
)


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


class _Taken(Weights):
    """Notes the tensors that the family computes with: no buffers, and no tied head."""

    taken: dict[str, Tensor]

    def take(self, name: str | Sequence[str], *shape: int, dtype: str | None = None) -> Tensor:
        tensor = super().take(name, *shape, dtype=dtype)
        found = next(filter(self.has, (name,) if isinstance(name, str) else name), None)
        if found and not tensor.name.startswith(self.mtp):
            self.taken[found] = tensor
        return tensor


def mlx_model(sources: Sources) -> MlxModel:
    checkpoint = sources.source
    shards.require_tensors(checkpoint, "output/mlx")
    family, text, wrapper = family_of(checkpoint)
    outer = checkpoint.config if wrapper and wrapper.prefixes else None
    port = _port(checkpoint, text["model_type"], outer)
    tensors, config = sources.weights(checkpoint), read_config(checkpoint)
    if wrapper:
        tensors = dict(wrapper.tensors(checkpoint, tensors))
    saved = _Taken(family, checkpoint, tensors, wrapper.prefixes if wrapper else ())
    task = task_of(family, checkpoint, None)
    try:
        taken = _take_all(saved, config)
    except WeightmillError as refusal:
        if task == "generate":
            raise
        raise WrongTarget(
            f"{checkpoint.label} is made to {task}, and mlx-lm needs a language model. {refusal}"
        ) from None
    if task != "generate":
        warn(f"{checkpoint.label} is made to {task}. mlx-lm loads it as a plain language model.")
    is_tied = _settle_head(taken, saved, port)
    document = mlx_config(checkpoint, port, config, family.defaults, text, outer, is_tied)

    # mlx_lm.convert goes by these two keys alone. Without them each tensor keeps its type.
    declared = document.get("torch_dtype") or (outer and document["text_config"].get("dtype"))
    start = "language_model." if outer or port.model_type else ""
    parameters = {}
    for name, parameter in _arranged(_as_saved(taken, checkpoint), port, config):
        if parameter.dtype in FLOATS and not re.search(port.uncast, name):
            parameter = replace(parameter, dtype=DTYPES.get(str(declared), parameter.dtype))
        module = name.removesuffix(".weight")
        is_matrix = module != name and len(parameter.shape) > 1 and not _is_convolution(name)
        if is_matrix and parameter.dtype in FLOATS and not re.search(port.unquantised, module):
            is_finer = re.search(port.eight_bits, module) is not None
            parameter = replace(parameter, is_quantisable=True, has_eight_bits=is_finer)
        parameters[start + (name if module == "lm_head" else f"model.{name}")] = parameter
    return MlxModel(document, parameters, saved.checks, reach(port, config))


def _port(checkpoint: Checkpoint, kind: str, outer: Mapping[str, Any] | None) -> Port:
    if kind in PORTS and (outer is None or kind in NESTED.get(outer["model_type"], ())):
        return PORTS[kind]
    shown = f"{outer['model_type']} around {kind}" if outer else kind
    raise WrongTarget(f"{checkpoint.label} has model_type {shown}, which mlx-lm has no model for.")


def _take_all(saved: _Taken, config: Any) -> dict[str, Tensor]:
    """Have the family take its tensors, which refuses any that are missing, unfit or spare."""
    saved.taken = {}
    if saved.family.names:
        gather(config, saved)
    elif saved.family.place:
        from gguf import GGUFWriter

        from weightmill.models.gguf.draft import Draft

        try:
            with redirect_stderr(io.StringIO()):  # warnings about llama.cpp
                saved.family.place(config, Draft(GGUFWriter(None, "mlx"), saved, "generate", None))
        except WrongTarget as refusal:
            raise WrongTarget(
                f"weightmill reads {saved.family.title} only in the forms that llama.cpp runs. "
                f"{refusal}"
            ) from None
    saved.account(problems := Problems())
    problems.raise_if_any()
    if saved.mtp:
        warn(
            f"mlx-lm has no use for the MTP layers of {saved.checkpoint.label}. They are left out."
        )
    return saved.taken


def _settle_head(taken: dict[str, Tensor], saved: Weights, port: Port) -> bool:
    """Give `taken` the head that mlx-lm wants, and tell whether the model's is tied."""
    head = next((taken.pop(name) for name in HEADS if name in taken), None)
    if head and port.head == "never":
        raise WrongTarget(
            f"{saved.checkpoint.label} has a head of its own, and mlx-lm's {saved.family.title} "
            "always uses the embedding as its head."
        )
    embedding = next(taken[name] for name in EMBEDDINGS if name in taken)
    stand_in = {"always": embedding, "saved": saved.peek(HEADS[0])}.get(port.head)
    if written := head or stand_in:
        taken[f"{port.head_name}.weight"] = written
    return head is None


def _as_saved(taken: Mapping[str, Tensor], checkpoint: Checkpoint) -> dict[str, Parameter]:
    """What an adapter has changed goes back to the type that it had, as in PEFT's merge."""

    def dtype(tensor: Tensor) -> str:
        original = checkpoint.tensors.get(tensor.name)
        if original is None:  # an adapter has untied the head
            embedding = next(taken[name] for name in EMBEDDINGS if name in taken)
            original = checkpoint.tensors.get(embedding.name, tensor)
        if tensor.dtype not in FLOATS:
            return tensor.dtype
        return original.dtype.replace("F64", "F32") if original.dtype in FLOATS else "BF16"

    return {name: Parameter(each.shape, dtype(each), (each,)) for name, each in taken.items()}


def _arranged(
    saved: Mapping[str, Parameter], port: Port, config: Any
) -> Iterator[tuple[str, Parameter]]:
    stacks: dict[str, list[Parameter]] = {}
    for name, parameter in saved.items():
        for pattern, replacement in port.renames:
            name = re.sub(pattern, replacement, name)
        tensor = parameter.parts[0]
        if match := EXPERT.fullmatch(name):
            matrices = PROJECTIONS.get(match["matrix"], (match["matrix"],))
            cut = _alternating if config.family == "gpt_oss" else _consecutive
            for place, matrix in enumerate(matrices):
                ending, parts = cut(tensor, match["kind"], place, len(matrices))
                # Every family takes its experts in order.
                stack = stacks.setdefault(f"{match['block']}{port.experts}.{matrix}.{ending}", [])
                stack += [Parameter(part.shape, parameter.dtype, (part,)) for part in parts]
        else:
            for own, parts in _changed(name, tensor, parameter.dtype, port, config):
                shape = (len(parts), *parts[0].shape) if own != name and port.latent else None
                yield own, Parameter(shape or parts[0].shape, parameter.dtype, tuple(parts))
    for name, stack in stacks.items():
        parts = [each.parts[0] for each in stack]
        dtypes = {each.dtype for each in stack}
        dtype = dtypes.pop() if len(dtypes) == 1 else "F32"
        yield name, Parameter((len(parts), *parts[0].shape), dtype, tuple(parts))


def _changed(
    name: str, tensor: Tensor, dtype: str, port: Port, config: Any
) -> Iterator[tuple[str, list[Tensor]]]:
    """What a tensor that is no routed expert becomes."""
    if port.latent and name.endswith("kv_b_proj.weight"):
        halves = split(tensor, *[config.d_plain, config.d_value] * config.n_head)
        yield name.replace("kv_b_proj", "embed_q"), [transpose(keys) for keys in halves[::2]]
        yield name.replace("kv_b_proj", "unembed_out"), halves[1::2]
    elif ".shared_mlp." in name and config.experts is None:  # Granite 4's only feed-forward layer
        layer, _, matrix = name.removesuffix(".weight").partition(".shared_mlp.")
        own = PROJECTIONS[matrix]
        for each, part in zip(
            own, split(tensor, *[tensor.rows // len(own)] * len(own)), strict=True
        ):
            yield f"{layer}.mlp.{each}.weight", [part]
    elif _is_convolution(name):
        yield name, [reshape(tensor, (tensor.shape[0], tensor.shape[-1], 1))]
    elif re.search(port.transposed, name):
        yield name, [transpose(tensor)]
    elif re.search(port.plus_one, name):
        yield name, [rounded(add_one(tensor), dtype)]
    else:
        yield name, [tensor]


def _is_convolution(name: str) -> bool:
    return name.endswith((".conv1d.weight", ".conv.weight"))


def _consecutive(
    tensor: Tensor, kind: str | None, place: int, count: int
) -> tuple[str, list[Tensor]]:
    """By expert, matrix `place` of the `count` that one expert's tensor, or a stack, holds."""
    if count == 1 and len(tensor.shape) == 2:
        return "weight", [tensor]
    height = tensor.shape[-2] // count
    starts = range(place * height, tensor.rows, count * height)
    return "weight", [slice_rows(tensor, start, start + height) for start in starts]


def _alternating(
    tensor: Tensor, kind: str | None, place: int, count: int
) -> tuple[str, list[Tensor]]:
    """The same for gpt-oss, whose floats are (in, out) and whose matrices take turns by output."""
    if kind == "bias":
        own = take_cols(tensor, range(place, tensor.cols, count))
        return "bias", [reshape(row, (own.cols,)) for row in split(own, *[1] * own.rows)]
    if kind is None:
        outputs = range(place, tensor.cols, count)
        return "weight", [transpose(take_cols(each, outputs)) for each in unstack(tensor)]
    experts, rows = tensor.shape[:2]
    matrices = unstack(reshape(tensor, (experts, rows, tensor.size // (experts * rows))))
    parts = [take(each, range(place, rows, count)) for each in matrices]
    return "weight" if kind == "blocks" else "scales", parts
