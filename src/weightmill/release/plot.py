"""quality.svg: each file's size against its distance from the unquantised model."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

WIDTH, HEIGHT = 720, 420
LEFT, RIGHT, TOP, BOTTOM = 84, WIDTH - 24, 48, HEIGHT - 56
INK, GRID, NAMED, FITTED = "#24292f", "#d8dee4", "#0b62c4", "#c2410c"
SMALLEST = 1e-6  # llama.cpp prints six decimals, and the axis is logarithmic


class Point(NamedTuple):
    label: str
    nbytes: int
    distance: float
    error: float
    is_fitted: bool = False


def plot(title: str, measure: str, points: Sequence[Point]) -> str:
    points = sorted(points, key=lambda point: point.nbytes)
    unit, per = next(
        (u, n) for u, n in (("GB", 1e9), ("MB", 1e6), ("kB", 1)) if points[-1].nbytes >= n
    )
    per = max(per, 1e3)
    sizes = _ticks(points[0].nbytes / per, points[-1].nbytes / per)
    low = math.floor(_log(min(point.distance - point.error for point in points)))
    high = max(low + 1, math.ceil(_log(max(point.distance + point.error for point in points))))

    def x(size: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (size - sizes[0]) / (sizes[-1] - sizes[0]), 1)

    def y(distance: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (_log(distance) - low) / (high - low), 1)

    def shapes() -> Iterator[str]:
        yield f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>'
        yield _text(LEFT, 28, f"{title:.70}", "start", 'font-size="16" font-weight="bold"')
        for size in sizes:
            yield _line(x(size), TOP, x(size), BOTTOM, GRID)
            yield _text(x(size), BOTTOM + 20, f"{size:g}", "middle")
        for power in range(low, high + 1):
            yield _line(LEFT, y(10**power), RIGHT, y(10**power), GRID)
            yield _text(LEFT - 8, y(10**power) + 4, f"{10**power:.{max(0, -power)}f}", "end")
        yield _text((LEFT + RIGHT) / 2, HEIGHT - 12, f"File size ({unit})", "middle")
        turned = 'transform="rotate(-90)"'
        yield _text(-(TOP + BOTTOM) / 2, 16, f"{measure} (lower is better)", "middle", turned)
        for is_fitted, colour in enumerate((NAMED, FITTED)):
            series = (point for point in points if point.is_fitted == is_fitted)
            if path := " ".join(f"{x(p.nbytes / per)},{y(p.distance)}" for p in series):
                yield f'<polyline points="{path}" fill="none" stroke="{colour}" opacity="0.35"/>'
        written: list[tuple[float, float]] = []
        for label, nbytes, distance, error, is_fitted in points:
            left, top, colour = x(nbytes / per), y(distance), FITTED if is_fitted else NAMED
            yield _line(left, y(distance - error), left, y(distance + error), colour)
            yield f'<circle cx="{left}" cy="{top}" r="4" fill="{colour}"/>'
            height = top - 6
            while any(abs(left - a) < 64 and abs(height - b) < 13 for a, b in written):
                height += 14
            written.append((left, height))
            fits = left + 8 + 9 * len(label) < WIDTH
            yield _text(left + (8 if fits else -8), height, label, "start" if fits else "end")

    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="13" fill="{INK}">'
    )
    return "\n".join([opening, *shapes(), "</svg>", ""])


def _log(distance: float) -> float:
    return math.log10(max(distance, SMALLEST))


def _ticks(least: float, most: float) -> list[float]:
    """Round numbers that reach past both."""
    margin = max(most - least, most / 10) / 12
    least, most = max(0, least - margin), most + margin
    power = 10 ** math.floor(math.log10((most - least) / 7))
    step = next(power * n for n in (1, 2, 5, 10) if (most - least) / (power * n) <= 7)
    return [step * n for n in range(math.floor(least / step), math.ceil(most / step) + 1)]


def _line(x1: float, y1: float, x2: float, y2: float, colour: str) -> str:
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" stroke="{colour}"/>'


def _text(x: float, y: float, text: str, anchor: str, style: str = "") -> str:
    shown = escape("".join(filter(str.isprintable, text)))
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" {style}>{shown}</text>'
