"""The few lines, and the progress bar, that stand for Snakemake's log."""

import os
import sys
from dataclasses import dataclass, field
from typing import Any

from weightmill.events import Event

MOST_WARNINGS = 8
BAR = "{desc} [{bar:20}] {n_fmt}B of {total_fmt}B, {remaining} left"
NO_BAR = "{desc}, {elapsed}"  # for a stage whose size is not known


@dataclass
class _Stage:
    total: int  # 0 if it was not announced
    jobs: dict[str, tuple[int, int]] = field(default_factory=dict)  # bytes done, of how many


class Display:
    def __init__(self, has_bar: bool) -> None:
        self.has_bar = has_bar
        self.stages: dict[str, _Stage] = {}
        self.latest: str | None = None
        self.bar: Any = None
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
            self._draw(self.latest, self.stages[self.latest])

    def say(self, text: str) -> None:
        self._clear()
        print(*map(_printable, text.split("\n")), sep="\n", file=sys.stderr, flush=True)

    def close(self) -> None:
        self._clear()
        if (hidden := self.warnings - MOST_WARNINGS) > 0:
            self.say(f"{hidden} more warnings are in <target>.steps/logs.")

    def _draw(self, name: str, stage: _Stage) -> None:
        from tqdm import tqdm

        total = max(stage.total, sum(size for _, size in stage.jobs.values()))
        done = min(sum(done for done, _ in stage.jobs.values()), total)
        if self.bar is None or self.bar.desc != _printable(name):
            self._clear()
            self.bar = tqdm(
                desc=_printable(name),
                total=total,
                initial=done,
                bar_format=BAR if total else NO_BAR,
                ascii="-#",
                unit_scale=True,
                smoothing=0,
                leave=False,
                ncols=os.get_terminal_size(sys.stderr.fileno()).columns or 80,
                nrows=24,
            )
        self.bar.n, self.bar.total, self.bar.bar_format = done, total, BAR if total else NO_BAR
        self.bar.refresh()

    def _clear(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None


def _printable(text: str) -> str:
    """A name from a checkpoint must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
