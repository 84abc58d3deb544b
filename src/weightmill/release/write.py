"""output/release: the model in each of `quants`, its projector and its importance matrix."""

import io
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf import GGUFValue, GGUFValueType, Keys

from weightmill.errors import warn
from weightmill.formats.cards import markdown
from weightmill.formats.cards.folder import caveats
from weightmill.formats.cards.front import Card, read_card
from weightmill.formats.cards.licences import licence_files
from weightmill.formats.gguf import imatrix, projector
from weightmill.formats.gguf.card import card_in, published_model
from weightmill.formats.gguf.model import GgufModel
from weightmill.formats.gguf.naming import UNNAMED, file_stem, model_name
from weightmill.formats.gguf.source import is_gguf
from weightmill.formats.gguf.write import exact_layout, release_files, source_model
from weightmill.formats.inputs import Sources
from weightmill.gguf_types import is_fitted, label
from weightmill.layout import Batch, Folder
from weightmill.models.vision.projectors import PROJECTORS
from weightmill.release import evaluation, opening, sizes
from weightmill.release.documents import ReleaseDocuments
from weightmill.release.facts import MATRIX, MODELFILE, PROVENANCE, TEMPLATE, Facts, Model
from weightmill.release.ollama.builtin import WRITES_BOS
from weightmill.release.ollama.modelfile import modelfile
from weightmill.release.quality import Quality, Reference
from weightmill.release.tasks import plain_fields, task_of
from weightmill.settings import NO_EVALUATION, Settings
from weightmill.sources.texts import chat_in

_NO_BASE = (
    "The card names no base model, since the one that the source names is not known to be on the "
    "hub. To name one, put base_model in a card=FILE."
)


def describe(sources: Sources, settings: Settings) -> Folder:
    with _sifted_warnings():
        return _folder(sources, settings)


def _folder(sources: Sources, settings: Settings) -> Folder:
    name, source = model_name(settings) or UNNAMED, source_model(sources, settings)
    fields = plain_fields(source)
    context = fields.get(Keys.LLM.CONTEXT_LENGTH.format(arch=source.architecture), 0)
    task, obstacle = task_of(fields, source.architecture)
    card = read_card(sources, card_in(fields) if is_gguf(settings.source) else None)
    licences = licence_files(sources, card)
    ollama = modelfile(source, fields, task, settings.system)
    if ollama.refusal and task == "generate":
        warn(f"The release has no {MODELFILE} for Ollama: {ollama.refusal}.")
    if source.newer and not evaluation.is_known(source.architecture):
        obstacle = obstacle or f"the llama.cpp at hand was too old for {source.architecture}"
    trial, unmeasured = None, evaluation.why_unmeasured(settings, task, obstacle)
    if unmeasured is None:
        chat = chat_in(fields)
        chat = replace(chat, tokens=source.named_tokens or chat.tokens)
        trial = evaluation.trial_of(sources, task, context, chat, fields)

    seeing = list(_projector(sources, settings, name))
    model = _for_ollama(published_model(source, settings, card))
    batches, peers = _models(sources, settings, name, model, has_peers=trial is not None)
    usual_context = min(context or sizes.USUAL_CONTEXT, sizes.USUAL_CONTEXT)
    working = sizes.working_bytes(source.architecture, fields, usual_context)
    qualities = {}
    if trial is not None:
        exact = {"model.gguf": list(exact_layout(sources, settings, source))}
        memory = sizes.file_bytes(exact) + working
        reference = Reference("unquantised", Batch("unquantised", exact), trial, memory)
        qualities = {each.label: Quality(each.label, each, reference) for each in batches.values()}

    models = [batches[dtype] for dtype in settings.quants]
    card = opening.with_known_bases(card)
    pipeline = "image-text-to-text" if seeing else opening.PIPELINES.get(task)
    blocks = [
        *markdown.opening(card, f"{name} GGUF", "gguf", pipeline, _tags(settings, fields)),
        opening.introduction(card, name, source.architecture, context, licences),
    ]
    facts = Facts(
        name=name,
        task=task,
        opening="\n\n".join(blocks),
        limits=(*caveats(sources, models), *_versions(sources, source, bool(seeing))),
        models=tuple(_summaries(settings, batches, peers, model.weight_count)),
        projector=min(seeing[0].files) if seeing else None,
        has_matrix=settings.imatrix is not None,
        has_template=Keys.Tokenizer.CHAT_TEMPLATE in fields,
        context=usual_context,
        working_bytes=working + sum(sizes.file_bytes(batch.files) for batch in seeing),
        modelfile=ollama,
        local=tuple(opening.local_roles(sources, settings)),
        rebuild=dict(opening.rebuilding(sources, settings)),
        has_own_text=settings.evaluation not in (None, NO_EVALUATION),
        is_calibration=trial is not None and evaluation.is_calibration(settings),
        unmeasured=unmeasured,
        max_kl=settings.max_kl,
        hint=_hint(card),
    )
    return Folder(
        [*models, *seeing, *_matrix(settings)],
        licences | _template(settings),
        documents=ReleaseDocuments(facts, qualities),
        provenance=PROVENANCE,
    )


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


def _for_ollama(model: GgufModel) -> GgufModel:
    if model.architecture not in WRITES_BOS:
        return model
    off = {Keys.Tokenizer.ADD_BOS: GGUFValue(False, GGUFValueType.BOOL)}
    is_copied = Keys.General.ARCHITECTURE in model.fields
    fields = {**model.fields, **off} if is_copied else model.fields
    return replace(model, fields=fields, tokenizer={**model.tokenizer, **off})


def _models(
    sources: Sources, settings: Settings, name: str, model: GgufModel, *, has_peers: bool
) -> tuple[dict[str, Batch], dict[str, str]]:
    """By dtype, the models to make, and the named type that each fitted one is compared with."""
    stem = f"{name}-CUSTOM" if settings.tensor_types else name

    def batch(dtype: str) -> Batch:
        return Batch(
            label(dtype), release_files(sources, replace(settings, dtype=dtype), stem, model)
        )

    # A fitted type waits for a measurement, so the others are refused first.
    made = {dtype: batch(dtype) for dtype in sorted(settings.quants, key=is_fitted)}
    batches = {dtype: made[dtype] for dtype in settings.quants}
    peers = {
        dtype: sizes.named_peer(sources, settings, model, dtype, made[dtype].files)
        for dtype in settings.quants
        if has_peers and is_fitted(dtype)
    }
    return batches | {peer: batch(peer) for peer in peers.values() if peer not in made}, peers


def _summaries(
    settings: Settings, batches: Mapping[str, Batch], peers: Mapping[str, str], weights: int
) -> Iterator[Model]:
    for dtype, batch in batches.items():
        yield Model(
            label=batch.label,
            files=tuple(batch.files) if dtype in settings.quants else (),
            nbytes=sizes.file_bytes(batch.files),
            bits_per_weight=8 * sizes.tensor_bytes(batch.files) / weights,
            peer=label(peers[dtype]) if dtype in peers else None,
        )


def _projector(sources: Sources, settings: Settings, name: str) -> Iterator[Batch]:
    if projector.has_projector(sources.opened["source"]):
        layout = projector.describe(sources, replace(settings, dtype="f16"))
        yield Batch("projector", {f"mmproj-{file_stem(name, 'f16')}.gguf": list(layout)})


def _matrix(settings: Settings) -> Iterator[Batch]:
    if settings.imatrix is not None:
        layout = imatrix.matrix_layout(imatrix.read_matrix(Path(settings.imatrix)))
        yield Batch("importance matrix", {MATRIX: list(layout)})


def _template(settings: Settings) -> dict[str, bytes]:
    """The publisher's own, which the source lacks and a download needs to be verified."""
    return {TEMPLATE: Path(settings.chat_template).read_bytes()} if settings.chat_template else {}


def _tags(settings: Settings, fields: Mapping[str, Any]) -> list[str]:
    return [
        *("gguf", "llama.cpp"),
        *(["imatrix"] if settings.imatrix else []),
        *(["conversational"] if Keys.Tokenizer.CHAT_TEMPLATE in fields else []),
    ]


def _versions(sources: Sources, model: GgufModel, has_projector: bool) -> Iterator[str]:
    if model.newer:
        yield (
            f"The files need a llama.cpp newer than build 9222, for `{model.architecture}`. "
            "Ollama 0.24 may not run them."
        )
    if has_projector and PROJECTORS[sources.opened["source"].config["model_type"]].newer:
        yield "The projector needs a llama.cpp newer than build 9222."


def _hint(card: Card) -> str | None:
    return _NO_BASE if card.unconfirmed and not card.base_models else None
