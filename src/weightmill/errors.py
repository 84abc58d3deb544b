"""What we tell the user: refusals and warnings."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager

MOST_PROBLEMS_SHOWN = 20
FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class WeightmillError(Exception):
    """A refusal. Its text names the cause and the remedy, and is shown without a traceback."""


class WrongTarget(WeightmillError):
    """The source is sound, but cannot give this target. The message gains those that it can."""


class Problems:
    """Gathers refusals, so that one run reports them all."""

    def __init__(self) -> None:
        self.found: list[WeightmillError] = []

    def add(self, message: str) -> None:
        self.found.append(WeightmillError(message))

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Record a refusal raised in the block, and go on after it."""
        try:
            yield
        except _Several as several:
            self.found.extend(several.found)
        except WeightmillError as error:
            self.found.append(error)

    def raise_if_any(self) -> None:
        distinct = list({str(error): error for error in self.found}.values())
        if len(distinct) == 1:
            raise distinct[0]
        if distinct:
            raise _Several(distinct)


class _Several(WeightmillError):
    def __init__(self, found: list[WeightmillError]) -> None:
        lines = [f"  - {error}" for error in found[:MOST_PROBLEMS_SHOWN]]
        if len(found) > MOST_PROBLEMS_SHOWN:
            lines.append(f"  and {len(found) - MOST_PROBLEMS_SHOWN} more")
        super().__init__("\n".join([f"{len(found)} problems:", *lines]))
        self.found = found


def needs_verify_extra(purpose: str) -> WeightmillError:
    """The refusal for a job that lacks torch or transformers."""
    return WeightmillError(
        f"{purpose} needs torch and transformers (the verify extra). Install them with: "
        f'{sys.executable} -m pip install torch "transformers>=5" peft'
    )


def explain(error: WeightmillError | OSError) -> str:
    if isinstance(error, WeightmillError):
        return str(error)
    place = f" ({error.filename})" if error.filename else ""
    remedy = " Make room and run again: finished parts are kept." if error.errno in FULL else ""
    return f"{error.strerror or error}{place}.{remedy}"


def warn(message: str) -> None:
    """Say something that the user should know about a build that goes on."""
    print(f"warning: {message}\n", end="", file=sys.stderr, flush=True)  # in one write
