"""Figures as files. No window system is touched."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from planner.core import progress
from planner.formats.outputs import writing_whole
from planner.report.render.figures.arena import plot_arena
from planner.report.render.figures.comparison import plot_overhead, plot_strategies
from planner.report.render.figures.graph import MOST_OPS, plot_graph
from planner.report.render.figures.timeline import plot_memory, plot_reserved
from planner.report.results import TraceReport
from planner.report.sweeping import sweep

_SWEEP_STEPS = 6
# Without dates or random ids, the same figure is the same file.
_FIXED_IDS: Any = {"svg.hashsalt": "planner"}
_METADATA = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}


@contextmanager
def saved_figure(path: Path, size: tuple[float, float] = (8.5, 4.2)) -> Iterator[Figure]:
    """A figure to draw on, written whole when the block ends."""
    figure = Figure(size, dpi=130, layout="constrained")
    yield figure
    with writing_whole(path) as stream, rc_context(_FIXED_IDS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(stream, format=path.suffix[1:], metadata=_METADATA.get(path.suffix))


def save_figures(report: TraceReport, prefix: Path, extension: str, jobs: int | None) -> None:
    """Every figure that applies to this trace, as PREFIX-NAME.EXTENSION."""
    trace, smallest = report.trace, report.smallest
    plan = report.plan or (smallest.plan if smallest else None)
    figures: dict[str, tuple[Callable[..., None], tuple[object, ...]]] = {
        "strategies": (plot_strategies, (report,)),
        "memory": (plot_memory, (trace, plan, report.budget_bytes)),
    }
    if plan:
        figures["arena"] = plot_arena, (trace, plan)
    if plan and 0 < len(trace.ops) <= MOST_OPS:
        figures["graph"] = plot_graph, (trace, plan)
    if trace.history:
        figures["reserved"] = plot_reserved, (trace,)
    if trace.ops and (recomputing := [r.strategy for r in report.results if r.role == "recompute"]):
        curves = sweep(
            trace,
            recomputing,
            steps=_SWEEP_STEPS,
            budget_on=report.budget_on,
            alignment=report.alignment,
            bound=True,
            jobs=jobs,
        )
        figures["overhead"] = plot_overhead, (curves,)

    with progress.task(f"Drawing {report.name}", len(figures)) as advance:
        for name, (plot, arguments) in figures.items():
            with saved_figure(prefix.with_name(f"{prefix.name}-{name}.{extension}")) as figure:
                plot(figure.add_subplot(), *arguments)
            advance(1)
