"""A checkpoint as llama.cpp wants it."""

from collections.abc import Mapping
from dataclasses import replace

from gguf import Keys

from weightmill.errors import WrongTarget, warn
from weightmill.formats.gguf.model import GgufModel
from weightmill.formats.gguf.tokenizer import implied_name, tokenizer_fields
from weightmill.formats.inputs import Sources
from weightmill.models.decoder.model import Decoder
from weightmill.models.gguf.draft import Draft
from weightmill.models.gguf.file import draft
from weightmill.models.reading.family import Family
from weightmill.models.reading.registry import (
    FAMILIES,
    found_in,
    load_family,
    open_model,
    towers_note,
)
from weightmill.models.reading.task import task_of
from weightmill.models.reading.view import from_view, table_config
from weightmill.models.vision.projectors import PROJECTORS
from weightmill.settings import Settings
from weightmill.sources.checkpoints.checkpoint import Checkpoint, DamagedShards
from weightmill.sources.tokenizers.vocabulary import Vocabulary
from weightmill.tensors.recipes.tensor import Tensor


def gguf_model(sources: Sources, settings: Settings) -> GgufModel:
    file, vocabulary = drafted(sources, settings)
    source, architecture, fields = sources.source, file.writer.arch, file.writer.kv_data[0]
    del fields[Keys.General.ARCHITECTURE]
    tokenizer = dict(tokenizer_fields(vocabulary, settings.gguf_pre_tokenizer, architecture))
    tokenizer |= {key: fields.pop(key) for key in list(fields) if key.startswith("tokenizer.")}
    if name := implied_name(vocabulary):
        file.writer.add_name(name)
    if file.newer:
        warn(f"The output needs a llama.cpp newer than build 9222, with all of {architecture}.")
    note = None if source.pap else towers_note(source)
    has_projector = source.config.get("model_type") in PROJECTORS
    if note and not has_projector:
        warn(f"{note} It reads only text.")
    return GgufModel(
        architecture,
        fields,
        tokenizer,
        list(file.tensors.values()),
        file.saved.checks,
        named_tokens=vocabulary.named_tokens,
        newer=file.newer,
        alone=f"{note} Build output/mmproj.gguf for the rest." if note and has_projector else None,
    )


def drafted(sources: Sources, settings: Settings) -> tuple[Draft, Vocabulary]:
    """The fields and tensors that the source's family gives, and the source's tokenizer."""
    try:
        source = sources.source
    except DamagedShards:
        sources.decoder()  # raises it again, with the faults of the small files
        raise
    if source.pap is not None:
        return _from_view(source, sources.decoder(), settings.task), sources.decoder().vocabulary
    file = draft_of(source, sources.weights(source), settings.context_length, settings.task)
    return file, file.saved.finish(file.tensors["token_embd.weight"].shape[0])


def draft_of(
    checkpoint: Checkpoint,
    tensors: Mapping[str, Tensor],
    context_length: int | None = None,
    task: str | None = None,
) -> Draft:
    """`tensors` are the checkpoint's, with FP8 widened and any adapter merged.

    The tokenizer is not read, and spare tensors are left for `Draft.saved` to refuse.
    """
    c = open_model(checkpoint, tensors, context_length, task)
    return draft(c, found_in(c), context_length)


def _from_view(source: Checkpoint, model: Decoder, task: str | None) -> Draft:
    name = model.config.family
    family = load_family(name) if name in FAMILIES else None
    if not isinstance(family, Family) or not family.view or not family.gguf:
        raise WrongTarget(f"llama.cpp has no graph for the {name} family.")
    task_of(replace(family, tasks=("generate",)), source, task)
    c = table_config(family, model.config, source)
    return draft(c, from_view(c, model.tensors), None)
