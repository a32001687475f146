"""Figures. Each `plot_` function draws on a matplotlib `Axes` that the caller supplies."""

from matplotlib.axes import Axes

from planner.report import series
from planner.report.outcomes import Sweep
from planner.report.render.figures.arena import plot_arena
from planner.report.render.figures.comparison import draw_overheads, plot_strategies
from planner.report.render.figures.graph import plot_graph
from planner.report.render.figures.timeline import plot_memory, plot_reserved

__all__ = [
    "plot_arena",
    "plot_graph",
    "plot_memory",
    "plot_overhead",
    "plot_reserved",
    "plot_strategies",
]


def plot_overhead(ax: Axes, sweep: Sweep) -> None:
    """The overhead at each budget that was met, with the bound if the sweep has it."""
    draw_overheads(ax, series.overheads(sweep.points), sweep.points[0])
