"""output/bf16: a checkpoint that transformers loads, and that computes what the source does."""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.formats.bf16.write import DROPPED_KEYS, QUANTISATION_FILES
from weightmill.models.reading.registry import NATIVE
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.fp8 import quantization
from weightmill.sources.checkpoints.mtp import text_config
from weightmill.sources.checkpoints.names import CONFIG, INDEX_SUFFIX, PARAMS, SPLIT_META
from weightmill.sources.tokenizers.codec import Codec
from weightmill.sources.tokenizers.load import read_vocabulary
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.verification.behaviour import Prompt, Subject, check_behaviour
from weightmill.verification.checks import Finding, NotRun, Plan, Recognised
from weightmill.verification.folders import check_sums, json_faults
from weightmill.verification.logits import LIMITS
from weightmill.verification.prompts import MOST_TOKENS
from weightmill.verification.reference import summary
from weightmill.verification.shards import (
    HARMLESS,
    check_stored,
    copy_faults,
    index_faults,
    licence_faults,
    read_shards,
)
from weightmill.verification.source import Rederived

CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")

Tensors = Mapping[str, Tensor]


def recognise(path: Path, settings: Settings) -> Recognised | None:
    """Any folder of shards, unless it is of a format that says more of itself."""
    if settings.quantized is not None or (path / SPLIT_META).exists():
        return None
    return Recognised("bf16", {}) if any(path.glob("*.safetensors")) else None


def plan(path: Path, sources: Rederived, settings: Settings) -> Plan:
    source = sources.source
    weights = frozenset(name for name in source.companions if name.endswith(".safetensors"))
    shards = cache(partial(read_shards, path, weights))
    expected = sources.float_weights(source)
    native = source.config.get("model_type") == NATIVE

    def logits() -> Finding:
        evaluate = partial(_native_logits if native else folder_logits, path)
        # Widening is exact, and a merged adapter is rounded.
        held = shards().tensors
        is_rounded = any(held.get(n, each).dtype != each.dtype for n, each in expected.items())
        unrounded = partial(evaluate, expected) if is_rounded else None
        runtime, own = "torch" if native else "transformers", partial(evaluate, None)
        return check_behaviour(
            sources, checkpoint_subject(source, expected), LIMITS["f32"], runtime, own, unrounded
        )

    return {
        "checksums": lambda: check_sums(path),
        "indexes": lambda: Finding([*index_faults(path, shards()), *_file_faults(path, sources)]),
        "tensors": lambda: check_stored(
            expected, sources.unadapted(expected), shards(), sources.merging_error
        ),
        "logits": logits,
    }


def companion_faults(path: Path, sources: Rederived) -> Iterator[str]:
    source = sources.source
    yield from licence_faults(path, sources)
    copied = {
        name: original
        for name, original in source.companions.items()
        if name not in (CONFIG, PARAMS, *QUANTISATION_FILES) and not name.endswith(INDEX_SUFFIX)
    }
    yield from copy_faults(path, copied)
    for name in QUANTISATION_FILES:
        if (path / name).exists():
            yield f"{name} still says that the weights are quantised"


def _file_faults(path: Path, sources: Rederived) -> Iterator[str]:
    source = sources.source
    yield from companion_faults(path, sources)
    if CONFIG in source.companions:
        if quantization(read_json(path / CONFIG)):
            yield f"{CONFIG} still says that the weights are quantised"
        yield from json_faults(path / CONFIG, unquantised_config(source.config), HARMLESS)
    if PARAMS in source.companions:
        params = read_json(source.companions[PARAMS])
        kept = {key: value for key, value in params.items() if not key.startswith("quantization")}
        yield from json_faults(path / PARAMS, kept)


def unquantised_config(config: Mapping[str, Any]) -> dict[str, Any]:
    def widened(key: str, value: Any) -> Any:
        if isinstance(value, Mapping) and key.endswith("_config"):
            return unquantised_config(value)
        return "bfloat16" if key.endswith("dtype") and str(value).startswith("float8") else value

    return {key: widened(key, value) for key, value in config.items() if key not in DROPPED_KEYS}


def checkpoint_subject(source: Checkpoint, tensors: Tensors) -> Subject:
    config = text_config(source.config)
    rows = config.get("vocab_size")
    if type(rows) is not int or source.config.get("is_encoder_decoder"):
        raise NotRun("config.json does not describe a causal language model")
    try:
        vocabulary = read_vocabulary(source, rows)
    except WeightmillError as error:
        raise NotRun(f"the prompts cannot be tokenised: {error}") from None
    context = next((config[key] for key in CONTEXT_KEYS if config.get(key)), MOST_TOKENS)
    weights = sum(tensor.size for tensor in tensors.values())
    routed = any("expert" in key and value for key, value in config.items())
    return Subject(Codec(vocabulary).encode, rows, context, weights, routed)


def folder_logits(
    path: Path, tensors: Tensors | None, prompts: Mapping[str, Prompt]
) -> list[Array]:
    from weightmill.verification import torch_models

    with torch_models.quietly():
        try:
            model, missing = torch_models.folder_model(path, tensors)
            logits = [torch_models.logits(model, prompt.ids) for prompt in prompts.values()]
        except Exception as error:  # it has just run the source, so the output is at fault
            raise WeightmillError(f"transformers cannot run it: {summary(error)}") from None
    if missing:
        raise WeightmillError(f"transformers finds no {missing[0]} in it")
    return logits


def _native_logits(
    path: Path, tensors: Tensors | None, prompts: Mapping[str, Prompt]
) -> list[Array]:
    from weightmill.verification import native, torch_models

    weights = native.float_weights(torch_models.state_dict(tensors or read_shards(path).tensors))
    try:
        config = read_json(path / CONFIG)
        return [native.logits(config, weights, prompt.ids) for prompt in prompts.values()]
    except (KeyError, RuntimeError) as error:
        raise WeightmillError(f"torch cannot run it: {summary(error)}") from None
