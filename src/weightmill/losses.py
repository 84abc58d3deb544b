"""The refusals that `accept` lifts: each stands for a way in which an output would be wrong."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from weightmill.errors import WeightmillError, warn

# What a model card says of each.
LOSSES = {
    "token_types": "The runtime gives every token the first type, so scores differ.",
    "tokenization": "The runtime splits some texts into other tokens than the source does.",
    "stop_tokens": "The runtime may not stop at every token that ends the source's answers.",
    "unknown_keys": "The source's config has keys that were not understood, and were left out.",
    "pooling": "The runtime pools or prepares texts in another way, so vectors differ.",
    "routing": "The runtime chooses or weighs experts in another way than the source.",
    "pictures": "The runtime prepares pictures in another way than the source.",
    "task": "The runtime does not do the task that the source was made for.",
    "runtime_limits": "The runtime misreads a part of this output unless it is told more.",
    "adapter": "An adapter that lay beside the weights was not merged.",
}

_ACCEPTED: ContextVar[tuple[Collection[str], dict[str, str]] | None] = ContextVar(
    "accepted", default=None
)


def refuse(loss: str, message: str) -> None:
    """Refuse a wrong result, or go on with a warning if the user has accepted this loss."""
    accepted, taken = _ACCEPTED.get() or ((), {})
    if loss not in accepted:
        raise WeightmillError(f"{message} To build in spite of this, set accept={loss}.")
    taken[loss] = LOSSES[loss]
    warn(f"{message} (accept={loss})")


@contextmanager
def accepting(losses: Collection[str]) -> Iterator[None]:
    token = _ACCEPTED.set((losses, {}))
    try:
        yield
    finally:
        _ACCEPTED.reset(token)


def taken() -> dict[str, str]:
    """The accepted losses that the output being laid out has met so far, with their meanings."""
    return dict((_ACCEPTED.get() or ((), {}))[1])
