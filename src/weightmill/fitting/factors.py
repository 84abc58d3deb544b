"""From sums over a sample of text to the factors that error feedback uses."""

from typing import NamedTuple

import torch

from weightmill.fitting.moments import Moments
from weightmill.tensors.kernels.feedback import PANEL
from weightmill.tensors.recipes.fitted import spans, together

# A file meets other text than the sample, so H's diagonal is raised: by a share of each column's
# size, which grows where tokens are few for the width, and by a share of the median size.
DOUBT, DOUBT_FOR_A_COLUMN, FLOOR = 0.3, 0.7, 0.7
# Above so many medians, a size is doubted far less. Massive activations come in one fixed pattern,
# and to doubt it is to keep their columns from making up for each other.
MASSIVE, LEAST_DOUBT = 10, 0.03
_TOKENS_OF_THE_STACK = 32  # what the other experts count for in an expert's own column sizes


class Factor(NamedTuple):
    """As `recipes.fitted.Feedback` has them."""

    order: torch.Tensor
    squares: torch.Tensor
    weights: torch.Tensor


def curvature(moments: Moments, matrix: int | None, pooled: torch.Tensor) -> list[torch.Tensor]:
    """H for each span of columns, with traces that sum to 1.

    Without a matrix, it is that of the whole stack. `pooled` is the sum of the stack's products.
    """
    sizes, raised = _sizes(moments, matrix), diagonal(moments, matrix, unit=False)
    spread, matrices = (sizes / raised.sum()).sqrt(), []
    for number, span in enumerate(spans(len(sizes))):
        width, own = len(span), slice(span.start, span.stop)
        related = _correlations(pooled[number, :width, :width])
        if matrix is not None and len(moments.products) > 1:
            seen = _tokens(moments, matrix)
            alone = _correlations(moments.products[matrix, number, :width, :width])
            related.lerp_(alone, seen / (seen + width))
        related.mul_(spread[own]).mul_(spread[own, None])
        related.diagonal().copy_(raised[own] / raised.sum())
        matrices.append(related)
    return matrices


def diagonal(moments: Moments, matrix: int | None, unit: bool = True) -> torch.Tensor:
    """That of `curvature`, or without `unit`, before it is scaled."""
    sizes = _sizes(moments, matrix)
    width, median = len(spans(len(sizes))[0]), sizes[sizes > 0].median()
    tokens = _tokens(moments, matrix if len(moments.products) > 1 else None)
    doubt = DOUBT + DOUBT_FOR_A_COLUMN * min(width / tokens, 4)
    raised = (1 + LEAST_DOUBT) * sizes + doubt * sizes.minimum(MASSIVE * median) + FLOOR * median
    return raised / raised.sum() if unit else raised


def _sizes(moments: Moments, matrix: int | None) -> torch.Tensor:
    sizes = _shares(moments.columns.sum(0))
    if matrix is None:
        return sizes
    tokens = _tokens(moments, matrix)
    return sizes.lerp(_shares(moments.columns[matrix]), tokens / (tokens + _TOKENS_OF_THE_STACK))


def factor(matrices: list[torch.Tensor]) -> Factor:
    cols = sum(map(len, matrices))
    orders, squares, weights = [], [], []
    for span, matrix in zip(spans(cols), matrices, strict=True):
        order = _order(matrix.diagonal(), cols)
        # Cholesky's lower factor of the reversed order is, reversed, the upper one.
        backwards = order.flip(0)
        upper = _cholesky(matrix[backwards][:, backwards]).flip(0, 1)
        pivots = upper.diagonal().clone()
        shares = upper.div_(pivots).T.tril(-1).bfloat16()
        shares = torch.nn.functional.pad(shares, (0, -len(span) % PANEL) * 2)
        for number, panel in enumerate(torch.split(shares, PANEL), 1):
            squares += [square.flatten() for square in torch.split(panel, PANEL, 1)[:number]]
        orders.append(order + span.start)
        weights.append(pivots.square())
    return Factor(torch.cat(orders).int(), torch.stack(squares), torch.cat(weights))


def _cholesky(matrix: torch.Tensor) -> torch.Tensor:
    """Sums that were rounded can fall short of positive definite, by more than the doubt."""
    for _ in range(16):
        lower, failure = torch.linalg.cholesky_ex(matrix)
        if not failure:
            return torch.as_tensor(lower)
        matrix.diagonal().mul_(1.1)
    raise RuntimeError("the inputs' second moment is not positive definite")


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
    lower = products.tril().mul_(inverse).mul_(inverse[:, None])
    return lower.add_(lower.tril(-1).T)
