"""The door through which a checkpoint becomes a canonical model."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module

from weightmill import models
from weightmill.errors import Problems, WeightmillError, WrongTarget, warn
from weightmill.models.decoder.anatomy import contradictions
from weightmill.models.decoder.gather import gather
from weightmill.models.decoder.model import Decoder, DecoderConfig
from weightmill.models.decoder.tying import Tie, settle_tie
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import Fields, shown
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.mtp import mtp_prefixes, warn_of_absent_mtp
from weightmill.sources.tokenizers.load import read_vocabulary
from weightmill.tensors.recipes.tensor import Tensor

# Each file in models/ is named for its model_type, so a new family needs no line here. Families
# only choose tensors and views, which recipes are keyed by, so no key needs their code.
FAMILIES: Mapping[str, Family] = {
    module.name: import_module(f"{models.__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(models.__path__)
    if not module.ispkg and module.name != "whisper"
}


def family_of(checkpoint: Checkpoint) -> Family:
    model_type = checkpoint.config.get("model_type")
    if isinstance(model_type, str) and model_type in FAMILIES:
        return FAMILIES[model_type]
    if model_type is not None:
        cause = f"has model_type {shown(model_type)}, which is not a supported language model"
    elif checkpoint.config:
        cause = "has no model_type in its config.json"
    else:
        cause = "has no config.json to say what model it is"
    raise WrongTarget(f"{checkpoint.label} {cause}. Supported: {', '.join(FAMILIES)}.")


def read_config(checkpoint: Checkpoint) -> DecoderConfig:
    family, problems = family_of(checkpoint), Problems()
    where = f"config.json of {checkpoint.label}"
    config = family.read_config(Fields(checkpoint.config, where, problems, family.defaults))
    problems.raise_if_any()
    for contradiction in contradictions(config):
        problems.add(f"{where}: {contradiction}. Correct the file.")
    problems.raise_if_any()
    # A window that spans the whole context is no window, and so bars no format.
    windows = tuple(size if size < config.max_seq_len else 0 for size in config.sliding_windows)
    return replace(config, sliding_windows=windows if any(windows) else ())


def check_small_files(checkpoint: Checkpoint, problems: Problems) -> None:
    """Gather the faults of the config and of the tokenizer, so that neither hides the other's."""
    with problems.gathering():
        read_config(checkpoint)
    if type(rows := checkpoint.config.get("vocab_size")) is int and rows > 0:
        with problems.gathering():
            read_vocabulary(checkpoint, rows)


def read_decoder(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> Decoder:
    """`tensors` are the checkpoint's, with FP8 widened and any adapter merged."""
    family, problems = family_of(checkpoint), Problems()
    try:
        config = read_config(checkpoint)
    except WrongTarget:
        raise
    except WeightmillError:
        check_small_files(checkpoint, problems)
        problems.raise_if_any()
        raise
    tensors = _without_mtp(checkpoint, tensors)
    tie = settle_tie(family, tensors, checkpoint.tensors) if config.tied else Tie(False, tensors)
    config = replace(config, tied=tie.tied)
    canonical = gather(family, config, tie.tensors, checkpoint.label, problems)
    with problems.gathering():
        vocabulary = read_vocabulary(checkpoint, config.vocab_size)
    problems.raise_if_any()
    return Decoder(config, canonical, vocabulary, tie.checks)


def _without_mtp(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    prefixes = mtp_prefixes(checkpoint.config, list(tensors))
    warn_of_absent_mtp(checkpoint.config, prefixes)
    if prefixes:
        warn(
            f"{checkpoint.label} has MTP layers ({', '.join(prefixes)}), which this format cannot "
            "hold. They are left out; they serve speculative decoding only."
        )
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}
    return tensors
