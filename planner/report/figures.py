"""Figures. Each `plot_` function draws on a matplotlib `Axes` that the caller supplies."""

from planner.report.render.figures.arena import plot_arena
from planner.report.render.figures.comparison import plot_overhead, plot_strategies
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
