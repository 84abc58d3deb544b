"""Block encodings whose codes are chosen with error feedback, for fitted files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from weightmill.dtypes import Array
from weightmill.errors import WeightmillError
from weightmill.gguf_types import ENCODINGS
from weightmill.tensors.kernels.cast import cast
from weightmill.tensors.kernels.faults import Overflow
from weightmill.tensors.kernels.feedback import (
    COST,
    EVEN,
    EXACT,
    LARGEST_HALF,
    OFFSETS,
    PANEL,
    SCALES,
    TILE_ROWS,
    UNITS,
    Rounding,
    round_panel,
)
from weightmill.tensors.kernels.fitted_blocks import (
    ROUNDINGS,
    Rounded,
    block_bytes,
    finer,
    int4_rounding,
)
from weightmill.tensors.kernels.quants import quantize
from weightmill.tensors.kernels.transpose import transpose
from weightmill.tensors.recipes.recipe import Recipe, naming_faults
from weightmill.tensors.recipes.tensor import Tensor

# Errors pass on only within a span of columns. That bounds the time for a value, and the factor.
WIDEST_SPAN = 8192
# The order of rounding keeps runs of these lengths together, if they divide the row.
KEPT_TOGETHER = (16, 32, 128, 256)
_BAND_VALUES, _FEWEST_BAND_ROWS = 1 << 19, 128
_MOST_CHANGED_SIGNS = 0.35  # Tuning changes a few in a hundred, and chance one in two.
_MASSIVE_SHARE = 0.25  # of all columns' weights, which makes one column massive
_UNROUNDED = Rounding(EXACT, 16, 0, 0, ())


@dataclass(frozen=True, eq=False)
class Feedback:
    """What is known of the inputs of a matrix. `kernels.feedback` explains M and D."""

    order: Tensor  # the columns, as they are rounded. The first is column 0
    factor: Tensor  # for each span and each of its panels, a row for each square of Mᵀ
    weights: Tensor  # D, in that order


@dataclass(frozen=True, eq=False)
class Fitted(Recipe):
    encoding: str
    feedback: Feedback

    @property
    def sizes(self) -> tuple[int, ...]:
        block = ENCODINGS[self.encoding]
        return (self.tensor.size // block.values * block.nbytes,)

    def chunks(self) -> Iterator[Array]:
        with naming_faults(self.tensor, self.encoding):
            for band in bands(self.tensor):
                yield fit(band, self.encoding, self.feedback)


@dataclass(frozen=True, eq=False)
class SameModel(Recipe):
    """No bytes. It refuses the statistics of another model, on which feedback would do harm."""

    signs: bytes  # `signs_of` the row in the model that was measured

    @property
    def sizes(self) -> tuple[int, ...]:
        return (0,)

    def chunks(self) -> Iterator[Array]:
        ours, theirs = (
            np.frombuffer(each, np.uint8) for each in (signs_of(self.tensor), self.signs)
        )
        if len(ours) != len(theirs) or np.unpackbits(ours ^ theirs).mean() > _MOST_CHANGED_SIGNS:
            raise WeightmillError(
                f"The statistics are of another model: its {self.tensor.name} is unlike this "
                "one's. Give calibration a text, to measure this model."
            )
        yield from ()


def signs_of(tensor: Tensor) -> bytes:
    return np.packbits(cast(tensor.load(), np.float32, check=False) > 0).tobytes()


def spans(cols: int) -> list[range]:
    count = -(-cols // WIDEST_SPAN)
    width = -(-cols // (count * PANEL)) * PANEL
    return [range(start, min(start + width, cols)) for start in range(0, cols, width)]


def squares(cols: int) -> int:
    """The rows of the factor."""
    panels = (-(-len(span) // PANEL) for span in spans(cols))
    return sum(count * (count + 1) // 2 for count in panels)


def bands(tensor: Tensor) -> Iterator[Array]:
    """Rows that are best fitted together, since the whole factor is read for each band."""
    height = max(_FEWEST_BAND_ROWS, _BAND_VALUES // tensor.cols // TILE_ROWS * TILE_ROWS)
    grain = max(1, tensor.grain // height) * height
    for start in range(0, tensor.rows, grain):
        rows = tensor.read(range(start, min(start + grain, tensor.rows)), range(tensor.cols))
        yield from (rows[top : top + height] for top in range(0, len(rows), height))


def fit(matrix: Array, encoding: str, feedback: Feedback) -> Array:
    """A row of ggml's bytes for each row. Raises NotFinite or Overflow."""
    if encoding in ROUNDINGS:
        return block_bytes(encoding, _rounded(matrix, ROUNDINGS[encoding], feedback))
    return _fit_blockwise(matrix, encoding, feedback)


def decoded(data: Array, encoding: str) -> Array:
    """What `fit` made. gguf gets it as one row, since it would loop over many in Python."""
    from gguf import GGMLQuantizationType, dequantize

    kind = GGMLQuantizationType(ENCODINGS[encoding].number)
    return dequantize(data.reshape(1, -1), kind).reshape(len(data), -1)


def fit_int4(
    matrix: Array, group: int, scale_dtype: str, feedback: Feedback
) -> tuple[Array, Array]:
    """Codes from -8 to 7 as int8, and each group's scale as a float32 that `scale_dtype` holds."""
    rounded = _rounded(matrix, int4_rounding(group, scale_dtype), feedback)
    return rounded.codes.view(np.int8) - np.int8(8), rounded.scales


@dataclass(frozen=True)
class _Panel:
    columns: Array  # of the matrix. The last panel of a row may have fewer than 256
    values: Array
    factor: Array
    weights: Array
    errors: Array
    is_massive: bool

    def rounded(self, rounding: Rounding) -> Array:
        first, *others = finer(rounding) if self.is_massive else [rounding]
        best = round_panel(first, self.values, self.factor, self.weights, self.errors)
        for other in others:
            errors = self.errors[-1].copy()
            tried = round_panel(other, self.values, self.factor, self.weights, self.errors)
            is_better = tried[:, COST, None] < best[:, COST, None]
            np.copyto(best, tried, where=is_better)
            np.copyto(self.errors[-1], errors, where=~is_better)
        return best


def _panels(matrix: Array, feedback: Feedback) -> Iterator[_Panel]:
    """Each must have its errors filled in before the next is taken."""
    order, weights = feedback.order.load(), feedback.weights.load()
    _check(feedback, _is_order(order), bool(np.isfinite(weights).all() and weights.min() >= 0))
    tiles, square = -(-len(matrix) // TILE_ROWS), 0
    by_column = _by_column(cast(matrix, np.float32))
    if max(by_column.max(), -by_column.min()) > LARGEST_HALF / 2:
        raise Overflow
    massive = _MASSIVE_SHARE * float(np.cumsum(weights, dtype=np.float64)[-1])  # in one order
    for span in spans(len(order)):
        starts = range(span.start, span.stop, PANEL)
        errors = np.empty((len(starts), tiles, PANEL, TILE_ROWS), np.float32)
        for count, start in enumerate(starts, 1):
            own = slice(start, min(start + PANEL, span.stop))
            factor = feedback.factor.read(range(square, square + count), range(PANEL * PANEL))
            _check(feedback, _is_finite(factor))
            square += count
            padded = np.pad(weights[own], (0, start + PANEL - own.stop))
            values, is_massive = _tiled(by_column, order[own]), float(padded.max()) > massive
            yield _Panel(order[own], values, factor, padded, errors[:count], is_massive)
        _check(feedback, bool(np.isfinite(errors).all()))


def _rounded(matrix: Array, rounding: Rounding, feedback: Feedback) -> Rounded:
    (rows, cols), size = matrix.shape, rounding.group
    lowest = rounding.low if rounding.levels == EVEN else 0
    tiles = -(-rows // TILE_ROWS)
    codes = np.empty((cols, tiles, TILE_ROWS), np.int8)
    scales, offsets = np.empty((2, cols // size, tiles, TILE_ROWS), np.float32)
    units = np.empty((2 * -(-cols // PANEL), tiles, TILE_ROWS), np.float32)
    for panel in _panels(matrix, feedback):
        out, columns = panel.rounded(rounding).swapaxes(0, 1), panel.columns
        groups, block = columns[::size] // size, columns[0] // PANEL
        codes[columns] = out[: len(columns)].astype(np.int8)
        scales[groups] = out[SCALES : SCALES + len(groups)]
        offsets[groups] = out[OFFSETS : OFFSETS + len(groups)]
        units[2 * block : 2 * block + 2] = out[UNITS:COST]
    raised = codes.view(np.uint8) + np.uint8(-lowest)
    return Rounded(*(_by_row(each, rows) for each in (raised, scales, offsets, units)))


def _fit_blockwise(matrix: Array, encoding: str, feedback: Feedback) -> Array:
    """Types such as the grids round several values together, so errors pass between panels only."""
    block, (rows, cols) = ENCODINGS[encoding], matrix.shape
    out = np.empty((rows, cols // block.values, block.nbytes), np.uint8)
    for panel in _panels(matrix, feedback):
        places = np.argsort(panel.columns)
        targets = _by_row(panel.rounded(_UNROUNDED).swapaxes(0, 1)[places], rows)
        _check(feedback, bool(np.isfinite(targets).all()))
        data = quantize(targets, encoding, _importance(panel)[places])
        blocks = panel.columns[places][:: block.values] // block.values
        out[:, blocks] = data.reshape(rows, len(blocks), -1)
        values = decoded(data, encoding)
        panel.errors[-1] = panel.values - _tiled(_by_column(values), np.argsort(places))
    return out.reshape(rows, -1)


def _importance(panel: _Panel) -> Array:
    """What an error in each column costs if only later panels make up for it, the greatest as 1."""
    shares = panel.factor[-1].astype(np.float64).reshape(PANEL, PANEL)
    # A running sum has one order on every processor.
    passed_on = np.cumsum(shares * shares * panel.weights[:, None], axis=0)[-1]
    importance: Array = panel.weights + passed_on
    return (importance / (importance.max() or 1)).astype(np.float32)


def _by_column(matrix: Array) -> Array:
    """As [column, tile, row], with rows of zeros to fill the last tile."""
    if len(matrix) % TILE_ROWS:
        matrix = np.pad(matrix, ((0, -len(matrix) % TILE_ROWS), (0, 0)))
    return transpose(matrix).reshape(matrix.shape[1], -1, TILE_ROWS)


def _by_row(by_column: Array, rows: int) -> Array:
    return transpose(np.ascontiguousarray(by_column).reshape(len(by_column), -1))[:rows]


def _tiled(by_column: Array, columns: Array) -> Array:
    tiles = np.empty((by_column.shape[1], PANEL, TILE_ROWS), np.float32)
    tiles[:, : len(columns)] = by_column[columns].swapaxes(0, 1)
    tiles[:, len(columns) :] = 0
    return tiles


def together(cols: int) -> Sequence[int]:
    return [length for length in KEPT_TOGETHER if cols % length == 0]


def _is_order(order: Array) -> bool:
    runs = (order.reshape(-1, length) // length for length in together(len(order)))
    is_complete = np.array_equal(np.sort(order), np.arange(len(order)))
    return is_complete and all((run == run[:, :1]).all() for run in runs)


def _is_finite(factor: Array) -> bool:
    """By the bits of BF16, which is many times faster."""
    return bool((factor.view(np.uint16) & 0x7FFF).max() < 0x7F80)


def _check(feedback: Feedback, *conditions: bool) -> None:
    if not all(conditions):
        raise WeightmillError(
            f"The statistics are damaged at {feedback.factor.name}. Build output/calibration again."
        )
