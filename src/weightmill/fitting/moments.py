"""Sums over tokens, for one use of one weight.

With x a token's input and g the gradient at its output, an error E in the matrix adds about
½ Σ (g E x)² to the divergence. Those sums are kept as one factor for the rows and one for the
columns, each weighed by the other's size. So a token counts by what it does to the predictions: the
first of a text has massive activations and a tiny gradient, and does not drown the rest.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import torch

from weightmill.tensors.recipes.fitted import spans

# llama.cpp rounds a product's inputs to 8 bits, in blocks as long as those of the weights.
INPUT_BLOCKS = (32, 256)
_INPUT_STEPS = 127


@dataclass(frozen=True)
class Moments:
    """The first axis of each is the matrix of a stack."""

    rows: torch.Tensor  # Σ |x|² g²
    columns: torch.Tensor  # Σ |g|² x²
    # Σ s x xᵀ / |x|² for each span of columns, with s = |g| |x|. The sum of squares would hang on a
    # few tokens. Experts that see too few tokens have one in common.
    products: torch.Tensor
    sizes: torch.Tensor  # Σ s
    input_errors: torch.Tensor  # Σ |g|² (the error of x)², for each of INPUT_BLOCKS

    def add_product(self, matrix: int, inputs: torch.Tensor, gradients: torch.Tensor) -> None:
        inputs, energies = inputs.float(), gradients.float().square()
        squares, strengths = inputs.square(), energies.sum(1)
        self.rows[matrix] += squares.sum(1) @ energies
        self._add_columns(matrix, inputs, squares, strengths)
        for place, length in enumerate(INPUT_BLOCKS):
            if inputs.shape[1] % length == 0:
                blocks = squares.view(len(inputs), -1, length)
                noise = blocks.amax(2, keepdim=True) / (12 * _INPUT_STEPS**2)
                self.input_errors[matrix, place] += strengths @ blocks.minimum(noise).flatten(1)

    def add_lookup(self, ids: torch.Tensor, gradients: torch.Tensor) -> None:
        """Here the gradient runs along the columns, and the token picks the row."""
        gradients = gradients.float()
        squares = gradients.square()
        self.rows[0].index_add_(0, ids, squares.sum(1))
        self._add_columns(0, gradients, squares, squares.new_ones(len(ids)))

    def _add_columns(
        self, matrix: int, values: torch.Tensor, squares: torch.Tensor, strengths: torch.Tensor
    ) -> None:
        lengths = squares.sum(1)
        sizes = strengths.sqrt() * lengths.sqrt()
        self.columns[matrix] += strengths @ squares
        self.sizes[matrix] += sizes.sum()
        weighed = values * torch.where(lengths > 0, sizes / lengths, 0).sqrt()[:, None]
        for product, span in zip(
            self.products[matrix % len(self.products)], spans(values.shape[1]), strict=True
        ):
            product[: len(span), : len(span)] += _gram(weighed[:, span.start : span.stop])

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


def _gram(values: torch.Tensor) -> torch.Tensor:
    if not values.is_cpu:
        return values.T @ values
    array = values.numpy()  # NumPy sees the symmetry, and does half the work.
    return torch.from_numpy(array.T @ array)
