"""Feedback from a known H, factored by NumPy."""

import numpy as np

from weightmill.dtypes import NUMPY
from weightmill.tensors.recipes.fitted import Feedback, spans, together
from weightmill.tensors.recipes.tensor import constant


def second_moment(random, cols):
    """Of inputs that are unequal and strongly correlated."""
    mixing = random.normal(size=(cols // 8, cols))
    sizes = np.exp(random.normal(0, 0.5, cols))
    return (mixing.T @ mixing / len(mixing) + 0.1 * np.eye(cols)) * np.outer(sizes, sizes)


def shuffled(random, cols):
    order, inner = np.arange(cols), 1
    for length in together(cols):
        runs = order.reshape(-1, length // inner, inner)
        order, inner = runs[:, random.permutation(length // inner)].reshape(-1), length
    return order


def feedback_of(moment, order):
    squares, weights = [], []
    for span in spans(len(order)):
        columns = order[span.start : span.stop][::-1]
        upper = np.linalg.cholesky(moment[np.ix_(columns, columns)])[::-1, ::-1]
        shares = np.pad(np.tril((upper / np.diag(upper)).T, -1), (0, -len(span) % 256))
        for row in range(0, len(shares), 256):
            panel = shares[row : row + 256]
            squares += [panel[:, col : col + 256].ravel() for col in range(0, row + 1, 256)]
        weights.append(np.diag(upper) ** 2)
    return Feedback(
        constant("order", order.astype(np.int32)),
        constant("factor", np.array(squares).astype(NUMPY["BF16"])),
        constant("weights", np.concatenate(weights).astype(np.float32)),
    )
