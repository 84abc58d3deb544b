"""Brings two models under the same names, whatever their formats."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from weightmill import losses
from weightmill.errors import WeightmillError, WrongTarget
from weightmill.formats.contents import Contents, Weight
from weightmill.formats.gguf.mapping import drafted
from weightmill.formats.gguf.projector import drafted_projector
from weightmill.formats.gguf.read import weights_of
from weightmill.formats.inputs import Sources
from weightmill.formats.mlx.model import mlx_model
from weightmill.formats.mlx.read import is_mlx, unpacked
from weightmill.formats.mlx.write import carried_files
from weightmill.formats.ncnn.tokenizer import embedding_rows
from weightmill.models.heads.pooling import RANK
from weightmill.models.reading.conventions import WHISPER
from weightmill.models.reading.registry import family_of, read_decoder
from weightmill.models.whisper import read_whisper
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.experts import canonical_name, names_by_layer, read_layer
from weightmill.sources.checkpoints.mtp import mtp_prefixes
from weightmill.sources.tokenizers.load import read_vocabulary
from weightmill.sources.tokenizers.spelling import token_bytes
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import take

TOKENIZER_ONLY = "ncnn tokenizer"


@dataclass(frozen=True)
class Side:
    format: str
    weights: Mapping[str, Weight]
    settings: Mapping[str, Any]
    tokens: tuple[bytes, ...] = ()
    files: Mapping[str, Path] = field(default_factory=dict)  # a checkpoint's small ones


def sides(first: Sources | Contents, second: Sources | Contents) -> tuple[Side, Side]:
    if isinstance(first, Sources) and isinstance(second, Sources):
        if _is_mlx(first) or _is_mlx(second):
            with suppress(WrongTarget):  # it may be of a family that only mlx-lm has
                return _as_mlx(first), _as_mlx(second)
        return _checkpoints(first, second)
    formats = {each.format for each in (first, second) if isinstance(each, Contents)}
    a, b = _side(first, second), _side(second, first)
    if TOKENIZER_ONLY in formats:
        return replace(a, weights={}), replace(b, weights={})
    if "experts" in formats:
        return _only_experts(a), _only_experts(b)
    if a.format != b.format:  # some formats write a tied head, and others leave it out
        return _with_head(a, like=b), _with_head(b, like=a)
    return a, b


def in_order_of(first: Side, second: Side) -> Side | None:
    """`second` with its tokens and their rows in the order of `first`, if they only moved.

    Version 1 of .pap renumbers tokens, and that changes nothing that the model computes.
    """
    if first.tokens == second.tokens or sorted(first.tokens) != sorted(second.tokens):
        return None
    if "wte" not in second.weights:
        return None
    places: dict[bytes, list[int]] = {}
    for number in reversed(range(len(second.tokens))):
        places.setdefault(second.tokens[number], []).append(number)
    order = [places[token].pop() for token in first.tokens]
    moved = {
        name: replace(weight, values=take(weight.values, order))
        for name, weight in second.weights.items()
        if name in ("wte", "lm_head") and weight.values.shape[:-1] == (len(order),)
    }
    return replace(second, weights={**second.weights, **moved}, tokens=first.tokens)


def _checkpoints(first: Sources, second: Sources) -> tuple[Side, Side]:
    """Under their own names, unless they spell the same model differently."""
    if first.adapter and second.adapter:  # factor by factor, which needs no base
        return _as_saved(first.adapter), _as_saved(second.adapter)
    a, b = (_of_checkpoint(each.source, _widened(each)) for each in (first, second))
    if a.weights.keys() <= b.weights.keys() or b.weights.keys() <= a.weights.keys():
        return a, b
    with suppress(WeightmillError):
        x, y = _side(first, second), _side(second, first)
        if x.weights.keys() == y.weights.keys():
            return x, y
    return a, b


@contextmanager
def _as_it_is() -> Iterator[None]:
    """Without the warnings and the refusals of losses, which concern a build."""
    with redirect_stderr(io.StringIO()), losses.accepting(losses.LOSSES):
        yield


def _is_mlx(sources: Sources) -> bool:
    return sources.adapter is None and is_mlx(sources.source.folder)


def _as_mlx(sources: Sources) -> Side:
    """Under mlx-lm's names, with quantised matrices widened."""
    checkpoint = sources.source
    if _is_mlx(sources):
        weights = unpacked(checkpoint.tensors, checkpoint.config)
        return Side("mlx", weights, checkpoint.config, files=carried_files(checkpoint))
    with _as_it_is():
        tensors = {name: each.whole() for name, each in mlx_model(sources).parameters.items()}
    return replace(_of_checkpoint(checkpoint, tensors), files=carried_files(checkpoint))


def _side(operand: Sources | Contents, other: Sources | Contents) -> Side:
    if isinstance(operand, Contents):
        return Side(operand.format, operand.weights, operand.metadata, operand.tokens)
    with _as_it_is():
        tensors, tokens = _canonical(operand, other)
    return replace(_of_checkpoint(operand.source, tensors), tokens=tokens)


def _canonical(
    sources: Sources, other: Sources | Contents
) -> tuple[Mapping[str, Tensor], tuple[bytes, ...]]:
    """A checkpoint under the names that `other` has."""
    checkpoint = sources.source
    kind = other.format if isinstance(other, Contents) else "checkpoint"
    if kind == TOKENIZER_ONLY:
        return {}, token_bytes(read_vocabulary(checkpoint, embedding_rows(checkpoint)))
    if kind == "experts":
        return _experts(checkpoint, _widened(sources)), ()
    if checkpoint.config.get("model_type") == WHISPER:
        whisper = read_whisper(checkpoint, _widened(sources))
        return whisper.tensors, whisper.tokens
    if isinstance(other, Contents) and kind == "gguf":
        return _as_gguf(sources, other.metadata)
    try:
        decoder = read_decoder(checkpoint, sources.weights(checkpoint), task="generate")
    except WrongTarget:
        if kind != "checkpoint":
            raise
        return _as_gguf(sources, {})
    return decoder.tensors, token_bytes(decoder.vocabulary)


def _as_gguf(
    sources: Sources, fields: Mapping[str, Any]
) -> tuple[Mapping[str, Tensor], tuple[bytes, ...]]:
    """What a lossless build would hold, for the task of the file that has these fields."""
    if fields.get("general.architecture") == "clip":
        return weights_of(drafted_projector(sources)), ()
    pooling = fields.get(f"{fields.get('general.architecture')}.pooling_type")
    plain = "generate" if fields and "generate" in family_of(sources.source)[0].tasks else None
    task = "rerank" if pooling == RANK else "embed" if pooling else plain
    file, vocabulary = drafted(sources, replace(sources.settings, task=task))
    return weights_of(file), token_bytes(vocabulary)


def _widened(sources: Sources) -> Mapping[str, Tensor]:
    """With FP8 widened and an adapter merged. Other quantisations are compared as stored."""
    try:
        return sources.weights(sources.source)
    except WeightmillError:
        if sources.adapter:
            raise
        return sources.source.tensors


def _experts(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    found = {}
    mtp = mtp_prefixes(checkpoint.config, tensors)
    for layer, names in names_by_layer(n for n in tensors if not n.startswith(mtp)).items():
        held = {name: tensors[name] for name in names}
        for projection, matrices in read_layer(held, checkpoint.tensors, checkpoint.config).items():
            for expert, matrix in enumerate(matrices):
                found[canonical_name(layer, expert, projection)] = matrix
    return found


def _as_saved(checkpoint: Checkpoint) -> Side:
    return _of_checkpoint(checkpoint, checkpoint.tensors)


def _of_checkpoint(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> Side:
    weights = {
        name: Weight(tensor, checkpoint.tensors.get(tensor.name, tensor).dtype.lower())
        for name, tensor in tensors.items()
    }
    return Side("checkpoint", weights, checkpoint.config, files=checkpoint.companions)


def _only_experts(side: Side) -> Side:
    return replace(side, weights={n: w for n, w in side.weights.items() if ".moe.exp" in n})


def _with_head(side: Side, like: Side) -> Side:
    if "lm_head" in like.weights and "wte" in side.weights:
        return replace(side, weights={"lm_head": side.weights["wte"], **side.weights})
    return side
