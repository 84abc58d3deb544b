"""model.gguf and a release's GGUF files, for llama.cpp and what is built on it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gguf import GGML_QUANT_VERSION, GGUFValue, GGUFValueType, Keys

from weightmill.errors import WeightmillError, warn
from weightmill.formats.gguf.card import Card, card_fields
from weightmill.formats.gguf.encodings import (
    encodings,
    exact_encodings,
    forced_encodings,
    quantisable,
    recipes,
    uses_importance,
)
from weightmill.formats.gguf.file import Encoded, GgufFile, file_layout, split
from weightmill.formats.gguf.header import TensorInfo
from weightmill.formats.gguf.imatrix import (
    UNMEASURED,
    Matrix,
    importance_of,
    listed,
    read_matrix,
    report_gaps,
    rows_of,
)
from weightmill.formats.gguf.mapping import gguf_model
from weightmill.formats.gguf.mixes import file_type, in_order, trimmed
from weightmill.formats.gguf.model import GgufModel
from weightmill.formats.gguf.naming import file_stem, named
from weightmill.formats.gguf.source import is_gguf, open_gguf
from weightmill.formats.inputs import Sources
from weightmill.gguf_types import FLOATS, MIXES, NEED_A_MATRIX, by_llama_quantize
from weightmill.layout import Layout, Piece
from weightmill.settings import Settings
from weightmill.tensors.recipes.importance import Averaged

_MATRIX_ADVICE = "Set calibration=TEXT to compute one, or imatrix=FILE."


def describe(sources: Sources, settings: Settings) -> Layout:
    """For a type that llama-quantize makes, the file that it starts from."""
    file = _described(sources, settings, named(source_model(sources, settings), settings))
    is_measured = any(uses_importance(tensor.info.encoding) for tensor in file.tensors)
    is_ours = not by_llama_quantize(settings.dtype, settings.tensor_types)
    if settings.imatrix is not None and is_ours and not is_measured:
        warn(f"The importance matrix has no effect on dtype={settings.dtype}, only below 8 bits.")
    return file_layout(file)


def release_model(model: GgufModel, settings: Settings, card: Card) -> GgufModel:
    """The model under its name, with what its card says. A GGUF source has said that itself."""
    model = named(model, settings)
    if is_gguf(settings.source):
        return model
    name = {key: field for key, field in model.fields.items() if key == Keys.General.NAME}
    return replace(model, fields=name | card_fields(card) | dict(model.fields))


def release_files(
    sources: Sources, settings: Settings, name: str, model: GgufModel
) -> dict[str, list[Piece]]:
    """The file of `settings.dtype` under its name in a release, or its pieces under theirs.

    The recipes are those of model.gguf. For a type that llama-quantize makes, this is the file
    that it starts from, whole.
    """
    stem, file = file_stem(name, settings.dtype), _described(sources, settings, model)
    if by_llama_quantize(settings.dtype, settings.tensor_types):
        return {f"{stem}.gguf": file_layout(file)}
    return split(file, stem, settings.max_file_size)


def exact_layout(sources: Sources, settings: Settings, model: GgufModel | None = None) -> Layout:
    """The file in which every tensor keeps its values, whatever the types and the name."""
    return file_layout(_exact_file(model or source_model(sources, settings)))


def layout(model: GgufModel, dtype: str) -> Layout:
    """The file of a model, in a dtype that we encode."""
    return file_layout(_quantised_file(model, dtype, None, None))


def source_model(sources: Sources, settings: Settings) -> GgufModel:
    """The source, be it a checkpoint or a GGUF file."""
    return open_gguf(sources) if is_gguf(settings.source) else gguf_model(sources, settings)


def _described(sources: Sources, settings: Settings, model: GgufModel) -> GgufFile:
    matrix = None
    if settings.imatrix is not None:
        matrix = read_matrix(Path(settings.imatrix))
        sources.opened.setdefault("imatrix", matrix.checkpoint)
    if not by_llama_quantize(settings.dtype, settings.tensor_types):
        return _quantised_file(model, settings.dtype, settings.tensor_types, matrix)
    _check_for_llama_quantize(model, settings, matrix)
    return _exact_file(model)


def _check_for_llama_quantize(model: GgufModel, settings: Settings, matrix: Matrix | None) -> None:
    """What the program would find only after the large file is written, or not at all."""
    dtype, forced = settings.dtype, forced_encodings(model, settings.tensor_types)
    if dtype in (*FLOATS, "q4_0"):
        raise WeightmillError(
            f"tensor_types names a type that llama-quantize makes, and that program does not "
            f"make our dtype={dtype} around it. Choose q8, or a mix such as q4_k_m."
        )
    if matrix is not None:
        wanted = [t.name for t in quantisable(model) if uses_importance(forced.get(t.name, dtype))]
        report_gaps(importance_of(matrix, model), wanted)
    elif dtype in NEED_A_MATRIX:
        raise WeightmillError(f"dtype={dtype} needs an importance matrix. {_MATRIX_ADVICE}")
    elif needy := [n for n, e in forced.items() if e in NEED_A_MATRIX and n not in UNMEASURED]:
        raise WeightmillError(
            f"{forced[needy[0]]} in tensor_types needs an importance matrix. {_MATRIX_ADVICE}"
        )


def _exact_file(model: GgufModel) -> GgufFile:
    fields = _fields(model, None)
    # llama-quantize copies this field, and then aligns to 32 whatever it says.
    fields.pop(Keys.General.ALIGNMENT, None)
    return _file(model, fields, exact_encodings(model), {})


def _quantised_file(
    model: GgufModel, dtype: str, tensor_types: str | None, matrix: Matrix | None
) -> GgufFile:
    chosen = encodings(model, dtype, tensor_types, matrix is not None)
    wanted = [tensor.name for tensor in quantisable(model) if uses_importance(chosen[tensor.name])]
    entries = {} if matrix is None else importance_of(matrix, model)
    if dtype == "q2_k_s":
        _check_measured([name for name in wanted if chosen[name] == "q2_k"], entries, matrix)
    fields = _fields(model, dtype)
    if dtype in MIXES:
        # The file is llama-quantize's to the byte, so that the two can be compared by a hash.
        tensors = [replace(t, shape=trimmed(t.shape)) for t in in_order(model.tensors)]
        model = replace(model, tensors=tensors)
        for key in (Keys.General.QUANTIZATION_VERSION, Keys.General.FILE_TYPE):
            fields[key] = fields.pop(key)
    if matrix is not None and wanted:
        report_gaps(entries, wanted)
        fields = {k: v for k, v in fields.items() if not k.startswith("quantize.imatrix.")}
        fields |= matrix.fields
    return _file(model, fields, chosen, {name: entries[name] for name in wanted if name in entries})


def _check_measured(
    names: list[str], entries: Mapping[str, Averaged], matrix: Matrix | None
) -> None:
    lacking = [name for name in names if name not in entries and name not in UNMEASURED]
    if lacking and matrix is None:
        raise WeightmillError(f"dtype=q2_k_s needs an importance matrix. {_MATRIX_ADVICE}")
    if lacking:
        raise WeightmillError(
            f"dtype=q2_k_s needs an entry in the importance matrix for {listed(lacking)}. Use a "
            "whole matrix, or give such tensors another type with tensor_types."
        )


def _fields(model: GgufModel, dtype: str | None) -> dict[str, GGUFValue]:
    types = {Keys.General.QUANTIZATION_VERSION: GGML_QUANT_VERSION}
    if dtype is not None:
        types = {Keys.General.FILE_TYPE: file_type(dtype).value} | types
    typed = {key: GGUFValue(value, GGUFValueType.UINT32) for key, value in types.items()}
    if Keys.General.ARCHITECTURE in model.fields:
        return dict(model.fields) | typed
    return {
        Keys.General.ARCHITECTURE: GGUFValue(model.architecture, GGUFValueType.STRING),
        Keys.General.TYPE: GGUFValue(model.kind, GGUFValueType.STRING),
        **typed,
        **model.fields,
        **model.tokenizer,
    }


def _file(
    model: GgufModel,
    fields: Mapping[str, GGUFValue],
    chosen: Mapping[str, str],
    entries: Mapping[str, Averaged],
) -> GgufFile:
    tensors = []
    for tensor in model.tensors:
        name, shape = tensor.name, tensor.shape
        importance = rows_of(entries[name], shape) if name in entries else None
        pieces = list(recipes(tensor, chosen[name], importance))
        tensors.append(Encoded(TensorInfo(name, chosen[name], shape, 0), pieces))
    return GgufFile(fields, tensors, model.checks)
