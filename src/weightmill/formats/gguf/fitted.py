"""A fitted file: the types and the codes that keep a model nearest its source within a size."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from gguf import GGUFValue, GGUFValueType, Keys

from weightmill.configuration.values import parse_size
from weightmill.errors import WeightmillError
from weightmill.formats.gguf.allocation import (
    Costs,
    Option,
    allocate,
    assumed_costs,
    choices,
    estimated,
)
from weightmill.formats.gguf.encodings import (
    MOST_VALUES,
    encodings,
    exact_encodings,
    forced_encodings,
    quantisable,
    recipes,
)
from weightmill.formats.gguf.file import Encoded, GgufFile, file_layout
from weightmill.formats.gguf.header import TensorInfo
from weightmill.formats.gguf.mixes import file_type
from weightmill.formats.gguf.model import GgufModel, Placed
from weightmill.formats.inputs import Sources
from weightmill.formats.statistics import Statistics, read_statistics
from weightmill.gguf_types import ENCODINGS, FLOATS, GGUF_DTYPES, fitting
from weightmill.layout import Piece, nbytes
from weightmill.settings import Settings
from weightmill.tensors.recipes.fitted import Fitted, SameModel
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import slice_rows

TYPE, TENSORS, COSTS = "quantize.fit.type", "quantize.fit.tensors", "quantize.fit.costs"
# What general.file_type may say of a size. Every reader of GGUF knows these.
_USUAL = ("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", "q5_k_m", "q6_k", "q8")
_SIGNS_KEPT = 2048


def fitted_file(sources: Sources, settings: Settings, model: GgufModel, mix: GgufFile) -> GgufFile:
    """`mix` is the model in any named mix. It gives the fields, and the order of the tensors."""
    if settings.calibration is None:
        raise WeightmillError(
            f"dtype={settings.dtype} is fitted to what the model does with a text. Name one with "
            "--config calibration=TEXT: some tens of thousands of tokens, plain or as JSONL."
        )
    statistics = read_statistics(Path(settings.calibration))
    _check_shapes(statistics, model)
    sources.opened.setdefault("calibration", statistics.checkpoint)
    measured = {
        name: {encoding: cost for encoding, cost in entry.costs.items() if encoding in ENCODINGS}
        for name, entry in statistics.index.entries.items()
    }
    options = _options(model, mix, settings, measured)
    chosen = allocate(options, _room(model, mix, settings, options))
    placed = {tensor.name: tensor for tensor in model.tensors}
    tensors = []
    for tensor in mix.tensors:
        if option := chosen.get(tensor.info.name):
            pieces = list(_recipes(placed[tensor.info.name], option.encoding, statistics))
            tensor = Encoded(replace(tensor.info, encoding=option.encoding), pieces)
        tensors.append(tensor)
    signs = statistics.index.signs
    checks = [SameModel(first_rows(placed[name]), signs[name]) for name in signs if name in chosen]
    file = GgufFile(_fields(mix, settings.dtype, chosen), tensors, [*mix.checks, *checks])
    nominal = _nominal(model, mix, settings.dtype, _size(file))
    declared = GGUFValue(file_type(nominal).value, GGUFValueType.UINT32)
    return replace(file, fields={**file.fields, Keys.General.FILE_TYPE: declared})


def check_size(settings: Settings, model: GgufModel, mix: GgufFile) -> None:
    """Refuse a size that no statistics could reach."""
    measured: dict[str, Costs] = {tensor.name: {} for tensor in quantisable(model)}
    _room(model, mix, settings, _options(model, mix, settings, measured))


def first_rows(tensor: Placed) -> Tensor:
    part = tensor.parts[0]
    return slice_rows(part, 0, min(part.rows, -(-_SIGNS_KEPT // part.cols)))


def _check_shapes(statistics: Statistics, model: GgufModel) -> None:
    ours = {tensor.name: tensor.shape for tensor in quantisable(model)}
    theirs = statistics.index.shapes
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise WeightmillError(
                f"The statistics in {statistics.folder} are of another model: {name} is "
                f"{theirs.get(name, 'absent')} there and {ours.get(name, 'absent')} here. Give "
                "calibration a text, to measure this model."
            )


def _options(
    model: GgufModel, mix: GgufFile, settings: Settings, measured: Mapping[str, Costs]
) -> dict[str, list[Option]]:
    pins, exact = forced_encodings(model, settings.tensor_types), exact_encodings(model)
    counts = {tensor.name: math.prod(tensor.shape) for tensor in quantisable(model)}
    options, assumed = {}, assumed_costs(measured, counts)
    for tensor in quantisable(model):
        name, cols, is_measured = tensor.name, tensor.shape[-1], tensor.name in measured
        if name in pins:
            names = [fitting(pins[name], cols)]
            if ENCODINGS[names[0]].needs_matrix and not is_measured:
                raise WeightmillError(
                    f"tensor_types gives {name} {names[0]}, which needs statistics, and no text "
                    "reaches that tensor. Give it another type."
                )
        else:
            names = [e for e in choices(cols) if is_measured or not ENCODINGS[e].needs_matrix]
            names.append("bf16" if exact[name] == "bf16" else "f16")
        costs = measured[name] if is_measured else assumed[name]
        options[name] = [
            Option(
                _padded(tensor, each, mix), 0.0 if each in FLOATS else estimated(costs, each), each
            )
            for each in names
        ]
    return options


def _room(
    model: GgufModel, mix: GgufFile, settings: Settings, options: Mapping[str, list[Option]]
) -> int:
    """What the size leaves for the tensors that have options."""
    smallest = {name: min(each) for name, each in options.items()}
    bare = replace(mix, fields=_fields(mix, settings.dtype, smallest))
    taken = _size(bare) - sum(
        size
        for tensor, size in zip(mix.tensors, mix.sizes, strict=True)
        if tensor.info.name in options
    )
    least = taken + sum(option.nbytes for option in smallest.values())
    asked = _asked(model, mix, settings.dtype)
    if asked < least:
        bits = math.ceil(Fraction(800 * least, model.weight_count)) / 100
        pinned = " with these tensor_types" if settings.tensor_types else ""
        raise WeightmillError(
            f"dtype={settings.dtype} allows {asked:,} bytes, and the smallest file of this model"
            f"{pinned} has {least:,}. The least that can be reached is {_fitted_size(least)}, or "
            f"fit-{bits:g}bpw."
        )
    return asked - taken


def _fitted_size(least: int) -> str:
    """Rounded up, with room for the field that holds this name to be longer."""
    unit, name = next(
        (u, n) for u, n in ((10**9, "GB"), (10**6, "MB"), (1000, "kB")) if least >= u or u == 1000
    )
    return f"fit-{math.ceil(100 * (least + 64) / unit) / 100:g}{name}"


def _asked(model: GgufModel, mix: GgufFile, dtype: str) -> int:
    size = dtype.removeprefix("fit-")
    if size in FLOATS:
        raise WeightmillError(
            f"{size} rounds next to nothing, so there is nothing to fit. Use it as it is."
        )
    if size in GGUF_DTYPES:
        # Some mixes are smaller with an importance matrix, and some without.
        return min(_named_size(model, mix, size, has_matrix) for has_matrix in (False, True))
    if size.endswith("bpw"):
        return int(Fraction(size.removesuffix("bpw")) * model.weight_count / 8)
    return parse_size(size) or 0


def _named_size(model: GgufModel, mix: GgufFile, dtype: str, has_matrix: bool) -> int:
    chosen = encodings(model, dtype, None, has_matrix)
    header = _size(replace(mix, fields=_own_fields(mix))) - sum(mix.sizes)
    return header + sum(_padded(tensor, chosen[tensor.name], mix) for tensor in model.tensors)


def _nominal(model: GgufModel, mix: GgufFile, dtype: str, size: int) -> str:
    if dtype.removeprefix("fit-") in GGUF_DTYPES:
        return dtype.removeprefix("fit-")
    return min(_USUAL, key=lambda each: abs(_named_size(model, mix, each, True) - size))


def _padded(tensor: Placed, encoding: str, file: GgufFile) -> int:
    size = TensorInfo(tensor.name, encoding, tensor.shape, 0).nbytes
    return size + -size % file.alignment


def _size(file: GgufFile) -> int:
    """Without the work of laying out its tensors."""
    empty = replace(file, tensors=[Encoded(t.info, ()) for t in file.tensors], checks=())
    return sum(map(nbytes, file_layout(empty))) + sum(t.info.nbytes for t in file.tensors)


def _own_fields(mix: GgufFile) -> dict[str, GGUFValue]:
    """Without what a GGUF source says of how it was quantised."""
    return {key: field for key, field in mix.fields.items() if not key.startswith("quantize.")}


def _fields(mix: GgufFile, dtype: str, chosen: Mapping[str, Option]) -> dict[str, GGUFValue]:
    costs = [option.cost for option in chosen.values()]
    return _own_fields(mix) | {
        TYPE: GGUFValue(dtype, GGUFValueType.STRING),
        TENSORS: GGUFValue(list(chosen), GGUFValueType.ARRAY, GGUFValueType.STRING),
        COSTS: GGUFValue(costs, GGUFValueType.ARRAY, GGUFValueType.FLOAT32),
    }


def _recipes(tensor: Placed, encoding: str, statistics: Statistics) -> Iterator[Piece]:
    if encoding in FLOATS or tensor.name not in statistics.index.entries:
        yield from recipes(tensor, encoding)
        return
    runs, left = statistics.runs(tensor.name), 0
    most = max(1, MOST_VALUES // tensor.shape[-1] // 128) * 128
    for part in tensor.parts:
        start = 0
        while start < part.rows:
            if not left:
                run, feedback = next(runs)
                left = run.rows
            count = min(left, part.rows - start, most)
            yield Fitted(slice_rows(part, start, start + count), encoding, feedback)
            start, left = start + count, left - count
