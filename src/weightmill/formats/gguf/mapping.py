"""A checkpoint as llama.cpp wants it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gguf import GGUFWriter, Keys

from weightmill.errors import WrongTarget
from weightmill.formats.gguf.model import GgufModel
from weightmill.formats.gguf.tokenizer import implied_name, tokenizer_fields
from weightmill.formats.inputs import Sources
from weightmill.models.decoder.gather import gather
from weightmill.models.decoder.model import Decoder
from weightmill.models.gguf.draft import Draft
from weightmill.models.gguf.names import Architecture
from weightmill.models.gguf.tensors import place_decoder
from weightmill.models.heads.pooling import add_pooling
from weightmill.models.reading.context import fit_context
from weightmill.models.reading.family import Family
from weightmill.models.reading.registry import FAMILIES, load_family, open_model
from weightmill.models.reading.task import task_of
from weightmill.models.reading.weights import Weights
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint, DamagedShards
from weightmill.sources.tokenizers.vocabulary import Vocabulary
from weightmill.tensors.recipes.tensor import Tensor


def gguf_model(sources: Sources, settings: Settings) -> GgufModel:
    file, vocabulary = drafted(sources, settings)
    fields = file.writer.kv_data[0]
    del fields[Keys.General.ARCHITECTURE]
    tokenizer = dict(tokenizer_fields(vocabulary, settings.gguf_pre_tokenizer))
    tokenizer |= {key: fields.pop(key) for key in list(fields) if key.startswith("tokenizer.")}
    if name := implied_name(vocabulary):
        file.writer.add_name(name)
    tensors = list(file.tensors.values())
    return GgufModel(file.writer.arch, fields, tokenizer, tensors, file.saved.checks)


def drafted(sources: Sources, settings: Settings) -> tuple[Draft, Vocabulary]:
    """The fields and tensors that the source's family gives, and the source's tokenizer."""
    try:
        source = sources.source
    except DamagedShards:
        sources.decoder()  # raises it again, with the faults of the small files
        raise
    if source.pap is not None:
        return _from_view(source, sources.decoder(), settings.task)
    return draft_of(source, sources.weights(source), settings.context_length, settings.task)


def draft_of(
    checkpoint: Checkpoint,
    tensors: Mapping[str, Tensor],
    context_length: int | None = None,
    task: str | None = None,
) -> tuple[Draft, Vocabulary]:
    """`tensors` are the checkpoint's, with FP8 widened and any adapter merged."""
    model = open_model(checkpoint, tensors, context_length, task)
    family, config = model.family, model.config
    file = Draft(_writer(family), model.saved, model.task, context_length)
    if isinstance(family.architecture, Architecture):
        view = gather(config, model.saved, needs_head=model.task == "generate")
        if model.saved.is_faulty:  # The config's sizes are then not to be computed with.
            model.saved.finish(config.vocab_size)
        config, canonical = fit_context(*view, context_length)
        place_decoder(file, config, canonical, family.architecture)
        if model.task == "embed":
            add_pooling(file, "lasttoken")
    if family.place:
        family.place(config, file)
    return file, model.saved.finish(file.tensors["token_embd.weight"].shape[0])


def _from_view(source: Checkpoint, model: Decoder, task: str | None) -> tuple[Draft, Vocabulary]:
    name = model.config.family
    family = load_family(name) if name in FAMILIES else None
    if not isinstance(family, Family) or not isinstance(family.architecture, Architecture):
        raise WrongTarget(f"llama.cpp has no graph for the {name} family.")
    task = task_of(replace(family, tasks=("generate",)), source, task)
    file = Draft(_writer(family), Weights(family, source, {}), task, None)
    place_decoder(file, model.config, model.tensors, family.architecture)
    if family.place:
        family.place(model.config, file)
    return file, model.vocabulary


def _writer(family: Family[Any]) -> GGUFWriter:
    architecture = family.architecture
    if architecture is None:
        raise WrongTarget(f"llama.cpp has no graph for the {family.title} family.")
    return GGUFWriter(None, architecture if isinstance(architecture, str) else architecture.name)
