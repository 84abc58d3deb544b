"""Quantisation error by layer."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

COLOURS = ("#1f66b0", "#c2570c", "#2b8a3e", "#7048a8")


def error_by_layer(layers: Sequence[Mapping[str, Any]]) -> bytes:
    """A PNG of the `layers` of a tensor check, with a pair of lines for each stack of layers."""
    figure = Figure(figsize=(8, 3.4), dpi=150, layout="constrained")
    axes = figure.subplots()
    stacks = sorted({row["stack"] for row in layers})[: len(COLOURS)]
    lines, labels = [], []
    for stack, colour in zip(stacks, COLOURS, strict=False):
        rows = [row for row in layers if row["stack"] == stack]
        for key, label, style in (
            ("relative_error", "whole layer", "o-"),
            ("worst_relative_error", "worst tensor", "^:"),
        ):
            # None stands for an infinite error, and leaves a gap.
            percent = [math.nan if row[key] is None else 100 * row[key] for row in rows]
            numbers = [row["layer"] for row in rows]
            lines += axes.plot(numbers, percent, style, color=colour, markersize=3.5, linewidth=1.2)
            labels.append(f"{stack[:24]} {label}".strip())
    axes.set(xlabel="Layer", ylabel="Relative error")
    axes.set_title("Quantisation error by layer", loc="left")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}%"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e3e6ea")
    legend = figure.legend(lines, labels, loc="outside lower center", ncols=4, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a stack's name comes from the checkpoint
    picture = io.BytesIO()
    figure.savefig(picture, format="png", metadata={"Software": None})
    return picture.getvalue()
