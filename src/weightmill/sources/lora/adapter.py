"""Merging a PEFT LoRA adapter into its base, as lazy steps."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from weightmill.dtypes import FLOATS
from weightmill.errors import Problems, WeightmillError, warn
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.folder import list_folder
from weightmill.sources.checkpoints.names import (
    ADAPTER_CONFIG,
    CONFIG,
    WEIGHTS_KEY,
    adapter_weights,
    is_adapter_file,
    is_tokenizer_file,
    is_vocabulary,
    model_weights,
)
from weightmill.sources.hub.client import is_hub_id, resolve
from weightmill.sources.lora.config import LoraConfig, read_fields, read_lora_config
from weightmill.sources.lora.ends import Ends, find_ends
from weightmill.sources.lora.experts import is_stacked, merge_stacked
from weightmill.sources.lora.tensors import BaseNames, Factors, sort_tensors
from weightmill.tensors.recipes.lora import low_rank
from weightmill.tensors.recipes.tensor import Tensor, constant
from weightmill.tensors.recipes.views import reshape, transpose

# Their blocks store matrices (in, out). PEFT goes by the layer's class, whatever the config says.
_CONV1D_FAMILIES = ("gpt2", "openai-gpt", "imagegpt")
_CHECK_BASE = "Check that the source is the model that the adapter was trained on."


def is_adapter(source: str, *, revision: str, pins: Path) -> bool:
    if is_hub_id(source):
        return adapter_weights(resolve(source, revision, pins).files) is not None
    path = Path(source)
    if os.path.isfile(path):
        return is_adapter_file(path.name) and os.path.exists(path.parent / ADAPTER_CONFIG)
    return os.path.isdir(path) and adapter_weights(list_folder(path)) is not None


def base_of(adapter: Checkpoint) -> tuple[str, str]:
    """The source and the revision of the adapter's base, as transformers would find it."""
    if _has_model_beside(adapter):
        if adapter.hub is None:
            warn(
                f"{adapter.label} holds a model and an adapter, so the adapter is merged into that "
                "model. If it is merged already, name the model's file or index as the source."
            )
            return str(adapter.folder), "main"
        warn(
            f"{adapter.label} holds a model and an adapter. As in transformers, the adapter is "
            "merged into the base that it names, and the model beside it is not used."
        )
    fields = read_fields(adapter)
    base, revision = fields.get("base_model_name_or_path"), fields.get("revision") or "main"
    remedy = f"Name the base yourself: source=BASE adapter={adapter.label}"
    if not base or not all(
        isinstance(text, str) and text.isprintable() for text in (base, revision)
    ):
        raise WeightmillError(f"The adapter {adapter.label} names no base model. {remedy}")
    # An adapter from the hub has no business choosing a folder on this machine.
    for start in () if adapter.hub else (Path.cwd(), adapter.folder, adapter.folder.parent):
        path = start / os.path.expanduser(base)
        if os.path.exists(path) and not os.path.samefile(path, adapter.folder):
            return str(path), revision
    if not is_hub_id(base):
        raise WeightmillError(
            f"The adapter {adapter.label} names the base {base!r}, which is neither a hub id nor "
            f"a folder that is here. {remedy}"
        )
    return base, revision


def _has_model_beside(adapter: Checkpoint) -> bool:
    if CONFIG not in adapter.listing:
        return False
    return WEIGHTS_KEY in adapter.config or bool(model_weights(adapter.listing, adapter.label))


def adapted(base: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    """The base with the config and the tokenizer that the merged model has."""
    config = dict(base.config)
    ends = find_ends(base.tensors, config, read_lora_config(adapter), sort_tensors(adapter))
    if ends and ends.new_rows not in (None, base.tensors[ends.embedding].rows):
        config["vocab_size"] = ends.new_rows
    if ends and ends.was_tied and not ends.stays_tied:
        config["tie_weights" if "tie_weights" in config else "tie_word_embeddings"] = False
        if ends.has_factors:
            warn(
                f"{adapter.label} adapts the embedding and the head apart, so the output unties "
                "them and computes what was trained. PEFT's merge_and_unload() would not."
            )
    companions = dict(base.companions)
    if any(map(is_vocabulary, adapter.companions)):
        companions = {
            name: path for name, path in companions.items() if not is_tokenizer_file(name)
        }
    companions |= {n: path for n, path in adapter.companions.items() if is_tokenizer_file(n)}
    return replace(base, config=config, companions=dict(sorted(companions.items())))


def merge(
    tensors: Mapping[str, Tensor], config: Mapping[str, Any], adapter: Checkpoint
) -> dict[str, Tensor]:
    """The base's tensors with the adapter in them. Those it doesn't touch stay the same objects.

    `config` is the base's own, not that from `adapted`: it says whether the ends were tied.
    """
    lora, parts, problems = read_lora_config(adapter), sort_tensors(adapter), Problems()
    ends, merged = find_ends(tensors, config, lora, parts), dict(tensors)
    if ends and ends.was_tied and ends.head not in merged:
        merged[ends.head] = replace(merged[ends.embedding], name=ends.head)
    names = BaseNames(merged)

    def in_base(name: str) -> str:
        found = names.find(name)
        if found is None:
            raise WeightmillError(
                f"{adapter.label} adapts {name}, which the source lacks. {_CHECK_BASE}"
            )
        return found

    for name, tensor in parts.saved.items():
        with problems.gathering():
            merged[in_base(name)] = _replacement(merged[in_base(name)], tensor, ends)
    if ends and ends.shared:
        (other,) = {ends.embedding, ends.head} - {ends.shared}
        merged[other] = replace(merged[ends.shared], name=other)

    for factors in parts.factors:
        with problems.gathering():
            if is_stacked(factors):
                merged |= merge_stacked(merged, names, factors, lora)
                continue
            name = in_base(f"{factors.module}.weight")
            flipped = _is_stored_in_out(config, lora) and not (ends and name == ends.head)
            merged[name] = _add_product(merged[name], factors, lora, flipped)
            if factors.bias is not None:
                name = in_base(f"{factors.module}.bias")
                merged[name] = _add_bias(merged[name], factors.bias, lora.scale_of(factors.module))
    problems.raise_if_any()

    if ends and ends.stays_tied:
        if ends.head not in tensors:
            del merged[ends.head]
        elif merged[ends.embedding] is not tensors[ends.embedding]:
            merged[ends.head] = replace(merged[ends.embedding], name=ends.head)
    return merged


def _replacement(base: Tensor, saved: Tensor, ends: Ends | None) -> Tensor:
    shape = base.shape
    if ends and base.name in (ends.embedding, ends.head, re.sub("weight$", "bias", ends.head)):
        shape = (ends.new_rows or shape[0], *shape[1:]) if shape else shape
    if saved.shape != shape:
        raise WeightmillError(
            f"The adapter's {saved.name} is {list(saved.shape)}, and the source's {base.name} is "
            f"{list(base.shape)}. {_CHECK_BASE}"
        )
    return replace(saved, name=base.name)


def _is_stored_in_out(config: Mapping[str, Any], lora: LoraConfig) -> bool:
    if config.get("model_type") in _CONV1D_FAMILIES:
        return True
    # Only for a model whose layers transformers doesn't define is the flag all there is to go by.
    return lora.fan_in_fan_out and ("auto_map" in config or "model_type" not in config)


def _add_product(base: Tensor, factors: Factors, lora: LoraConfig, flipped: bool) -> Tensor:
    if base.dtype not in FLOATS:
        raise WeightmillError(
            f"{base.name} is stored as {base.dtype}, and an adapter merges only into "
            "floating-point weights. Use the unquantised base as the source."
        )
    a, b, rank = factors.a, factors.b, lora.rank_of(factors.module)
    if a.shape[:1] != (rank,) or b.shape[1:2] != (rank,):
        raise WeightmillError(
            f"{ADAPTER_CONFIG} gives {factors.module} the rank {rank}, but its lora_A is "
            f"{list(a.shape)} and its lora_B {list(b.shape)}. Mend r or rank_pattern."
        )
    flipped = flipped or factors.is_embedding
    # A convolution's A has the kernel's axes after its own, and its B has a kernel of one.
    shape = (b.shape[0], *a.shape[1:])
    if base.shape != (shape[::-1] if flipped else shape) or b.size != shape[0] * rank:
        raise WeightmillError(
            f"The adapter's factors for {base.name}, {list(a.shape)} and {list(b.shape)}, don't "
            f"fit its shape {list(base.shape)}. {_CHECK_BASE}"
        )
    rows, cols = shape[0], math.prod(shape[1:])
    left, right, scale = (
        reshape(b, (rows, rank)),
        reshape(a, (rank, cols)),
        lora.scale_of(factors.module),
    )
    if flipped:
        left, right, rows, cols = transpose(right), transpose(left), cols, rows
    return reshape(low_rank(reshape(base, (rows, cols)), left, right, scale), base.shape)


def _add_bias(base: Tensor, bias: Tensor, scale: float) -> Tensor:
    if base.shape != bias.shape or len(base.shape) != 1:
        raise WeightmillError(f"The adapter's {bias.name} doesn't fit {base.name}. {_CHECK_BASE}")
    return low_rank(base, constant(base.name, np.ones((1, 1), np.float32)), bias, scale)
