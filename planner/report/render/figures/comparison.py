"""Strategies against one another."""

from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from planner.core.units import format_bytes
from planner.report import series
from planner.report.render.figures.style import (
    BLUE,
    GREEN,
    GREY,
    PALETTE,
    RED,
    finish,
    label_bytes,
    plain,
)
from planner.report.results import TraceReport

_ROLES = {
    "placement": (BLUE, "placement"),
    "recompute": (GREEN, "with recomputation"),
    "allocator": (GREY, "allocator model"),
}
_WIDEST = 3  # times the bound; `naive` would otherwise squeeze the rest into a corner
_HIGHEST_OVERHEAD = 1.05


def plot_strategies(ax: Axes, report: TraceReport) -> None:
    """Each strategy's peak, beside the lower bound, the recorded allocator and the budget."""
    results = [(result, result.peak_bytes) for result in report.results if result.peak_bytes]
    lines = [
        (report.lower_bound_bytes, "bound without recomputation", "black", "-"),
        (report.recorded_reserved_bytes, "recorded allocator", RED, ":"),
        (report.budget_bytes, "budget", "black", "--"),
    ]
    widest_bar = max((peak for _, peak in results), default=1)
    width = max(min(widest_bar, _WIDEST * report.lower_bound_bytes), *(at or 1 for at, *_ in lines))

    labelled = set()
    for row, (result, peak) in enumerate(results):
        colour, role = _ROLES[result.role]
        ax.barh(row, min(peak, width), 0.7, color=colour, label=None if role in labelled else role)
        labelled.add(role)
        text = ("… " if peak > width else "") + format_bytes(peak)
        text += f", +{result.overhead:.1%} time" if result.overhead else ""
        ax.annotate(
            text,
            (min(peak, width), row),
            (5, 0),
            textcoords="offset points",
            va="center",
            size="small",
            zorder=3,
            weight="bold" if result.strategy == report.chosen else "normal",
            bbox={"facecolor": "white", "linewidth": 0, "pad": 1},
        )
    for at, label, colour, dashes in lines:
        if at is not None:
            ax.axvline(at, color=colour, linestyle=dashes, linewidth=1, label=label, zorder=2)
    ax.set_yticks(range(len(results)), [plain(result.strategy, 30) for result, _ in results])
    ax.set_ylim(max(len(results), 1) - 0.5, -0.5)
    ax.set_xlim(0, width * 1.3)
    label_bytes(ax.xaxis, "peak memory", width)
    finish(ax, report.name)


def draw_overheads(ax: Axes, overheads: series.Overheads, report: TraceReport) -> None:
    # Labels start with a space, because matplotlib hides one that starts with an underscore.
    curves = reversed(overheads.curves.items())
    for (name, curve), colour, marker in zip(curves, cycle(PALETTE), cycle("os^Dv")):
        points = np.reshape(curve, (-1, 2)).T
        ax.plot(*points, marker=marker, ms=4, color=colour, label=f" {plain(name, 30)}")
    if overheads.bound:
        bound = np.transpose(overheads.bound)
        ax.plot(*bound, "--", color="black", linewidth=1, label=" lower bound")
    if overheads.checkpointing:
        ax.plot(*overheads.checkpointing, "*", color="black", ms=10, label=" block checkpointing")
    largest = max(ax.dataLim.x1, report.budget_bytes or 1)
    ax.set_xlim(0, largest * 1.03)
    ax.set_ylim(0, min(max(ax.get_ylim()[1], 0.01), _HIGHEST_OVERHEAD))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set_ylabel("overhead")
    label_bytes(
        ax.xaxis, "budget" if report.budget_on == "arena" else "budget on live bytes", largest
    )
    finish(ax, f"{report.name}: the price of a budget")
