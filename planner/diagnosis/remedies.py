"""What other settings, a static plan and recomputation would each save."""

from dataclasses import replace
from typing import Literal

import numpy as np

from planner.allocators.workload import history_of
from planner.core.columns import column
from planner.core.history import Events
from planner.core.tables import Buffers
from planner.core.trace import Trace
from planner.core.units import round_up
from planner.diagnosis.results import Remedy
from planner.diagnosis.search import Search
from planner.diagnosis.tuning import ready_to_paste
from planner.strategies.registry import choose
from planner.strategies.solving import attempt, make_request

Name = Literal["static plan", "recomputation"]

# An explanation should take about as long as reading its file, so its searches are short.
_SEARCH_STEPS = 2_500_000
_MAX_PACKED_BUFFERS = 50_000
_PACK = "pack:effort=0.1"


def other_settings(search: Search) -> Remedy:
    runs = max(_SEARCH_STEPS // search.steps, 1)
    search.explore(runs)
    best = search.best()
    detail = f"PYTORCH_CUDA_ALLOC_CONF={ready_to_paste(search.model, best)}"
    if best == search.own:
        detail = f"no better than the current ones ({len(search.outcomes) - 1} tried)"
    if len(search.outcomes) > runs:
        detail += " (planner tune tries more)"
    return Remedy(
        remedy="settings",
        peak_bytes=search.peak(best),
        saving_bytes=search.saving(best),
        fits=search.survives(best),
        detail=detail,
    )


def static_plan(search: Search, failure: Events | None) -> Remedy:
    """`failure` is a recorded request that the plan must serve as well."""
    trace = with_pools_as_blocks(search.model.trace)
    if len(trace.buffers) > _MAX_PACKED_BUFFERS:
        is_as_run = trace is search.model.trace and not trace.ops
        bound = int(search.model.load.max(initial=0)) if is_as_run else trace.lower_bound_bytes()
        if failure is not None:
            buffers, time = trace.buffers, failure.time[0]
            held = buffers.size[(buffers.start <= time) & (time < buffers.end)].sum()
            bound = max(bound, int(held + failure.size[0]))
        detail = "at best, since this is a lower bound; planner compare makes a plan"
        return _remedy("static plan", search, round_up(bound, trace.alignment), detail)
    if failure is not None:
        trace = _with_request(trace, int(failure.time[0]), int(failure.size[0]))
    return _planned("static plan", search, trace, _PACK, None)


def recomputation(search: Search, static_bytes: int | None) -> Remedy:
    """It aims at the capacity if a static plan misses that, and otherwise at its own default."""
    trace = search.model.trace
    if not trace.ops:
        detail = "unknown: it needs the operators, which planner.Tape records"
        return _remedy("recomputation", search, None, detail)
    missed = search.capacity is not None and (static_bytes or 0) > search.capacity
    return _planned("recomputation", search, trace, "remat", search.capacity if missed else None)


def with_pools_as_blocks(trace: Trace) -> Trace:
    """A CUDA graph's replays use all of its private pool, so no other block can have any of it."""
    history, old = history_of(trace), trace.buffers
    if history is None:
        return trace
    first, events = history.initial_segments, history.events.where(history.events.pool != 0)
    changes = column([1, -1, 1, -1, 0])[events.action] * events.size
    held = np.cumsum(np.append(first.size[first.pool != 0].sum(), changes))
    starts, ends = np.append(0, events.time), np.append(events.time, history.finish)
    spans, shared = (held > 0) & (starts < ends), old.pool == 0
    if not spans.any():
        return trace
    buffers = Buffers.of(
        list(map(str, range(shared.sum() + spans.sum()))),
        size=np.append(old.size[shared], held[spans]),
        start=np.append(old.start[shared], starts[spans]),
        end=np.append(old.end[shared], ends[spans]),
    )
    return replace(trace, buffers=buffers, history=None)


def _with_request(trace: Trace, time: int, size: int) -> Trace:
    old = trace.buffers
    buffers = Buffers.of(
        list(map(str, range(len(old) + 1))),
        size=np.append(old.size, size),
        start=np.append(old.start, time),
        end=np.append(old.end, time + 1),
    )
    return replace(trace, buffers=buffers, history=None)


def _planned(name: Name, search: Search, trace: Trace, strategy: str, budget: int | None) -> Remedy:
    result = attempt(make_request(trace, budget), choose(strategy))
    if result.figures is None:
        return _remedy(name, search, None, f"no plan: {result.reason}")
    detail = "every block at a planned offset in one arena"
    if name == "recomputation":
        overhead = result.figures.recompute_cost / max(trace.cost, 1)
        detail = f"a static plan that takes {overhead:.1%} more computation"
    return _remedy(name, search, result.figures.peak_bytes, detail)


def _remedy(name: Name, search: Search, peak: int | None, detail: str) -> Remedy:
    return Remedy(
        remedy=name,
        peak_bytes=peak,
        saving_bytes=None if peak is None else max(search.baseline - peak, 0),
        fits=None if peak is None else search.has_room_for(peak),
        detail=detail,
    )
