"""A layer's finished statistics: the factors and the costs of its tensors in a GGUF file."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from weightmill.dtypes import Array
from weightmill.fitting.costs import relative_costs, sampled
from weightmill.fitting.factors import Factor, curvature, diagonal, factor
from weightmill.fitting.matching import Match, Rows
from weightmill.fitting.moments import INPUT_BLOCKS, Moments
from weightmill.fitting.network import Weights
from weightmill.fitting.watching import LOOKUP, Use
from weightmill.formats.gguf.model import Placed
from weightmill.formats.statistics import Entry, Run
from weightmill.tensors.recipes.fitted import spans
from weightmill.tensors.recipes.tensor import Tensor
from weightmill.tensors.recipes.views import slice_rows

_MATRICES_SAMPLED, _ROWS_SAMPLED = 4, 32


class Wanted(NamedTuple):
    """A tensor of the file, and what llama.cpp does with it. A tied embedding has both."""

    tensor: Placed
    is_multiplied: bool
    is_looked_up: bool


class Layer:
    def __init__(self, weights: Weights, moments: Mapping[Use, Moments], tokens: int) -> None:
        self.arrays: dict[str, torch.Tensor] = {}  # for the layer's file
        self._moments, self._tokens = moments, tokens
        self._factors: dict[object, tuple[str, Factor]] = {}
        self._pooled = cache(lambda use: moments[use].products.sum(0))
        self._tables = {}
        for is_lookup in (False, True):
            uses = [use for use in moments if (use.way == LOOKUP) == is_lookup]
            stacks = {use: use.stack(weights) for use in uses}
            self._tables[is_lookup] = Rows(stacks, {use: moments[use].rows for use in uses})

    def entry(self, wanted: Wanted) -> Entry | None:
        """None for a tensor that transformers did not compute with in that form."""
        tables = [self._tables[False]] * wanted.is_multiplied
        tables += [self._tables[True]] * wanted.is_looked_up
        matrices = list(_matrices(wanted.tensor))
        found = [[m for table in tables if (m := table.find(each))] for each in matrices]
        if not all(found):
            return None
        totals = np.array([sum(match.importance.sum() for match in each) for each in found], float)
        draws = sampled(totals, _MATRICES_SAMPLED)
        runs, costs = [], Counter[str]()
        for number, (matrix, matches) in enumerate(zip(matrices, found, strict=True)):
            run, made = self._run(matrix, matches)
            runs.append(run)
            if draws[number]:
                importance = np.sum([match.importance for match in matches], axis=0)
                rows = sampled(importance, _ROWS_SAMPLED // min(2, len(draws)))
                share = float(totals.sum()) / 2 / self._tokens * draws[number] / draws.total()
                measured = relative_costs(
                    matrix, rows, self._curvature(matches), made, self._input_errors(matches)
                )
                costs.update({encoding: share * cost for encoding, cost in measured.items()})
        return Entry(runs, dict(costs))

    def _run(self, matrix: Tensor, matches: Sequence[Match]) -> tuple[Run, Factor]:
        """Tensors that are one in transformers share a factor, and so may a stack's experts."""
        first, moments = matches[0], self._moments[matches[0].use]
        is_pooled = len(moments.products) < len(moments.columns) and first.columns is None
        key = tuple(
            (m.use, None if is_pooled else m.matrix, m.columns is None or m.columns.tobytes())
            for m in matches
        )
        if key not in self._factors:
            pooled = self._pooled(first.use)
            made = factor(
                curvature(moments, None, pooled) if is_pooled else self._curvature(matches)
            )
            name = str(len(self._factors))
            self._factors[key] = name, made
            self.arrays |= {f"{name}.order": made.order, f"{name}.factor": made.squares}
        name, made = self._factors[key]
        own = name
        if is_pooled:
            ratios = diagonal(moments, first.matrix) / diagonal(moments, None)
            own = f"{name}.{first.matrix}"
            made = made._replace(weights=made.weights * ratios[made.order])
        self.arrays[f"{own}.weights"] = made.weights
        source = matrix.name if first.columns is None else None
        return Run(matrix.rows, name, own, source), made

    def _curvature(self, matches: Sequence[Match]) -> list[torch.Tensor]:
        each = []
        for match, share in zip(matches, _shares(matches), strict=True):
            matrices = curvature(self._moments[match.use], match.matrix, self._pooled(match.use))
            if match.columns is not None:
                whole, columns = torch.block_diag(*matrices), torch.from_numpy(match.columns)  # type: ignore[no-untyped-call]
                runs = (columns[span.start : span.stop] for span in spans(len(columns)))
                matrices = [whole[run][:, run] for run in runs]
            each.append([matrix.mul_(share) for matrix in matrices])
        return [sum(others, first) for first, *others in zip(*each, strict=True)]

    def _input_errors(self, matches: Sequence[Match]) -> Array:
        """In the units of `_curvature`."""
        total = np.zeros((len(INPUT_BLOCKS), 1))
        for match, share in zip(matches, _shares(matches), strict=True):
            moments = self._moments[match.use]
            errors = moments.input_errors[match.matrix].cpu().numpy()
            scale = share / (moments.columns[match.matrix].sum().item() or 1)
            total = total + scale * (errors if match.columns is None else errors[:, match.columns])
        return total


def _shares(matches: Sequence[Match]) -> list[float]:
    totals = [float(match.importance.sum()) or 1e-30 for match in matches]
    return [total / sum(totals) for total in totals]


def _matrices(tensor: Placed) -> Iterator[Tensor]:
    """Its rows in runs, each from one part and within one matrix of a stack."""
    height, first = tensor.shape[-2], 0
    for part in tensor.parts:
        start = 0
        while start < part.rows:
            stop = min(part.rows, start + height - (first + start) % height)
            yield slice_rows(part, start, stop)
            start = stop
        first += part.rows
