"""Arrays that are hard on the kernels, and a way to run a kernel on every implementation."""

import os
from importlib import import_module
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st

from weightmill.dtypes import NUMPY
from weightmill.tensors.kernels import backend
from weightmill.tensors.kernels.faults import NotFinite, Overflow

FLOATS = [NUMPY[name] for name in ("F64", "F32", "F16", "BF16")]
FP8_TYPES = [NUMPY[name] for name in ("F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2")]
VECTORS = {128: "portable", 256: "avx2", 512: "avx512"}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=250)
needs_c = pytest.mark.skipif(backend.active() != "c", reason=f"{backend.twin_reason()}")


def _ties(rng, count):
    """Halves of whole numbers, with peaks that make each quantiser's step a power of two."""
    peak = rng.choice([3, 7, 8, 15, 31, 63, 127, 255])
    values = rng.integers(-2 * peak * rng.integers(2), 2 * peak + 1, count) / 2
    values[rng.integers(32) :: 32] = peak * rng.choice([-1, 1])
    return values * 2.0 ** rng.integers(-8, 3)


def _near_ties(rng, count):
    values = _ties(rng, count).astype(np.float32)
    return np.nextafter(values, values + rng.integers(-1, 2, count).astype(np.float32))


def _one_scale_a_block(rng, count):
    scales = 2.0 ** rng.integers(-150, 12, count // 32 + 1)
    return rng.standard_normal(count) * scales.repeat(32)[:count]


SOUND = {
    "weights": lambda rng, count: rng.standard_normal(count) * 0.02,
    "offset": lambda rng, count: rng.standard_normal(count) * 0.01 + rng.choice([-3, 3]),
    "zeros": lambda rng, count: rng.choice([0.0, -0.0], count),
    "opposed": lambda rng, count: rng.choice([0.0, -0.0, 1.5, -1.5], count),
    "constant": lambda rng, count: np.full(count, rng.standard_normal() * 10.0 ** -rng.integers(9)),
    "ties": _ties,
    "near ties": _near_ties,
    "one scale a block": _one_scale_a_block,
    "subnormal": lambda rng, count: rng.standard_normal(count) * 2.0 ** rng.integers(-149, -118),
    "subnormal halves": lambda rng, count: rng.integers(-4096, 4096, count) * 2.0**-26,
}
# The edges of what f16 and bf16 hold, also as the step of a Q8_0 or Q4_0 block.
EDGES = [65504, 65519.996, 65520, 65520 * 8, 524159.97, 65520 * 127, 8321039.5, 3.39e38, 3.4e38]
WILD = [*EDGES, 1e300, np.inf, np.nan]


def misaligned(values, by):
    """The same array, read-only and `by` bytes past an aligned address."""
    return np.frombuffer(bytes(by) + values.tobytes(), values.dtype, offset=by).reshape(
        values.shape
    )


def sound(style, shape, dtype, seed=0):
    values = SOUND[style](np.random.default_rng(seed), int(np.prod(shape)))
    return values.astype(dtype).reshape(shape)


@st.composite
def arrays(draw, shape, dtypes=FLOATS, wild=True):
    seed = draw(st.integers(0, 2**32))
    values = sound(draw(st.sampled_from(list(SOUND))), shape, np.float64, seed)
    rng = np.random.default_rng(seed)
    if wild and values.size and rng.random() < 0.3:
        places = rng.integers(values.size, size=rng.integers(1, 3))
        values.flat[places] = rng.choice(WILD, len(places)) * rng.choice([-1, 1], len(places))
    with np.errstate(over="ignore"):
        values = values.astype(draw(st.sampled_from(dtypes)))
    if rng.random() < 0.15:
        return np.asfortranarray(values)
    return misaligned(values, rng.integers(8))


def outcome(kernel, *args):
    """The kernel's arrays as comparable values, or the fault that it raises."""
    try:
        result = kernel(*args)
    except (NotFinite, Overflow) as fault:
        return type(fault)
    parts = result if isinstance(result, tuple) else (result,)
    assert all(part.flags.c_contiguous for part in parts)
    return [(part.dtype, part.shape, part.tobytes()) for part in parts]


def outcomes(kernel, *args):
    """The outcome on the twin, and on each C loop that this machine can run."""
    with patch.dict(os.environ, WEIGHTMILL_KERNELS="numpy"):
        found = {"numpy": outcome(kernel, *args)}
    if backend.active() == "c":
        native = import_module("weightmill.tensors.kernels._native")
        for bits, name in VECTORS.items():
            if native.limit_vectors(bits) == bits:
                found[name] = outcome(kernel, *args)
    return found


def assert_c_equals_twin(kernel, *args):
    found = outcomes(kernel, *args)
    assert "portable" in found
    assert [name for name in found if found[name] != found["numpy"]] == []


def assert_all_give(expected, kernel, *args):
    """`expected` is a fault, or the bytes of each array."""
    for name, found in outcomes(kernel, *args).items():
        got = found if isinstance(found, type) else [data for _, _, data in found]
        same = got == expected
        assert same, f"the {name} kernel differs"
