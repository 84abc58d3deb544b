"""Matrices and importances that reach the rare branches of ggml's encoders."""

import numpy as np
from kernel_cases import SOUND


def _scattered(low, high):
    """Each 16 values have a magnitude of their own, so that some scales round to zero."""

    def values(rng, count):
        return rng.standard_normal(count) * 2.0 ** rng.integers(low, high, count // 16).repeat(16)

    return values


def _constant_groups(rng, count):
    return rng.choice([0, -0.0, 1, -1, 0.3, -1e-9, -7], count // 32).repeat(32)


def _nearly_constant(rng, count):
    """A range of a few ulps, where a search's equations are all rounding error."""
    return _constant_groups(rng, count) * (1 + rng.integers(0, 4, count) * 2.0**-23)


VALUES = {
    **SOUND,
    "heavy tails": lambda rng, count: rng.standard_t(2, count) * 0.01,
    "sparse": lambda rng, count: rng.standard_normal(count) * (rng.random(count) < 0.04),
    "positive": lambda rng, count: rng.random(count),
    "negative": lambda rng, count: -rng.random(count) - rng.choice([0, 1, 100]),
    "few levels": lambda rng, count: rng.integers(-2, 2, count) * rng.random(),
    "between levels": lambda rng, count: rng.integers(-254, 255, count) / 2,
    "uneven": _scattered(-14, 2),
    "tiny": _scattered(-56, -40),
    "negligible": lambda rng, count: rng.uniform(-1, 1, count) * 10.0 ** rng.uniform(-15.2, -13),
    "underflowing": _scattered(-135, -60),
    "huge": _scattered(8, 14),
    "constant groups": _constant_groups,
    "nearly constant": _nearly_constant,
}
IMPORTANCES = {
    "none": lambda rng, count: None,
    "measured": lambda rng, count: rng.lognormal(0, 2, count),
    "zeros": lambda rng, count: np.zeros(count),
    "sparse": lambda rng, count: rng.random(count) * (rng.random(count) < 0.07),
    "one a group": lambda rng, count: rng.random(count) * (np.arange(count) % 32 == 5),
    "dead groups": lambda rng, count: rng.integers(0, 2, count // 32).repeat(32),
    "uneven": lambda rng, count: 10.0 ** rng.uniform(-12, 6, count),
    "tiny": lambda rng, count: rng.random(count) * 10.0 ** rng.uniform(-44, -15),
    "huge": lambda rng, count: rng.random(count) * 10.0 ** rng.uniform(12, 18),
}


def hard_matrix(seed, columns, rows_each=1, dtype=np.float32):
    """Rows in every style, shuffled, so that neighbouring lanes take different branches."""
    rng = np.random.default_rng(seed)
    rows = [style(rng, columns) for style in VALUES.values() for _ in range(rows_each)]
    return rng.permutation(np.array(rows)).astype(dtype)


def importance_for(style, seed, columns):
    values = IMPORTANCES[style](np.random.default_rng([seed, 1]), columns)
    return None if values is None else values.astype(np.float32)
