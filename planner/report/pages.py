"""The HTML report of each command: its data is computed here, and `render.html` shows it."""

from collections.abc import Sequence
from dataclasses import replace

from planner.allocators.workload import history_of
from planner.core.errors import NotApplicableError
from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.diagnosis.difference import DifferenceData
from planner.diagnosis.explaining import heap_at
from planner.diagnosis.sources import sources_of
from planner.formats.files import StrPath
from planner.formats.outputs import write_whole
from planner.report import series
from planner.report.evaluation import evaluate
from planner.report.render import comparison, difference, explanation
from planner.report.render.document import Document
from planner.report.render.html.page import as_page
from planner.report.render.html.view import TraceView
from planner.report.results import TraceReport
from planner.report.series import Overheads
from planner.report.sweeping import overheads_for_chart

_QUICK_PACK = "pack:effort=0.1"
_MOST_BARS = 15


def save_comparison_page(
    path: StrPath, reports: Sequence[TraceReport], overheads: Sequence[Overheads | None]
) -> None:
    views = []
    for report, curves in zip(reports, overheads, strict=True):
        plans = [result.plan for result in report.results if result.plan]
        plans.sort(key=lambda plan: plan is not report.shown_plan)
        view = _view(report.trace, plans, document=comparison.describe_trace(report))
        view = replace(view, budget=report.budget_bytes, overheads=curves)
        views.append(_with_heap(view) if history_of(report.trace) else view)
    names = reports[0].name if len(reports) == 1 else f"{len(reports)} traces"
    summary = comparison.summary(reports) if len(reports) > 1 else []
    write_whole(path, as_page(f"Plans for {names}", summary, views).encode())


def save_trace_page(
    path: StrPath,
    title: str,
    document: Document,
    trace: Trace,
    *,
    at: int | str | None = None,
    capacity: int | str | None = None,
    budget: int | None = None,
    with_overheads: bool = False,
    jobs: int | None = None,
) -> None:
    """The document, above the trace as recorded and its heap at a point, as for `explain`.

    `budget` is the device's capacity, drawn as a line. `with_overheads` sweeps `remat`.
    """
    plans, overheads = [], None
    if not history_of(trace):  # which has addresses of its own
        [report] = evaluate(trace, _QUICK_PACK, replay="off").traces
        plans = [replace(report.plan, strategy="pack")] if report.plan else []
        if with_overheads:
            overheads = overheads_for_chart(report, trace, jobs, ["remat"])
    view = _view(trace, plans, recorded_first=True)
    view = _with_heap(
        replace(view, budget=budget, budget_name="capacity", overheads=overheads), at, capacity
    )
    write_whole(path, as_page(title, document, [view]).encode())


def save_difference_page(
    path: StrPath, found: DifferenceData, before: Trace, after: Trace, top: int
) -> None:
    views = [
        replace(_view(trace, []), label=f"{side}: {trace.name}")
        for side, trace in (("after", after), ("before", before))
    ]
    bars = {
        heading: [(difference.label(c, field), c.growth_bytes) for c in changes[:_MOST_BARS]]
        for field, heading, changes in difference.groupings(found)
    }
    title = f"From {before.name} to {after.name}"
    write_whole(path, as_page(title, difference.describe(found, top), views, bars).encode())


def _view(
    trace: Trace, plans: Sequence[Plan], recorded_first: bool = False, document: Document = ()
) -> TraceView:
    layouts = [series.layout_of(trace, plan) for plan in plans]
    layouts.insert(0 if recorded_first else len(layouts), series.layout_of(trace))
    return TraceView(
        label=comparison.title(trace.name, trace.device),
        document=list(document),
        trace=trace,
        sources=sources_of(trace),
        layouts=layouts,
    )


def _with_heap(
    view: TraceView, at: int | str | None = None, capacity: int | str | None = None
) -> TraceView:
    try:
        point, time, heap = heap_at(view.trace, at, capacity)
    except NotApplicableError:  # another allocator made the recording
        return view
    whose = "As recorded" if history_of(view.trace) else "As PyTorch's allocator would hold it"
    rows = "Each row is a segment from the driver, the largest first. Area stands for bytes."
    caption = f"{whose}, {explanation.moment(point, time)}. {rows}"
    return replace(view, moment=time, heap=heap, heap_caption=caption)
