"""Merging a LoRA adapter into its base, as lazy steps."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np

from weightmill import losses
from weightmill.dtypes import FLOATS
from weightmill.errors import Problems, WeightmillError, warn
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.mtp import text_config
from weightmill.sources.checkpoints.names import (
    ADAPTER_CONFIG,
    MODULES,
    is_sentence_file,
    is_tokenizer_file,
    is_vocabulary,
)
from weightmill.sources.hub.client import download
from weightmill.sources.lora.config import LoraConfig, read_lora_config
from weightmill.sources.lora.ends import TIE_KEYS, Ends, Traits, doubtful_twins, find_ends
from weightmill.sources.lora.experts import (
    is_listed,
    is_stacked,
    is_switched,
    merge_listed,
    merge_stacked,
    merge_switched,
)
from weightmill.sources.lora.heads import task_config, task_head, with_task_head
from weightmill.sources.lora.names import BaseNames
from weightmill.sources.lora.tensors import Factors, Tokens, sort_tensors
from weightmill.tensors.recipes.lora import low_rank
from weightmill.tensors.recipes.tensor import Tensor, constant
from weightmill.tensors.recipes.views import concatenate, reshape, take, transpose

_CHECK_BASE = "Check that the source is the model that the adapter was trained on."
_SAVE_ROWS = (
    "If the vocabulary was resized for training, save the adapter again with "
    "save_pretrained(..., save_embedding_layers=True)."
)


def adapted(base: Checkpoint, adapter: Checkpoint, traits: Traits | None = None) -> Checkpoint:
    """The base with the config and the small files that the merged model has."""
    lora = read_lora_config(adapter)
    config, parts = dict(base.config), sort_tensors(adapter, lora)
    if base.hub and (
        twins := {end.name for end in doubtful_twins(base.tensors, config, parts, traits)}
    ):
        holders = [shard for shard, names in base.shards.items() if twins.intersection(names)]
        download(base.hub, set(holders).intersection(base.remote.values()))
    ends = find_ends(base.tensors, config, lora, parts, traits)
    if ends and ends.new_rows not in (None, base.tensors[ends.embedding].rows):
        config = _with_field(config, ("vocab_size",), ends.new_rows)
    if ends and ends.was_tied and not ends.stays_tied:
        config = _with_field(config, TIE_KEYS, False)
        if ends.has_factors:
            warn(
                f"{adapter.label} adapts the embedding and the head apart, so the output unties "
                "them and computes what was trained. PEFT's merge_and_unload() would not."
            )
    if head := task_head(lora, parts):
        config |= task_config(config, lora, head)
    return replace(base, config=config, companions=_companions(base, adapter))


def refuse_unsaved_rows(merged: Checkpoint, base: Checkpoint) -> None:
    """For a target that copies the tokenizer unread. The others refuse such tokens themselves."""
    ours, theirs = (each.companions.get("tokenizer.json") for each in (merged, base))
    rows = text_config(merged.config).get("vocab_size")
    if ours == theirs or type(rows) is not int:
        return
    options = merged.companions.get("tokenizer_config.json")
    padding = read_json(options).get("pad_token") if options else None
    padding = padding.get("content") if isinstance(padding, dict) else padding
    if _last_added(ours, padding) > max(rows - 1, _last_added(theirs, None)):
        losses.refuse(
            "tokenization",
            f"{ours} adds tokens beyond the {rows} rows of the embedding. {_SAVE_ROWS}",
        )


def merge(
    tensors: Mapping[str, Tensor],
    config: Mapping[str, Any],
    adapter: Checkpoint,
    traits: Traits | None = None,
) -> dict[str, Tensor]:
    """The base's tensors with the adapter in them. Those it doesn't touch stay the same objects.

    `config` is the base's own, not that from `adapted`: it says whether the ends were tied.
    """
    lora, problems = read_lora_config(adapter), Problems()
    parts = sort_tensors(adapter, lora)
    head = task_head(lora, parts)
    ends = find_ends(tensors, config, lora, parts, traits)
    merged = with_task_head(tensors, head) if head else dict(tensors)
    if ends and ends.was_tied and ends.head not in merged:
        merged[ends.head] = replace(merged[ends.embedding], name=ends.head)
    names, is_in_out = BaseNames(merged), _is_stored_in_out(tensors, config, lora)

    def in_base(name: str) -> str:
        found = names.find(name)
        if found is None and ends and ends.is_copy(name):
            return ends.embedding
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

    tokens = {}
    for name, trained in parts.tokens.items():
        with problems.gathering():
            tokens[in_base(name)] = trained
    if ends and ends.was_tied and ends.embedding in tokens:
        tokens.setdefault(ends.head, tokens[ends.embedding])
    for name, trained in tokens.items():
        with problems.gathering():
            merged[name] = _with_tokens(merged[name], trained)

    with problems.gathering():
        merged |= merge_listed(merged, names, list(filter(is_listed, parts.factors)), lora)
    for factors in filterfalse(is_listed, parts.factors):
        with problems.gathering():
            if is_stacked(factors):
                merged |= merge_stacked(merged, names, factors, parts.factors, lora)
                continue
            if is_switched(factors):
                merged |= merge_switched(merged, names, factors, lora)
                continue
            name = in_base(f"{factors.module}.weight")
            is_end = ends is not None and name in (ends.embedding, ends.head)
            flipped = is_in_out and not is_end
            advice = f"{_SAVE_ROWS} {_CHECK_BASE}" if is_end else _CHECK_BASE
            merged[name] = _add_product(merged[name], factors, lora, flipped, advice)
            if factors.bias is not None:
                name = in_base(f"{factors.module}.bias")
                merged[name] = _add_bias(merged[name], factors.bias, lora.scale_of(factors.module))
    problems.raise_if_any()
    if ends:
        _settle_ends(merged, tensors, ends)
    return merged


def _settle_ends(merged: dict[str, Tensor], base: Mapping[str, Tensor], ends: Ends) -> None:
    """Whatever is one tensor with the embedding follows it."""
    embedding = merged[ends.embedding]
    if ends.stays_tied and ends.head not in base:
        del merged[ends.head]
    if embedding is not base[ends.embedding]:
        twins = (*ends.copies, *[ends.head] * (ends.stays_tied and ends.head in base))
        merged |= {name: replace(embedding, name=name) for name in twins}
    head = merged.get(ends.head)
    if head is not None and ends.new_rows is not None and head.rows != embedding.rows:
        raise WeightmillError(
            f"With the adapter, {ends.embedding} has {embedding.rows} rows and {ends.head} has "
            f"{head.rows}. {_SAVE_ROWS}"
        )


def _with_field(config: dict[str, Any], keys: tuple[str, ...], value: Any) -> dict[str, Any]:
    """The config with a field of its language model set, under each spelling that it uses."""
    nested = config.get("text_config")
    held = [key for key in keys if key in config]
    if not isinstance(nested, dict):
        return config | dict.fromkeys(held or keys[:1], value)
    # transformers reads the tie from the outer config, and the sizes from the inner one.
    outer = held or [key for key in keys[:1] if key in TIE_KEYS]
    return config | dict.fromkeys(outer, value) | {"text_config": _with_field(nested, keys, value)}


def _companions(base: Checkpoint, adapter: Checkpoint) -> dict[str, Path]:
    """The adapter's tokenizer and sentence-transformers modules replace the base's."""

    def is_module_file(name: str) -> bool:
        return is_sentence_file(name) or ("/" in name and not is_tokenizer_file(name))

    files = dict(base.companions)
    for is_of_kind, is_whole in (
        (is_tokenizer_file, any(map(is_vocabulary, adapter.companions))),
        (is_module_file, MODULES in adapter.companions),
    ):
        files = {name: path for name, path in files.items() if not (is_whole and is_of_kind(name))}
        files |= {name: path for name, path in adapter.companions.items() if is_of_kind(name)}
    return dict(sorted(files.items()))


def _last_added(tokenizer: Path | None, padding: object) -> int:
    """A token that only pads needs no row."""
    added = read_json(tokenizer).get("added_tokens") if tokenizer else None
    tokens = [t for t in added if isinstance(t, dict)] if isinstance(added, list) else []
    ids = [token.get("id") for token in tokens if token.get("content") != padding]
    return max((number for number in ids if type(number) is int), default=-1)


def _replacement(base: Tensor, saved: Tensor, ends: Ends | None) -> Tensor:
    shape = base.shape
    if ends and base.name in (
        *(ends.embedding, *ends.copies),
        *(ends.head, re.sub("weight$", "bias", ends.head)),
    ):
        shape = (ends.new_rows or shape[0], *shape[1:]) if shape else shape
    if saved.shape != shape:
        raise WeightmillError(
            f"The adapter's {saved.name} is {list(saved.shape)}, and the source's {base.name} is "
            f"{list(base.shape)}. {_CHECK_BASE}"
        )
    return replace(saved, name=base.name)


def _with_tokens(base: Tensor, tokens: Tokens) -> Tensor:
    """The trained rows in place of the base's. Those past its end add to it."""
    indices, rows = tokens.indices, tokens.rows
    if rows.shape != (len(indices), base.cols) or not {base.dtype, rows.dtype} <= FLOATS:
        raise WeightmillError(
            f"The adapter's {rows.name} is {list(rows.shape)}, and not {len(indices)} rows of "
            f"{base.name}, as trainable_token_indices has it. {_CHECK_BASE}"
        )
    added = sum(index >= base.rows for index in indices)
    if max(indices) >= base.rows + added:
        raise WeightmillError(
            f"The adapter trains token {max(indices)}, and {base.name} has {base.rows} rows. "
            f"{_SAVE_ROWS}"
        )
    order = np.arange(base.rows + added)
    order[list(indices)] = base.rows + np.arange(len(indices))
    return take(concatenate([base, rows]), order)


def _is_stored_in_out(
    tensors: Mapping[str, Tensor], config: Mapping[str, Any], lora: LoraConfig
) -> bool:
    """PEFT goes by the layer's class, and a Conv1D shows in the shape of the fused Q, K and V."""
    if any(name.endswith(".c_attn.weight") and t.cols == 3 * t.rows for name, t in tensors.items()):
        return True
    # Only for a model whose layers transformers doesn't define is the flag all there is to go by.
    return lora.fan_in_fan_out and ("auto_map" in config or "model_type" not in config)


def _add_product(
    base: Tensor, factors: Factors, lora: LoraConfig, flipped: bool, advice: str
) -> Tensor:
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
            f"fit its shape {list(base.shape)}. {advice}"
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
