"""The door through which a checkpoint becomes a model of its family."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from weightmill import models
from weightmill.errors import Problems, WeightmillError, WrongTarget, warn
from weightmill.models.decoder.anatomy import contradictions
from weightmill.models.decoder.gather import gather
from weightmill.models.decoder.model import Decoder, DecoderConfig
from weightmill.models.reading.context import with_context
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import Fields, shown
from weightmill.models.reading.keys import note_unread
from weightmill.models.reading.task import task_of
from weightmill.models.reading.weights import Weights
from weightmill.models.reading.wrapper import Wrapper
from weightmill.sources.checkpoints.checkpoint import Checkpoint, is_consolidated
from weightmill.sources.tokenizers.load import read_vocabulary
from weightmill.tensors.recipes.tensor import Tensor

# Each file in models/ is named for its model_type, so a new family needs no line here. Families
# only choose tensors and steps, which recipes are keyed by, so no key needs their code.
FAMILIES = tuple(
    module.name
    for module in pkgutil.iter_modules(models.__path__)
    if not module.ispkg and module.name != "whisper"
)
# The file for Mistral's own layout, which has params.json in place of config.json.
CONSOLIDATED = "mistral_consolidated"


@dataclass(frozen=True)
class Opened:
    """A model whose config is sound, and whose tensors are still to be taken."""

    family: Family[Any]
    config: Any  # as the family reads it
    saved: Weights
    task: str


def load_family(model_type: str) -> Family[Any] | Wrapper:
    """`model_type` is one of `FAMILIES`. No other family's file is imported."""
    family: Family[Any] | Wrapper = import_module(f"{models.__name__}.{model_type}").FAMILY
    return family


def family_of(checkpoint: Checkpoint) -> tuple[Family[Any], Mapping[str, Any], Wrapper | None]:
    """The family of the language model, its part of the config, and what wraps it."""
    config = {"model_type": CONSOLIDATED} if is_consolidated(checkpoint) else checkpoint.config
    outer = _named(checkpoint, config)
    if isinstance(outer, Family):
        return outer, config, None
    config = outer.config(checkpoint)
    inner = _named(checkpoint, config)
    if isinstance(inner, Wrapper):
        raise WrongTarget(f"{checkpoint.label} nests a {inner.title} as its text model.")
    return inner, config, outer


def _named(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Family[Any] | Wrapper:
    model_type = config.get("model_type")
    if isinstance(model_type, str) and (name := model_type.replace("-", "_")) in FAMILIES:
        return load_family(name)
    if model_type is not None:
        cause = f"has model_type {shown(model_type)}, which is not a supported language model"
    elif config:
        cause = "has no model_type in its config.json"
    else:
        cause = "has no config.json to say what model it is"
    raise WrongTarget(f"{checkpoint.label} {cause}. Supported: {', '.join(FAMILIES)}.")


def read_config(checkpoint: Checkpoint, context_length: int | None = None) -> Any:
    """The config in its family's own class."""
    (family, values, wrapper), problems = family_of(checkpoint), Problems()
    fields = Fields(values, f"config.json of {checkpoint.label}", problems, family.defaults)
    config = family.read_config(fields)
    if family.names and not fields.flag("is_causal", True):
        config = replace(config, causal=False)
    elif "generate" in family.tasks and not fields.flag("is_causal", True):
        fields.unsupported(f"is_causal is false, and {family.title} is supported as causal only.")
    fields.known("is_causal")
    problems.raise_if_any()
    if isinstance(config, DecoderConfig):
        for contradiction in contradictions(config):
            problems.add(f"{fields.where}: {contradiction}. Correct the file.")
        problems.raise_if_any()
        config = _without_idle_windows(config, max(config.max_seq_len, context_length or 0))
    note_unread(fields, family.harmless, wrapper.unread(checkpoint) if wrapper else ())
    for warning in dict.fromkeys(fields.warnings):
        warn(warning)
    return config


def _without_idle_windows(config: DecoderConfig, context: int) -> DecoderConfig:
    """A window that spans the whole context is no window, and so bars no format."""
    if config.window_rope:  # The windows also say which layers have it.
        return config
    windows = tuple(size if size < context else 0 for size in config.sliding_windows)
    return replace(config, sliding_windows=windows if any(windows) else ())


def check_small_files(checkpoint: Checkpoint, problems: Problems) -> None:
    """Gather the faults of the config and of the tokenizer, so that neither hides the other's."""
    with problems.gathering():
        read_config(checkpoint)
    if type(rows := checkpoint.config.get("vocab_size")) is int and rows > 0:
        with problems.gathering():
            read_vocabulary(checkpoint, rows)


def open_model(
    checkpoint: Checkpoint,
    tensors: Mapping[str, Tensor],
    context_length: int | None = None,
    task: str | None = None,
) -> Opened:
    """`tensors` are the checkpoint's, with FP8 widened and any adapter merged."""
    family, _, wrapper = family_of(checkpoint)
    try:
        config = read_config(checkpoint, context_length)
    except WrongTarget:
        raise
    except WeightmillError:
        check_small_files(checkpoint, problems := Problems())
        problems.raise_if_any()
        raise
    if wrapper:
        tensors = wrapper.tensors(checkpoint, tensors)
    saved = Weights(family, checkpoint, tensors, wrapper.prefixes if wrapper else ())
    return Opened(family, config, saved, task_of(family, checkpoint, task))


def read_decoder(
    checkpoint: Checkpoint,
    tensors: Mapping[str, Tensor],
    context_length: int | None = None,
    task: str | None = None,
) -> Decoder:
    """The decoder view, for the formats that compute with it."""
    family, _, _ = family_of(checkpoint)
    if not family.names:
        raise WrongTarget(
            f"{checkpoint.label} is of the {family.title} family, whose computation this format "
            "cannot express."
        )
    model = open_model(checkpoint, tensors, context_length, task)
    if model.task != "generate":
        raise WrongTarget(
            f"The task of {checkpoint.label} is to {model.task}, and this format only generates "
            "text. Set task=generate to convert it as a plain language model."
        )
    config, canonical = gather(model.config, model.saved)
    vocabulary = model.saved.finish(config.vocab_size)
    decoder = Decoder(config, canonical, vocabulary, tuple(model.saved.checks))
    return with_context(decoder, context_length)
