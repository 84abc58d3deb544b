"""A line of the results table, and the kinds of comparison that make one."""

from dataclasses import dataclass

from benchmarks.bench import Bench

MEMORY_LIMIT_MB = 300


@dataclass(frozen=True)
class Row:
    measure: str
    ours: float
    reference: float
    against: str
    unit: str
    at_most: float | None = None  # for ours over the reference
    faster_by: float | None = None  # for the reference over ours

    @property
    def ratio(self) -> float:
        return self.reference / self.ours if self.faster_by else self.ours / self.reference

    @property
    def margin(self) -> float | None:
        """1 on the target, and more when it is beaten. None when there is no target."""
        if self.faster_by:
            return self.ratio / self.faster_by
        return self.at_most / self.ratio if self.at_most else None


def floor_row(bench: Bench, name: str, at_most: float, floor: str | None = None) -> Row:
    reference = bench.median(f"{floor or name}, floor")
    return Row(name, bench.median(name), reference, "the floor", "s", at_most)


def idle_row(bench: Bench, name: str, at_most: float) -> Row:
    idle, empty = f"{name}, nothing to do", f"{name}, empty Snakemake run"
    return Row(idle, bench.median(idle), bench.median(empty), "an empty run", "s", at_most)


def peer_row(bench: Bench, name: str, peer: str, faster_by: float) -> Row:
    reference = bench.median(f"{name}, {peer}")
    return Row(name, bench.median(name), reference, peer, "s", faster_by=faster_by)


def memory_row(bench: Bench, measure: str, *names: str) -> Row:
    """A limit holds for every run, so this takes the largest peak and not the median."""
    peak = max(cost["memory"] for name in names for cost in bench.costs[name]) / 1e6
    return Row(f"{measure}, largest process", peak, MEMORY_LIMIT_MB, "the limit", "MB", 1)


def disk_rows(
    bench: Bench, name: str, size: int, limits: tuple[float | None, ...] = (None, None)
) -> list[Row]:
    rows = []
    for each, limit in zip((name, f"{name}, keep_parts=false"), limits, strict=True):
        peak = bench.median(each, "disk") / 1e6
        rows.append(Row(f"{each}, peak disk", peak, size / 1e6, "the output", "MB", limit))
    return rows
