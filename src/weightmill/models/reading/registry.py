"""The door through which a checkpoint becomes a model of its family."""

import math
import pkgutil
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from weightmill import models
from weightmill.errors import Problems, WeightmillError, WrongTarget, warn
from weightmill.models.decoder.anatomy import contradictions
from weightmill.models.decoder.model import Decoder, DecoderConfig
from weightmill.models.reading.config import Config
from weightmill.models.reading.context import with_context
from weightmill.models.reading.family import Family, Graph
from weightmill.models.reading.fields import Fields, shown
from weightmill.models.reading.keys import other_reader, refuse_unknown, unknown_keys
from weightmill.models.reading.rows import Found, find
from weightmill.models.reading.task import task_of
from weightmill.models.reading.tying import is_tied
from weightmill.models.reading.view import decoder_view, view_config
from weightmill.models.reading.weights import Weights
from weightmill.models.reading.wrapper import (
    TEXT_PREFIXES,
    Layout,
    Nested,
    Tensors,
    Wrapper,
    in_towers,
)
from weightmill.sources.checkpoints.checkpoint import Checkpoint, is_consolidated
from weightmill.sources.checkpoints.fp8 import CONFIG_KEYS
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
# A config may name a kernel on the hub as its attention or its experts, which is code to run.
_KERNELS = [f"{dash}{key}_implementation" for dash in ("", "_") for key in ("attn", "experts")]
_UNWANTED = {*CONFIG_KEYS, "quantization", "auto_map", *_KERNELS}
NATIVE = "parlz_gpt_moe"  # which a .pap header describes, and transformers lacks


def load_family(model_type: str) -> Family | Wrapper:
    """`model_type` is one of `FAMILIES`. Only its file and its ancestors' are imported."""
    family: Family | Wrapper = import_module(f"{models.__name__}.{model_type}").FAMILY
    return family


def for_transformers(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config of the unquantised model, without code, under the model_type that computes it."""
    kind = config.get("model_type")
    table = load_family(kind) if kind in FAMILIES else None
    if isinstance(table, Family) and table.computed_as:
        config = {**config, "model_type": table.computed_as}
    return dict(_without_code(config))


def _without_code(saved: Any) -> Any:
    if isinstance(saved, list):
        return list(map(_without_code, saved))
    if not isinstance(saved, Mapping):
        return saved
    if saved.keys() == {"__float__"}:  # as transformers saves an infinity
        return float(saved["__float__"])
    return {key: _without_code(value) for key, value in saved.items() if key not in _UNWANTED}


@cache
def view_graphs() -> dict[str, Graph]:
    """By name, the graphs of the families that have the decoder view."""
    tables = [each for each in map(load_family, FAMILIES) if isinstance(each, Family)]
    return {t.gguf.name: t.gguf for t in tables if t.view and isinstance(t.gguf, Graph)}


def family_of(checkpoint: Checkpoint) -> tuple[Family, Mapping[str, Any], Wrapper | None]:
    """The family of the language model, its part of the config, and what wraps it."""
    config = {"model_type": CONSOLIDATED} if is_consolidated(checkpoint) else checkpoint.config
    outer = _named(checkpoint, config)
    if isinstance(outer, Family):
        return outer, config, None
    config = outer.config(checkpoint)
    inner = _named(checkpoint, config)
    if not isinstance(inner, Family):
        raise WrongTarget(f"{checkpoint.label} nests a {inner.title} as its text model.")
    return inner, config, outer


def _named(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Family | Wrapper:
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


def read_config(
    checkpoint: Checkpoint, context_length: int | None = None, tensors: Tensors | None = None
) -> Config:
    """Every fault of the config is refused at once. The tensors are not checked yet."""
    (family, values, wrapper), problems = family_of(checkpoint), Problems()
    tensors = checkpoint.tensors if tensors is None else tensors
    if wrapper:
        own = {name: each for name, each in tensors.items() if not in_towers(wrapper, name)}
        tensors = wrapper.tensors(checkpoint, own)
    prefixes = TEXT_PREFIXES if isinstance(wrapper, Nested) else ()
    fields = Fields(values, f"config.json of {checkpoint.label}", problems, family.defaults)
    c = Config(family, fields, Weights(family, checkpoint, tensors, prefixes))
    c.entries()
    for key, value in family.fixed.items():
        if (found := fields.get(key, value)) != value:
            wanted = value if isinstance(value, str) else shown(value)
            fields.unsupported(f"{key} is {shown(found)}, and must be {wanted} in this family.")
    problems.raise_if_any()
    for contradiction in contradictions(c) if "rope" in family.config else ():
        problems.add(f"{fields.where}: {contradiction}. Correct the file.")
    problems.raise_if_any()
    c.is_read = True
    if any(c.sliding_windows):
        _drop_idle_windows(c, max(c.max_seq_len, context_length or 0))
    else:
        c.sliding_windows = ()

    outer = wrapper.unread(checkpoint) if isinstance(wrapper, Nested) else ()
    reader = "its makers' code" if isinstance(wrapper, Layout) else other_reader(checkpoint.config)
    unknown = unknown_keys((*fields.unread(), *outer), family.harmless)
    refuse_unknown(fields.where, unknown, reader or other_reader(values))
    return c


def native_config(header: Mapping[str, Any], path: Path) -> DecoderConfig:
    """What the header of a .pap file says by itself."""
    table, problems = load_family(NATIVE), Problems()
    assert isinstance(table, Family)
    fields = Fields({**header, "model_type": NATIVE}, f"The header of {path}", problems)
    saved = Weights(table, Checkpoint(str(path), path, {}, {}, {}, {}, ()), {})
    config = view_config(Config(table, fields, saved))
    problems.raise_if_any()
    return config


def _drop_idle_windows(c: Config, context: int) -> None:
    """A window that spans the whole context is no window, and so bars no format."""
    if not c.window_rope:  # or the windows also say which layers have that
        windows = tuple(size if size < context else 0 for size in c.sliding_windows)
        c.sliding_windows = windows if any(windows) else ()


def check_small_files(checkpoint: Checkpoint, problems: Problems) -> None:
    """Gather the faults of the config and of the tokenizer, so that neither hides the other's."""
    with problems.gathering():
        read_config(checkpoint)
    if type(rows := checkpoint.config.get("vocab_size")) is int and rows > 0:
        with problems.gathering():
            read_vocabulary(checkpoint, rows)


def open_model(
    checkpoint: Checkpoint,
    tensors: Tensors,
    context_length: int | None = None,
    task: str | None = None,
) -> Config:
    """`tensors` are the checkpoint's, with FP8 widened and any adapter merged."""
    try:
        c = read_config(checkpoint, context_length, tensors)
    except WrongTarget:
        raise
    except WeightmillError:
        check_small_files(checkpoint, problems := Problems())
        problems.raise_if_any()
        raise
    c.task = task_of(c.table, checkpoint, task)
    embedding, heads = f"{c.table.embedding}.weight", [f"{name}.weight" for name in c.table.head]
    for copy in c.table.copies:
        if not is_tied(c.saved, embedding, f"{copy}.weight"):
            raise WrongTarget(f"{checkpoint.label} has an embedding of its own in {copy}.")
    head = next(filter(c.saved.has, heads), None)
    if head is None:
        c.tied = c.tied or c.task != "generate"
    elif c.tied:
        c.tied = is_tied(c.saved, embedding, head)
    return c


def found_in(c: Config) -> Iterator[Found]:
    """The checkpoint's tensors for each row. `c.saved` then reports what is wrong with them."""
    return find(c.table.tensors(c), c.saved)


def towers_note(checkpoint: Checkpoint) -> str | None:
    """What to say of an output that holds only the text model, if the source has more."""
    wrapper = family_of(checkpoint)[2]
    if wrapper and any(in_towers(wrapper, name) for name in checkpoint.tensors):
        return f"The output is the text model of {checkpoint.label}, a {wrapper.title}."
    return None


def own_layout() -> Layout:
    """That of a checkpoint for which `is_consolidated` holds."""
    layout = load_family(CONSOLIDATED)
    assert isinstance(layout, Layout)
    return layout


def expected_tensors(checkpoint: Checkpoint, task: str | None = None) -> dict[str, Tensor]:
    """By the config alone, the names and shapes of the weights. They cannot be read."""
    c = open_model(checkpoint, {}, task=task or family_of(checkpoint)[0].tasks[0])
    c.saved.most_missing = math.inf
    list(found_in(c))
    named = {
        name if name.startswith(c.table.head) else c.table.prefix + name: tensor
        for name, tensor in c.saved.stand_ins.items()
    }
    return {name: Tensor(name, each.dtype, each.shape) for name, each in named.items()}


def read_decoder(
    checkpoint: Checkpoint,
    tensors: Tensors,
    context_length: int | None = None,
    task: str | None = None,
) -> Decoder:
    """The decoder view, for the formats that compute with it."""
    family, _, _ = family_of(checkpoint)
    c = open_model(checkpoint, tensors, context_length, task) if family.view else None
    if c is None or (callable(family.view) and not family.view(c)):
        raise WrongTarget(
            f"{checkpoint.label} is of the {family.title} family, whose computation this format "
            "cannot express."
        )
    if c.task != "generate":
        raise WrongTarget(
            f"The task of {checkpoint.label} is to {c.task}, and this format only generates "
            "text. Set task=generate to convert it as a plain language model."
        )
    found = list(found_in(c))
    vocabulary = c.saved.finish(c.vocab_size)
    if note := towers_note(checkpoint):
        warn(f"{note} It reads only text.")
    config, canonical = decoder_view(c, found)
    return with_context(
        Decoder(config, canonical, vocabulary, tuple(c.saved.checks)), context_length
    )
