"""Sums over tokens, for one use of one weight.

With x a token's input and g the gradient at its output, an error E in the matrix adds about
½ Σ (g E x)² to the divergence. Those sums are kept as one factor for the rows and one for the
columns, each weighed by the other's size. So a token counts by what it does to the predictions: the
first of a text has massive activations and a small gradient, and counts no more than it matters.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import torch

from weightmill.tensors.recipes.fitted import spans

# llama.cpp rounds a product's inputs to 8 bits, in blocks as long as those of the weights.
INPUT_BLOCKS = (32, 256)
_INPUT_STEPS = 127
_STRIP = 256  # torch has no symmetric product, so a triangle is made of strips of so many rows.


@dataclass(frozen=True)
class Moments:
    """The first axis of each is the matrix of a stack."""

    rows: torch.Tensor  # Σ |x|² g²
    columns: torch.Tensor  # Σ |g|² x²
    # The lower triangle of Σ |g|² x xᵀ for each span of columns. Experts that see too few tokens
    # have one in common.
    products: torch.Tensor
    sizes: torch.Tensor  # Σ |g| |x|
    input_errors: torch.Tensor  # Σ |g|² (the error of x)², for each of INPUT_BLOCKS

    def add_product(self, matrix: int, inputs: torch.Tensor, gradients: torch.Tensor) -> None:
        squares, energies = inputs.square(), gradients.square()
        strengths = energies.sum(1)
        self.rows[matrix] += _weighed_sum(squares.sum(1), energies)
        self._add_columns(matrix, inputs, squares, strengths)
        for place, length in enumerate(INPUT_BLOCKS):
            if inputs.shape[1] % length == 0:
                blocks = squares.view(len(inputs), -1, length)
                noise = blocks.amax(2, keepdim=True) / (12 * _INPUT_STEPS**2)
                errors = blocks.minimum(noise).flatten(1)
                self.input_errors[matrix, place] += _weighed_sum(strengths, errors)

    def add_lookup(self, ids: torch.Tensor, gradients: torch.Tensor) -> None:
        """Here the gradient runs along the columns, and the token picks the row."""
        squares = gradients.square()
        self.rows[0].index_add_(0, ids, squares.sum(1).float())
        self._add_columns(0, gradients, squares, squares.new_ones(len(ids)))

    def _add_columns(
        self, matrix: int, values: torch.Tensor, squares: torch.Tensor, strengths: torch.Tensor
    ) -> None:
        self.columns[matrix] += _weighed_sum(strengths, squares)
        self.sizes[matrix] += (strengths * squares.sum(1)).float().sqrt().sum()
        weighed = values * strengths.sqrt()[:, None]
        products = self.products[matrix % len(self.products)]
        for product, span in zip(products, spans(values.shape[1]), strict=True):
            part = weighed[:, span.start : span.stop]
            for start in range(0, len(span), _STRIP):
                stop = min(start + _STRIP, len(span))
                product[start:stop, :stop] += part[:, start:stop].T @ part[:, :stop]

    def named(self) -> dict[str, torch.Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def no_moments(shape: torch.Size, is_pooled: bool, device: torch.device) -> Moments:
    count, rows, cols = shape
    runs = spans(cols)
    sizes: Mapping[str, tuple[int, ...]] = {
        "rows": (count, rows),
        "columns": (count, cols),
        "products": (1 if is_pooled else count, len(runs), len(runs[0]), len(runs[0])),
        "sizes": (count,),
        "input_errors": (count, len(INPUT_BLOCKS), cols),
    }
    return Moments(**{name: torch.zeros(size, device=device) for name, size in sizes.items()})


def _weighed_sum(weights: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return (weights[None] @ rows)[0]
