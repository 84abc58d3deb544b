"""Sizes and progress, as a person reads them."""

import sys
import time

SECONDS_BETWEEN_LINES = 5.0


def human_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


class Progress:
    """Prints a line every few seconds, and so nothing for a short step."""

    def __init__(self, label: str, total: int) -> None:
        self.label, self.total, self.done = label, total, 0
        self.started = self.printed = time.monotonic()

    def advance(self, count: int) -> None:
        self.done += count
        now = time.monotonic()
        if now - self.printed < SECONDS_BETWEEN_LINES or not 0 < self.done < self.total:
            return
        self.printed = now
        rate = self.done / (now - self.started)
        print(
            f"{self.label}: {self.done / self.total:.0%} of {human_size(self.total)}, "
            f"{human_size(rate)}/s, {(self.total - self.done) / rate:.0f} s left",
            file=sys.stderr,
            flush=True,
        )
