"""model.gguf and mmproj.gguf, of any family and whoever made them, judged by llama.cpp."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from gguf import Keys, LlamaFileType

from weightmill.formats.contents import Weight
from weightmill.formats.gguf.architectures import rules_of
from weightmill.formats.gguf.model import GgufModel
from weightmill.formats.gguf.naming import named
from weightmill.formats.gguf.source import gguf_files, is_gguf, read_pieces
from weightmill.formats.gguf.write import source_model
from weightmill.runtime import llama_cpp
from weightmill.settings import Settings
from weightmill.verification.behaviour import Subject, proved
from weightmill.verification.checks import Finding, NotRun, Plan, Recognised
from weightmill.verification.declared import Declared, declared_by
from weightmill.verification.folders import starts_with
from weightmill.verification.gguf.configuration import check_configuration
from weightmill.verification.gguf.running import (
    PACKAGE,
    RUNTIME,
    SOURCE_GGUF,
    Trial,
    check_running,
    task_of,
)
from weightmill.verification.gguf.tensors import COMPUTED, check_placed, weights_of
from weightmill.verification.gguf.unquantised import fields_in, unquantised
from weightmill.verification.gguf.vocabulary import (
    chat_in,
    check_tokenizer,
    closing,
    spaced_after,
    table,
)
from weightmill.verification.logits import LIMITS, UNLIMITED, limits_for
from weightmill.verification.prompts import MOST_TOKENS, PROMPTS
from weightmill.verification.reference import attempting, require_program
from weightmill.verification.source import Rederived
from weightmill.verification.tokens import SourceTokenizer, chat_of, check_ids, source_tokenizers

FITTED = "quantize.fit.type"
ACTIVATION_KEYS = ("hidden_activation", "hidden_act")

Fields = Mapping[str, Any]


def recognise(path: Path, settings: Settings) -> Recognised | None:
    if not starts_with(path, b"GGUF"):
        return None
    fields = _read(path)[0]
    architecture = fields.get(Keys.General.ARCHITECTURE)
    labels = {int(kind): kind.name.partition("_")[2].lower() for kind in LlamaFileType}
    number = fields.get(Keys.General.FILE_TYPE)
    label = labels.get(number, "unknown") if type(number) is int else "unknown"
    shown = {"dtype": str(fields.get(FITTED, "q8" if label == "q8_0" else label))}
    if str(fields.get(Keys.General.TYPE)) == "adapter":
        return Recognised("adapter.gguf", shown)
    return Recognised("mmproj.gguf" if architecture == "clip" else "model.gguf", shown)


def plan(path: Path, sources: Rederived, settings: Settings) -> Plan:
    path, model = gguf_files(path)[0], named(source_model(sources, settings), settings)
    source_file = gguf_files(Path(settings.source))[0] if is_gguf(settings.source) else None
    declared = Declared() if source_file else declared_by(sources.source)
    expected, file = _fields_of(model), cache(partial(_read, path))
    task = task_of(expected)[0]
    chats = task == "logits"
    tokenize = _tokenizer(path, lambda: file()[0])

    @cache
    def readings() -> list[SourceTokenizer]:
        require_program(llama_cpp.TOKENIZE, PACKAGE)
        if source_file is None:
            return source_tokenizers(sources, len(table(expected)[0]))
        encode = _tokenizer(source_file, lambda: expected)
        with attempting("llama.cpp cannot read the source"):
            encode(PROMPTS["english"], True)
        return [SourceTokenizer(SOURCE_GGUF, encode)]

    def token_ids() -> Finding:
        source = chat_in(expected) if source_file else chat_of(declared)
        both = (source, chat_in(file()[0])) if chats else None
        return check_ids(readings(), RUNTIME, tokenize, both, spaced_after(expected))

    def behaviour() -> Finding:
        def agreement(reading: SourceTokenizer) -> int:
            return sum(reading.encode(t, True) == tokenize(t, True) for t in PROMPTS.values())

        closest, prefix = max(readings(), key=agreement), f"{model.architecture}."
        if rules_of(model.architecture).complete_by and not llama_cpp.has_graph(model.architecture):
            raise NotRun(
                f"The llama.cpp on PATH may compute only a part of {model.architecture}. Put a "
                "newer llama.cpp on PATH."
            )
        subject = Subject(
            lambda text: closest.encode(text, True),
            tokens=len(table(expected)[0]),
            context=expected.get(f"{prefix}context_length") or MOST_TOKENS,
            weights=model.weight_count,
            routed=bool(expected.get(f"{prefix}expert_count")),
        )
        encodings = [weight.encoding for weight in file()[1].values()]
        if source_file:  # llama.cpp rounds its activations to suit the source's types too
            encodings += [weight.encoding for weight in _read(source_file)[1].values()]
        # Even on f32 weights, llama.cpp takes GELU from a table of f16 values.
        is_silu = next(filter(None, map(declared.config.get, ACTIVATION_KEYS)), None) == "silu"
        limits = LIMITS["f32" if is_silu else "f16"]
        trial = Trial(path, sources, source_file, expected, subject, limits)
        return check_running(trial, model, encodings)

    def in_llama_cpp(check: Callable[[], Finding]) -> Finding:
        try:
            return check()
        except llama_cpp.Unknown as unknown:
            if file()[0].get(unknown.key) != expected.get(unknown.key):
                raise
            raise NotRun(f"{unknown} Put a newer llama.cpp on PATH.") from None

    return {
        **_static_checks(model, file, declared, sources, settings),
        "vocabulary": lambda: check_tokenizer(
            expected, file()[0], declared, chats=chats and source_file is None
        ),
        "token_ids": partial(in_llama_cpp, token_ids),
        task: partial(in_llama_cpp, behaviour),
    }


def projector_plan(path: Path, sources: Rederived, settings: Settings) -> Plan:
    from weightmill.formats.gguf.projector import projector_model
    from weightmill.verification.gguf.picture import check_picture

    model = projector_model(sources, settings)
    file = cache(partial(_read, path))

    def picture() -> Finding:
        own = check_picture(path, sources, settings)
        if limits_for(*(weight.encoding for weight in file()[1].values())) != UNLIMITED:
            return own
        with unquantised(fields_in(path), model) as widened:
            return proved(own, check_picture(widened, sources, settings))

    return {**_static_checks(model, file, Declared(), sources, settings), "picture": picture}


def _static_checks(
    model: GgufModel,
    file: Callable[[], tuple[Fields, Mapping[str, Weight]]],
    declared: Declared,
    sources: Rederived,
    settings: Settings,
) -> Plan:
    def tensors() -> Finding:
        fields, weights = file()
        weighted = any(key.startswith("quantize.imatrix.") for key in fields)
        fitted, computed = FITTED in fields, max(COMPUTED, sources.merging_error)
        return check_placed(model, weights, weighted=weighted, fitted=fitted, computed=computed)

    def configuration() -> Finding:
        (fields, weights), lowered = file(), settings.context_length is not None
        return check_configuration(_fields_of(model), fields, declared, weights, lowered=lowered)

    return {"tensors": tensors, "configuration": configuration}


def _read(path: Path) -> tuple[Fields, dict[str, Weight]]:
    pieces = read_pieces(path)
    return next(iter(pieces.values())).fields, weights_of(pieces)


def _fields_of(model: GgufModel) -> dict[str, Any]:
    general = {Keys.General.ARCHITECTURE: model.architecture, Keys.General.TYPE: model.kind}
    return general | {
        key: field.value for key, field in {**model.fields, **model.tokenizer}.items()
    }


def _tokenizer(path: Path, fields: Callable[[], Fields]) -> Callable[[str, bool], Sequence[int]]:
    @cache
    def encode(text: str, framed: bool) -> list[int]:
        ids, end = llama_cpp.tokenize(path, text, framed), closing(fields()) if framed else []
        return ids if ids[-1:] == end else ids + end

    return encode
