"""The few lines, and the progress bar, that stand for Snakemake's log."""

import os
import sys
import time
from dataclasses import dataclass, field

from weightmill.events import Event
from weightmill.progress import human_size

MOST_WARNINGS = 8
BAR_CELLS = 20
SECONDS_BEFORE_ESTIMATE = 0.5


@dataclass
class _Stage:
    total: int  # 0 if it was not announced
    started: float = field(default_factory=time.monotonic)
    jobs: dict[str, tuple[int, int]] = field(default_factory=dict)  # bytes done, of how many


class Display:
    def __init__(self, has_bar: bool) -> None:
        self.has_bar, self.is_drawn = has_bar, False
        self.stages: dict[str, _Stage] = {}
        self.latest: str | None = None
        self.said: set[str] = set()
        self.warnings = 0

    def show(self, new: list[Event]) -> None:
        for event in new:
            kind, text = event["kind"], event["text"]
            if kind == "stage":
                self.stages[text], self.latest = _Stage(event["total"]), text
            elif kind == "progress":
                stage, self.latest = self.stages.setdefault(text, _Stage(0)), text
                stage.jobs[event["job"]] = event["done"], event["total"]
            elif kind != "error" and text not in self.said:
                self.said.add(text)
                self.warnings += kind == "warning"
                if kind != "warning" or self.warnings <= MOST_WARNINGS:
                    self.say(text)
                if kind == "result":
                    self.latest = None
        if self.has_bar and self.latest:
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            line = _printable(self.latest + _bar(self.stages[self.latest]))[1 - columns :]
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
            self.is_drawn = True

    def say(self, text: str) -> None:
        self._clear()
        print(*map(_printable, text.split("\n")), sep="\n", file=sys.stderr, flush=True)

    def close(self) -> None:
        self._clear()
        if (hidden := self.warnings - MOST_WARNINGS) > 0:
            self.say(f"{hidden} more warnings are in <target>.steps/logs.")

    def _clear(self) -> None:
        if self.is_drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self.is_drawn = False


def _bar(stage: _Stage) -> str:
    seconds = time.monotonic() - stage.started
    total = max(stage.total, sum(size for _, size in stage.jobs.values()))
    if not total:
        return f", {_duration(seconds)}"
    done = min(sum(done for done, _ in stage.jobs.values()), total)
    cells = ("#" * (BAR_CELLS * done // total)).ljust(BAR_CELLS, "-")
    text = f" [{cells}] {human_size(done)} of {human_size(total)}"
    if not done or seconds < SECONDS_BEFORE_ESTIMATE:
        return text
    return f"{text}, {_duration(seconds * (total - done) / done)} left"


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def _printable(text: str) -> str:
    """A name from a checkpoint must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
