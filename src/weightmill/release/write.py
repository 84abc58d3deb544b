"""output/release: the model in each of `quants`, its projector and its importance matrix."""

import io
import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf import Keys, PoolingType

from weightmill.errors import WeightmillError, warn
from weightmill.formats.cards.front import read_card
from weightmill.formats.cards.licences import licence_files
from weightmill.formats.gguf import imatrix, projector
from weightmill.formats.gguf.calibration import open_text
from weightmill.formats.gguf.card import card_in, published_model
from weightmill.formats.gguf.derived import quantized
from weightmill.formats.gguf.model import GgufModel
from weightmill.formats.gguf.naming import file_stem, model_name
from weightmill.formats.gguf.source import is_gguf
from weightmill.formats.gguf.write import exact_layout, release_files, source_model
from weightmill.formats.inputs import Sources
from weightmill.gguf_types import by_llama_quantize, label
from weightmill.layout import Batch, Derived, Folder
from weightmill.models.vision.siglip import PROJECTORS
from weightmill.release import modelfile
from weightmill.release.facts import Facts, Task
from weightmill.release.quality import evaluation_text
from weightmill.runtime.llama_quantize import read_calibration
from weightmill.settings import Settings
from weightmill.store.digests import digest_of
from weightmill.targets import REVISIONS

UNNAMED = "model"
# Of the usual encoding in each type that llama-quantize makes, by the start of its name.
_LEAST_BITS = {"iq1": 1.56, "tq1": 1.68, "iq2": 2.06, "tq2": 2.06, "iq3": 3.06, "mxf": 4.25}


def describe(sources: Sources, settings: Settings) -> Folder:
    name = model_name(settings) or UNNAMED
    with _sifted_warnings():
        source = source_model(sources, settings)
        card = read_card(
            sources,
            card_in({k: f.value for k, f in source.fields.items()})
            if is_gguf(settings.source)
            else None,
        )
        model = published_model(source, settings, card)
        models = [_model(sources, replace(settings, dtype=t), name, model) for t in settings.quants]
        others = [*_projector(sources, settings, name), *_matrix(settings)]
    fields = {key: field.value for key, field in {**source.fields, **source.tokenizer}.items()}
    task, unmeasurable = _task(fields, source.architecture)
    text, is_calibration = _evaluation(sources, settings)
    hub = sources.opened["source"].hub
    facts = Facts(
        name,
        source.architecture,
        task,
        context=fields.get(Keys.LLM.CONTEXT_LENGTH.format(arch=source.architecture), 0),
        card=card,
        quantises=hub.repo if hub and "adapter" not in sources.opened else None,
        files={batch.label: tuple(batch.files) for batch in models},
        projector=next((min(batch.files) for batch in others if batch.label == "projector"), None),
        matrix=imatrix.FILE_NAME if settings.imatrix else None,
        has_template=Keys.Tokenizer.CHAT_TEMPLATE in fields,
        stops=modelfile.stop_tokens(fields),
        sampling=modelfile.sampling(fields),
        rebuild=dict(_rebuild(sources, settings)),
        evaluation=settings.evaluation,
        is_calibration=is_calibration,
        unmeasurable=unmeasurable,
    )
    reference = None
    if unmeasurable:
        warn(f"The release's quality is not measured: {unmeasurable}.")
    else:
        exact = list(exact_layout(sources, settings, source))
        reference = Derived("measure_reference", exact, (digest_of(text), task))
    return Folder([*models, *others], licence_files(sources, card), reference, facts)


@contextmanager
def _sifted_warnings() -> Iterator[None]:
    """Each once, not for every type, and without the advice to build the projector."""
    said = io.StringIO()
    try:
        with redirect_stderr(said):
            yield
    finally:
        lines = dict.fromkeys(said.getvalue().splitlines(keepends=True))
        sys.stderr.writelines(line for line in lines if "output/mmproj.gguf" not in line)


def _model(sources: Sources, settings: Settings, name: str, model: GgufModel) -> Batch:
    dtype, files = settings.dtype, release_files(sources, settings, name, model)
    if by_llama_quantize(dtype, settings.tensor_types):
        values = sum(math.prod(tensor.shape) for tensor in model.tensors)
        if values * _LEAST_BITS.get(dtype[:3], _LEAST_BITS["iq1"]) / 8 > settings.max_file_size:
            raise WeightmillError(
                f"{min(files)} would be over max_file_size, and a file that llama-quantize makes "
                f"cannot be split. Raise the limit, or take {dtype} out of quants."
            )
        files = {file: [quantized(exact, sources, settings)] for file, exact in files.items()}
    return Batch(label(dtype), files, dtype)


def _projector(sources: Sources, settings: Settings, name: str) -> Iterator[Batch]:
    if sources.opened["source"].config.get("model_type") in tuple(PROJECTORS):
        layout = projector.describe(sources, replace(settings, dtype="f16"))
        yield Batch("projector", {f"mmproj-{file_stem(name, 'f16')}.gguf": list(layout)})


def _matrix(settings: Settings) -> Iterator[Batch]:
    if settings.imatrix is not None:
        layout = imatrix.matrix_layout(imatrix.read_matrix(Path(settings.imatrix)))
        yield Batch("importance matrix", {imatrix.FILE_NAME: list(layout)})


def _task(fields: Mapping[str, Any], architecture: str) -> tuple[Task, str | None]:
    """What the model is for, and why it cannot be measured if it cannot."""
    keys = (Keys.LLM.POOLING_TYPE, Keys.Attention.CAUSAL, Keys.LLM.DECODER_START_TOKEN_ID)
    pooling, is_causal, start = (fields.get(key.format(arch=architecture)) for key in keys)
    if pooling:
        return "rerank" if pooling == PoolingType.RANK.value else "embed", None
    if start is not None:
        return "translate", "llama.cpp's tools cannot score an encoder-decoder"
    if is_causal is False:
        return "embed", "the model neither predicts the next token nor names a pooling"
    return "generate", None


def _evaluation(sources: Sources, settings: Settings) -> tuple[str, bool]:
    """The text, and whether the matrix was computed on it."""
    if settings.evaluation is not None:
        open_text(sources, "evaluation", settings.evaluation)
    text = evaluation_text(settings.evaluation)
    if not text.strip():
        raise WeightmillError(f"The evaluation text {settings.evaluation} is empty.")
    if settings.calibration is None:
        return text, False
    if is_same := text.split() == read_calibration(Path(settings.calibration)).split():
        warn(
            "The evaluation text is the calibration text, so the figures will flatter the files. "
            "Set evaluation to a text that the matrix has not seen."
        )
    return text, is_same


def _rebuild(sources: Sources, settings: Settings) -> Iterator[tuple[str, str]]:
    """Settings that give these weights. The matrix is the release's own, not computed again."""
    for role in ("source", "adapter"):
        if (given := getattr(settings, role)) is None:
            continue
        yield role, f"PATH/TO/{role.upper()}" if os.path.isabs(given) else given
        hubs = (opened.hub for opened in sources.opened.values())
        yield from ((REVISIONS[role], hub.commit) for hub in hubs if hub and hub.repo == given)
    yield "quants", ",".join(label(dtype).lower() for dtype in settings.quants)
    if settings.imatrix is not None:
        yield "imatrix", imatrix.FILE_NAME
    names = ("model_name", "tensor_types", "task", "context_length", "gguf_pre_tokenizer")
    for name in (*names, "max_file_size"):
        if (value := getattr(settings, name)) not in (getattr(Settings, name), ""):
            yield name, " ".join(str(value).split()) if name == "tensor_types" else str(value)
