"""The choice between the C kernels and their NumPy twins."""

import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import numpy as np

from weightmill.dtypes import NUMPY, Array
from weightmill.tensors.kernels.faults import NotFinite, Overflow
from weightmill.tensors.kernels.stamp import source_digest

# The numbers of `enum kind` and `enum fault` in kernels.h.
KIND = {NUMPY["F32"]: 0, NUMPY["F16"]: 1, NUMPY["BF16"]: 2}
NOT_FINITE, OVERFLOW = 1, 2

REBUILD = "Reinstall weightmill, or run ./build in a checkout, with a C compiler on PATH."


@cache
def _extension() -> tuple[Any, str | None]:
    try:
        module = import_module("weightmill.tensors.kernels._native")
    except ImportError:
        return None, f"The C extension is not built. {REBUILD}"
    # A stale build would store old bytes under the key of the new source.
    if source_digest(Path(__file__).parent) != module.SOURCE_DIGEST:
        return None, f"The C extension was built from other sources than these. {REBUILD}"
    return module, None


def twin_reason() -> str | None:
    """Why the NumPy twins run, or None when the C kernels do."""
    if os.environ.get("WEIGHTMILL_KERNELS") == "numpy":
        return "WEIGHTMILL_KERNELS=numpy is set."
    return _extension()[1]


def active() -> Literal["c", "numpy"]:
    return "numpy" if twin_reason() else "c"


def native(name: str) -> Callable[..., int] | None:
    """A C kernel, or None when its twin must serve. It returns a code for `raise_fault`."""
    return None if twin_reason() else getattr(_extension()[0], name)


def raw(values: Array) -> Array:
    """The bytes of an array: BF16 and FP8 arrays do not support the buffer protocol."""
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def raise_fault(code: int) -> None:
    if code == NOT_FINITE:
        raise NotFinite
    if code == OVERFLOW:
        raise Overflow
