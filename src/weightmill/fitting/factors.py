"""From sums over a sample of text to the factors that error feedback uses."""

from typing import NamedTuple

import torch

from weightmill.fitting.moments import Moments
from weightmill.tensors.kernels.feedback import PANEL
from weightmill.tensors.recipes.fitted import spans, together

# A file meets other text than the sample. So correlations are trusted less the fewer tokens there
# are for a column, and no column counts for nothing.
DOUBT, DOUBT_FOR_A_COLUMN, FLOOR = 0.3, 1.5, 0.1
_TOKENS_OF_THE_STACK = 32  # what the other experts count for in an expert's own column sizes


class Factor(NamedTuple):
    """As `recipes.fitted.Feedback` has them."""

    order: torch.Tensor
    squares: torch.Tensor
    weights: torch.Tensor


def column_sizes(moments: Moments, matrix: int | None) -> torch.Tensor:
    """The diagonal of `curvature`. Without a matrix, that of the whole stack."""
    sizes = _shares(moments.columns.sum(0))
    if matrix is not None:
        tokens = _tokens(moments, matrix)
        own = tokens / (tokens + _TOKENS_OF_THE_STACK)
        sizes = own * _shares(moments.columns[matrix]) + (1 - own) * sizes
    return sizes + FLOOR * sizes[sizes > 0].median()


def curvature(moments: Moments, matrix: int | None, pooled: torch.Tensor) -> list[torch.Tensor]:
    """For each span of columns H, whose traces sum to about 1. `pooled` is the stack's products."""
    sizes = column_sizes(moments, matrix)
    floor = sizes[sizes > 0].median() * FLOOR / (1 + FLOOR)
    matrices = []
    for number, span in enumerate(spans(len(sizes))):
        width, tokens = len(span), _tokens(moments, None)
        related = _correlations(pooled[number, :width, :width])
        if matrix is not None and len(moments.products) > 1:
            own = _correlations(moments.products[matrix, number, :width, :width])
            seen = _tokens(moments, matrix)
            related.lerp_(own, seen / (seen + width))
            tokens = min(tokens, seen + width)
        related /= 1 + DOUBT + DOUBT_FOR_A_COLUMN * width / tokens
        spread = (sizes[span.start : span.stop] - floor).clamp(min=0).sqrt()
        related.mul_(spread).mul_(spread[:, None]).diagonal().copy_(sizes[span.start : span.stop])
        matrices.append(related)
    return matrices


def factor(matrices: list[torch.Tensor]) -> Factor:
    cols = sum(map(len, matrices))
    orders, squares, weights = [], [], []
    for span, matrix in zip(spans(cols), matrices, strict=True):
        order = _order(matrix.diagonal(), cols)
        # Cholesky's lower factor of the reversed order is, reversed, the upper one.
        backwards = order.flip(0)
        upper = torch.linalg.cholesky(matrix[backwards][:, backwards]).flip(0, 1)
        pivots = upper.diagonal().clone()
        shares = upper.div_(pivots).T.tril(-1).bfloat16()
        shares = torch.nn.functional.pad(shares, (0, -len(span) % PANEL) * 2)
        for number, panel in enumerate(shares.split(PANEL), 1):
            squares += [square.flatten() for square in panel.split(PANEL, 1)[:number]]
        orders.append(order + span.start)
        weights.append(pivots.square())
    return Factor(torch.cat(orders).int(), torch.stack(squares), torch.cat(weights))


def _order(sizes: torch.Tensor, cols: int) -> torch.Tensor:
    """Weighty columns first, where most can make up for them, without parting a block or a group.

    Column 0 leads. Nothing is fed back into it, so verification can hold it to the nearest code.
    """
    sizes = sizes.clone()
    sizes[0] = torch.inf
    order, inner = torch.arange(len(sizes), device=sizes.device), 1
    for length in (*together(cols), len(sizes)):
        runs = order.view(-1, length // inner, inner)
        places = sizes[runs].sum(2).argsort(dim=1, descending=True, stable=True)
        order, inner = runs.take_along_dim(places[:, :, None], 1).flatten(), length
    return order


def _tokens(moments: Moments, matrix: int | None) -> float:
    """How many tokens of equal weight would be as good a sample."""
    chosen = slice(None) if matrix is None else matrix
    total, squares = moments.sizes[chosen].sum().item(), moments.columns[chosen].sum().item()
    return float(total * total / squares) if squares > 0 else 1e-6


def _shares(values: torch.Tensor) -> torch.Tensor:
    return values / values.sum() if values.any() else torch.full_like(values, 1 / len(values))


def _correlations(products: torch.Tensor) -> torch.Tensor:
    diagonal = products.diagonal()
    inverse = torch.where(diagonal > 1e-20 * diagonal.max(), diagonal.rsqrt(), 0)
    return (products * inverse).mul_(inverse[:, None])
