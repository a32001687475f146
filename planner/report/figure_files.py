"""Figures as files. No window system is touched."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from planner.core import progress
from planner.core.trace import Trace
from planner.diagnosis.heap_state import Heap
from planner.formats.outputs import writing_whole
from planner.report.figures import (
    MOST_OPS,
    draw_overheads,
    plot_arena,
    plot_graph,
    plot_heap,
    plot_memory,
    plot_reserved,
    plot_strategies,
)
from planner.report.results import TraceReport
from planner.report.series import Overheads

Figures = dict[str, Callable[[Axes], None]]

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


def comparison_figures(report: TraceReport, overheads: Overheads | None) -> Figures:
    trace, plan = report.trace, report.shown_plan
    figures: Figures = {
        "strategies": partial(plot_strategies, report=report),
        "memory": partial(plot_memory, trace=trace, plan=plan, budget=report.budget_bytes),
    }
    if plan:
        figures["arena"] = partial(plot_arena, trace=trace, plan=plan)
    if plan and 0 < len(trace.ops) <= MOST_OPS:
        figures["graph"] = partial(plot_graph, trace=trace, plan=plan)
    if overheads:
        figures["overhead"] = partial(draw_overheads, overheads=overheads, report=report)
    return figures | _of_history(trace)


def explanation_figures(trace: Trace, heap: Heap, when: str) -> Figures:
    return {
        "memory": partial(plot_memory, trace=trace),
        "heap": partial(plot_heap, heap=heap, title=f"{trace.name}: the heap {when}"),
        **_of_history(trace),
    }


def _of_history(trace: Trace) -> Figures:
    has_history = trace.history and not trace.ops
    return {"reserved": partial(plot_reserved, trace=trace)} if has_history else {}


def save_figures(figures: Figures, prefix: Path, extension: str) -> None:
    """Each as PREFIX-NAME.EXTENSION."""
    with progress.task(f"Drawing {prefix.name}", len(figures)) as advance:
        for name, plot in figures.items():
            with saved_figure(prefix.with_name(f"{prefix.name}-{name}.{extension}")) as figure:
                plot(figure.add_subplot())
            advance(1)
