"""Timed commands, each from the same start: source in the page cache, and nothing left to flush."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.floor import read_all

HERE = Path(__file__).parent
SNAKEMAKE = [sys.executable, "-m", "snakemake", "--cores", "all"]
# It runs no job. After even an empty one, Snakemake idles for a second, which would flatter us.
EMPTY_WORKFLOW = 'rule all:\n    input: "Empty.smk"\n'
EMPTY_RUN = [*SNAKEMAKE, "-s", "Empty.smk"]
ENCODING_STARTS = re.compile(r"rule (dequantize_fp8|pack_experts|serialize_weights):")

Cost = dict[str, float]  # wall and cpu in seconds, memory and disk in bytes; for a build, planned


@dataclass(frozen=True)
class Bench:
    """What one group of benchmarks works with, and the costs that it has measured."""

    scratch: Path
    repeats: int
    small: bool = False
    llama_cpp: Path | None = None
    slow_repeats: int = 1  # for a peer that takes minutes
    costs: dict[str, list[Cost]] = field(default_factory=dict)

    @property
    def folder(self) -> Path:
        return self.scratch / "timed-run"

    def median(self, name: str, quantity: str = "wall") -> float:
        return statistics.median(cost[quantity] for cost in self.costs[name])

    def clear(self) -> None:
        if self.folder.exists():
            shutil.rmtree(self.folder)
        self.folder.mkdir(parents=True)
        (self.folder / "Empty.smk").write_text(EMPTY_WORKFLOW)

    def run(
        self, name: str | None, command: list[str], expect: str = "", fails: bool = False
    ) -> None:
        """Record the cost under `name`. `expect` must match the log, which shows the work done."""
        os.sync()
        log, planned = "", None
        start = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-I", "-S", str(HERE / "stopwatch.py"), *command],
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        ) as process:
            assert process.stdout and process.stderr
            for line in process.stderr:
                log += line
                if planned is None and ENCODING_STARTS.search(line):
                    planned = time.perf_counter() - start
            report = process.stdout.read()
        if bool(process.returncode) != fails or not re.search(expect, log):
            wanted = ("fail" if fails else "succeed") + (f" and say {expect!r}" if expect else "")
            raise SystemExit(f"{log[-3000:]}\nThis was meant to {wanted}: {' '.join(command)}")
        if name is not None:
            cost: Cost = json.loads(report) | ({} if planned is None else {"planned": planned})
            self.costs.setdefault(name, []).append(cost)
            print(f"  {name}: {cost['wall']:.2f} s, {cost['memory'] / 1e6:.0f} MB", flush=True)

    def fresh(self, name: str | None, source: Path, command: list[str], expect: str = "") -> None:
        self.clear()
        read_all(source)
        self.run(name, command, expect)

    def build(self, name: str | None, source: Path, *targets: str, **settings: object) -> int:
        """Build with an empty cache, and return the size of the output."""
        self.fresh(name, source, workflow(source, *targets, **settings), r"\b0 of \d+ parts reused")
        recorded = (self.folder / "output").glob("*.provenance.json")
        return sum(json.loads(path.read_bytes())["size"] for path in recorded)

    def floor(self, name: str, source: Path, size: int) -> None:
        self.fresh(name, source, script("floor.py", source, size, *EMPTY_RUN))

    def idle(self, name: str, command: list[str]) -> None:
        """Repeat the last build, in turn with empty runs. These are short, so there are more."""
        self.run(None, EMPTY_RUN)
        for _ in range(2 * self.repeats - 1):
            self.run(f"{name}, nothing to do", command, "Nothing to be done")
            self.run(f"{name}, empty Snakemake run", EMPTY_RUN)


def workflow(source: Path, *targets: str, **settings: object) -> list[str]:
    config = [f"{key}={value}" for key, value in {"source": source, **settings}.items()]
    snakefile = str(HERE.parent / "Snakefile")
    outputs = [f"output/{target}" for target in targets]
    return [*SNAKEMAKE, "-s", snakefile, "-d", ".", *outputs, "--config", *config]


def command_line(source: Path, target: str, **settings: object) -> list[str]:
    """The command that users type."""
    config = [f"{key}={value}" for key, value in {"source": source, **settings}.items()]
    return [sys.executable, "-m", "weightmill", "build", f"output/{target}", "--config", *config]


def script(path: str | Path, *args: object) -> list[str]:
    return [sys.executable, str(HERE / path), *map(str, args)]
