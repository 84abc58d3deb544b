"""The divergence that each type is expected to add, from a sample of a matrix's rows."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from weightmill.dtypes import NUMPY, Array
from weightmill.fitting.factors import Factor
from weightmill.fitting.moments import INPUT_BLOCKS
from weightmill.formats.gguf.allocation import choices
from weightmill.gguf_types import ENCODINGS
from weightmill.tensors.kernels.cast import cast
from weightmill.tensors.recipes.fitted import Feedback, decoded, fit
from weightmill.tensors.recipes.recipe import naming_faults
from weightmill.tensors.recipes.tensor import Tensor, constant


def sampled(importance: Array, count: int) -> Counter[int]:
    """Places at even steps along the running importance, so that each draw counts the same."""
    running = np.cumsum(importance if importance.any() else importance + 1, dtype=np.float64)
    return Counter(
        np.searchsorted(running, (np.arange(count) + 0.5) / count * running[-1]).tolist()
    )


def relative_costs(
    tensor: Tensor,
    rows: Counter[int],
    matrices: Sequence[torch.Tensor],
    factor: Factor,
    input_errors: Array,
) -> dict[str, float]:
    """By type, the mean of e H eᵀ / |w|² over the rows, with what rounding the inputs adds."""
    read = [tensor.read(range(row, row + 1), range(tensor.cols)) for row in rows]
    values, feedback = cast(np.concatenate(read), np.float32), _feedback(factor)
    lengths = np.square(values, dtype=np.float64).sum(axis=1)
    shares = np.array(list(rows.values())) / rows.total() / np.where(lengths > 0, lengths, np.inf)
    of_inputs = dict(zip(INPUT_BLOCKS, input_errors @ (shares @ np.square(values)), strict=True))
    encodings = choices(tensor.cols)
    errors = np.empty((len(encodings), *values.shape), np.float32)
    for encoding, own in zip(encodings, errors, strict=True):
        with naming_faults(tensor, encoding):
            own[:] = values - decoded(fit(values, encoding, feedback), encoding)
    pieces = torch.split(
        torch.from_numpy(errors).to(matrices[0].device), list(map(len, matrices)), 2
    )
    sums = [(e @ h * e).sum(2) for e, h in zip(pieces, matrices, strict=True)]
    of_weights = torch.stack(sums).sum(0).cpu().numpy() @ shares
    return {
        encoding: float(cost + of_inputs[ENCODINGS[encoding].values])
        for encoding, cost in zip(encodings, of_weights, strict=True)
    }


def _feedback(factor: Factor) -> Feedback:
    squares = factor.squares.view(torch.int16).cpu().numpy().view(NUMPY["BF16"])
    return Feedback(
        constant("order", factor.order.cpu().numpy()),
        constant("factor", squares),
        constant("weights", factor.weights.cpu().numpy()),
    )
