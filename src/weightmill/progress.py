"""Sizes and progress, as a person reads them."""

import os
import sys
import time

from weightmill import events

SECONDS_BETWEEN_LINES = 5.0
SECONDS_BETWEEN_EVENTS = 0.2


def human_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


class Progress:
    """Feeds the progress bar, and prints a line every few seconds: none for a short step."""

    def __init__(self, label: str, total: int, stage: str | None = None) -> None:
        """Jobs that name one `stage` share a bar, whose total the plan has announced."""
        self.label, self.total, self.stage, self.done = label, total, stage, 0
        self.name = os.urandom(4).hex()
        self.started = self.printed = self.posted = time.monotonic()
        if stage is None:
            events.post("stage", label, total=total)

    def advance(self, count: int) -> None:
        self.done += count
        now = time.monotonic()
        if count and (now - self.posted > SECONDS_BETWEEN_EVENTS or self.done >= self.total):
            self.posted = now
            stage = self.stage or self.label
            events.post(
                "progress", stage, job=self.name, done=min(self.done, self.total), total=self.total
            )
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
