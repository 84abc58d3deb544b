"""output/bf16: a checkpoint that transformers loads, and that computes what the source does."""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.formats.bf16.write import QUANTISATION_FILES
from weightmill.formats.inputs import Sources
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.checkpoints.fp8 import CONFIG_KEYS, quantization
from weightmill.sources.checkpoints.mtp import text_config
from weightmill.sources.checkpoints.names import CONFIG, INDEX_SUFFIX
from weightmill.sources.tokenizers.load import read_vocabulary
from weightmill.verification.behaviour import Prompt, Subject, check_behaviour
from weightmill.verification.checks import Finding, NotRun, Plan
from weightmill.verification.folders import check_sums, differing_keys
from weightmill.verification.logits import limits_for
from weightmill.verification.prompts import MOST_TOKENS
from weightmill.verification.reference import NATIVE, summary
from weightmill.verification.shards import check_stored, copy_faults, index_faults, read_shards

CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")


def plan(path: Path, sources: Sources, settings: Settings) -> Plan:
    source, shards = sources.source, cache(partial(read_shards, path))
    expected = sources.weights(source)
    # Widening is exact, and a merged adapter is rounded once.
    limits = limits_for("f32" if sources.adapter is None else "bf16")
    native = source.config.get("model_type") == NATIVE
    return {
        "checksums": lambda: check_sums(path),
        "indexes": lambda: Finding([*index_faults(path, shards()), *_file_faults(path, source)]),
        "tensors": lambda: check_stored(expected, source.tensors, shards()),
        "logits": lambda: check_behaviour(
            sources,
            _subject(source),
            limits,
            "torch" if native else "transformers",
            partial(_native_logits if native else _logits, path),
        ),
    }


def _file_faults(path: Path, source: Checkpoint) -> Iterator[str]:
    copied = {
        name: original
        for name, original in source.companions.items()
        if name not in (CONFIG, *QUANTISATION_FILES) and not name.endswith(INDEX_SUFFIX)
    }
    yield from copy_faults(path, copied)
    if CONFIG in source.companions:
        config = read_json(path / CONFIG)
        if quantization(config):
            yield f"{CONFIG} still says that the weights are quantised"
        kept = {
            key: value
            for key, value in source.config.items()
            if key not in (*CONFIG_KEYS, "dtype", "torch_dtype") and not key.endswith("_config")
        }
        yield from differing_keys(CONFIG, config, kept)


def _subject(source: Checkpoint) -> Subject:
    config = text_config(source.config)
    rows = config.get("vocab_size")
    if type(rows) is not int or source.config.get("is_encoder_decoder"):
        raise NotRun("config.json does not describe a causal language model")
    try:
        vocabulary = read_vocabulary(source, rows)
    except WeightmillError as error:
        raise NotRun(f"the prompts cannot be tokenised: {error}") from None
    context = next((config[key] for key in CONTEXT_KEYS if config.get(key)), MOST_TOKENS)
    weights = sum(tensor.size for tensor in source.tensors.values())
    routed = any("expert" in key and value for key, value in config.items())
    return Subject(vocabulary, context, weights, routed)


def _logits(path: Path, prompts: Mapping[str, Prompt]) -> list[Array]:
    from weightmill.verification import torch_models

    with torch_models.quietly():
        try:
            model, missing = torch_models.folder_model(path)
            logits = [torch_models.logits(model, prompt.ids) for prompt in prompts.values()]
        except Exception as error:  # it has just run the source, so the output is at fault
            raise WeightmillError(f"transformers cannot run it: {summary(error)}") from None
    if missing:
        raise WeightmillError(f"transformers finds no {missing[0]} in it")
    return logits


def _native_logits(path: Path, prompts: Mapping[str, Prompt]) -> list[Array]:
    from weightmill.verification import native, torch_models

    weights = native.float_weights(torch_models.state_dict(read_shards(path).tensors))
    try:
        config = read_json(path / CONFIG)
        return [native.logits(config, weights, prompt.ids) for prompt in prompts.values()]
    except (KeyError, RuntimeError) as error:
        raise WeightmillError(f"torch cannot run it: {summary(error)}") from None
