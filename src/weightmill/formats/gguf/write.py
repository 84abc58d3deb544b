"""model.gguf and a release's GGUF files, for llama.cpp and what is built on it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gguf import GGML_QUANT_VERSION, GGUFValue, GGUFValueType, Keys

from weightmill.errors import WeightmillError, warn
from weightmill.formats.gguf.architectures import trimmed
from weightmill.formats.gguf.encodings import (
    encodings,
    exact_encodings,
    quantisable,
    recipes,
    uses_importance,
)
from weightmill.formats.gguf.file import Encoded, GgufFile, file_layout, split
from weightmill.formats.gguf.fitted import fitted_file
from weightmill.formats.gguf.header import TensorInfo
from weightmill.formats.gguf.imatrix import (
    Matrix,
    importance_of,
    listed,
    read_matrix,
    report_gaps,
    rows_of,
    unreachable,
)
from weightmill.formats.gguf.mapping import gguf_model
from weightmill.formats.gguf.mixes import EMBEDDINGS, OUTPUT, file_type, in_order
from weightmill.formats.gguf.model import GgufModel
from weightmill.formats.gguf.naming import file_stem, named
from weightmill.formats.gguf.source import is_gguf, open_gguf
from weightmill.formats.inputs import Sources
from weightmill.gguf_types import ENCODINGS, MIXES, fitting, is_fitted
from weightmill.layout import Layout, Piece
from weightmill.settings import Settings
from weightmill.tensors.recipes.importance import Averaged

# For a tensor that no matrix can reach, in place of a type that needs one.
_WITHOUT_MATRIX = "q4_k"


def describe(sources: Sources, settings: Settings) -> Layout:
    model = named(source_model(sources, settings), settings)
    if model.alone:
        warn(model.alone)
    file = _described(sources, settings, model)
    is_measured = any(uses_importance(tensor.info.encoding) for tensor in file.tensors)
    if settings.imatrix is not None and not is_measured:
        warn(f"The importance matrix has no effect on dtype={settings.dtype}.")
    return file_layout(file)


def release_files(
    sources: Sources, settings: Settings, name: str, model: GgufModel
) -> dict[str, list[Piece]]:
    """The file of `settings.dtype` under its name in a release, or its pieces under theirs."""
    file = _described(sources, settings, model)
    return split(file, file_stem(name, settings.dtype), settings.max_file_size)


def exact_layout(sources: Sources, settings: Settings, model: GgufModel | None = None) -> Layout:
    """The file in which every tensor keeps its values, whatever the types and the name."""
    model = model or source_model(sources, settings)
    return file_layout(_file(model, _fields(model, None), exact_encodings(model), {}))


def layout(model: GgufModel, dtype: str) -> Layout:
    """The file of a model, with no matrix."""
    return file_layout(_quantised_file(model, dtype, None, None))


def plain_mix(model: GgufModel) -> GgufFile:
    """The fields and the order of tensors that a fitted file starts from."""
    return _quantised_file(model, "q6_k", None, None)


def source_model(sources: Sources, settings: Settings) -> GgufModel:
    """The source, be it a checkpoint or a GGUF file."""
    return open_gguf(sources) if is_gguf(settings.source) else gguf_model(sources, settings)


def _described(sources: Sources, settings: Settings, model: GgufModel) -> GgufFile:
    if is_fitted(settings.dtype):
        return fitted_file(sources, settings, model, plain_mix(model))
    matrix = None
    if settings.imatrix is not None:
        matrix = read_matrix(Path(settings.imatrix))
        sources.opened.setdefault("imatrix", matrix.checkpoint)
    return _quantised_file(model, settings.dtype, settings.tensor_types, matrix)


def _quantised_file(
    model: GgufModel, dtype: str, tensor_types: str | None, matrix: Matrix | None
) -> GgufFile:
    entries = {} if matrix is None else importance_of(matrix, model)
    chosen = encodings(model, dtype, tensor_types, matrix is not None)
    chosen |= _unmeasured(model, dtype, chosen, entries)
    wanted = [tensor.name for tensor in quantisable(model) if uses_importance(chosen[tensor.name])]
    fields = _fields(model, dtype)
    if dtype in MIXES:
        # The file is llama-quantize's to the byte, so that the two can be compared by a hash.
        tensors = [replace(t, shape=trimmed(t.shape)) for t in in_order(model.tensors)]
        model = replace(model, tensors=tensors)
        for key in (Keys.General.QUANTIZATION_VERSION, Keys.General.FILE_TYPE):
            fields[key] = fields.pop(key)
    if matrix is not None and wanted:
        beyond = unreachable(model)
        report_gaps(entries, [name for name in wanted if name not in beyond])
        fields |= matrix.fields
    return _file(model, fields, chosen, {name: entries[name] for name in wanted if name in entries})


def _unmeasured(
    model: GgufModel, dtype: str, chosen: Mapping[str, str], entries: Mapping[str, Averaged]
) -> dict[str, str]:
    """Other types for the tensors that need an entry and can have none. Refuses the rest."""
    needy = [
        tensor
        for tensor in quantisable(model)
        if tensor.name not in entries and tensor.name not in (*EMBEDDINGS, OUTPUT)
        if ENCODINGS[chosen[tensor.name]].needs_matrix
        or (dtype, chosen[tensor.name]) == ("q2_k_s", "q2_k")
    ]
    beyond = unreachable(model)
    lacking = [tensor.name for tensor in needy if tensor.name not in beyond or not entries]
    if not lacking:
        return {tensor.name: fitting(_WITHOUT_MATRIX, tensor.shape[-1]) for tensor in needy}
    is_of_dtype = encodings(model, dtype, None, bool(entries))[lacking[0]] == chosen[lacking[0]]
    cause = f"dtype={dtype}" if is_of_dtype else f"{chosen[lacking[0]]} in tensor_types"
    if not entries:
        raise WeightmillError(
            f"{cause} needs an importance matrix. Set calibration=TEXT to compute one, or "
            "imatrix=FILE."
        )
    raise WeightmillError(
        f"{cause} needs an entry in the importance matrix for {listed(lacking)}, which has none "
        "or one of zeros. Give such tensors another type, as with "
        f"tensor_types={lacking[0]}={_WITHOUT_MATRIX}, or use a whole matrix."
    )


def _fields(model: GgufModel, dtype: str | None) -> dict[str, GGUFValue]:
    types = {Keys.General.QUANTIZATION_VERSION: GGML_QUANT_VERSION}
    if dtype is not None:
        types = {Keys.General.FILE_TYPE: file_type(dtype).value} | types
    typed = {key: GGUFValue(value, GGUFValueType.UINT32) for key, value in types.items()}
    if Keys.General.ARCHITECTURE in model.fields:
        # A source's record of its own matrix is not true of this file, and may hold a path.
        kept = (key for key in model.fields if not key.startswith("quantize.imatrix."))
        return {key: model.fields[key] for key in kept} | typed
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
