"""Make for model weights."""

from typing import TYPE_CHECKING, Any

from weightmill.errors import WeightmillError as Error
from weightmill.workflow_files import SNAKEFILE

if TYPE_CHECKING:
    from weightmill.api import Output, build

__all__ = ["SNAKEFILE", "Error", "Output", "build"]
__version__ = "0.3.0"


def __getattr__(name: str) -> Any:
    """Every job imports this package, and none of them needs these two."""
    if name not in ("Output", "build"):
        raise AttributeError(f"module 'weightmill' has no attribute {name!r}")
    from weightmill import api

    return getattr(api, name)
