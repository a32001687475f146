"""The plain data behind the figures and the page."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from planner.allocators.workload import history_of
from planner.core.columns import Column, column
from planner.core.plan import Plan
from planner.core.tables import KINDS
from planner.core.trace import Trace
from planner.diagnosis import holdings
from planner.diagnosis.holdings import Holdings
from planner.report.results import TraceReport, overhead_curve

_MOST_POINTS = 4000


class Made(IntEnum):
    """How a copy of a buffer came to be in memory."""

    first = 0
    recomputed = 1
    fetched = 2


class Flights(NamedTuple):
    """The transfers of a plan."""

    copy: Column  # the row of the holdings that is read or filled
    to_host: Column
    start: Column
    end: Column


@dataclass(frozen=True)
class Layout:
    """A trace's memory, as recorded or under one plan."""

    name: str
    held: Holdings
    made: Column
    flights: Flights
    plan: Plan | None = None


class Curve(NamedTuple):
    """A value that holds from each time until the next."""

    times: Column
    values: Column


@dataclass(frozen=True)
class Overheads:
    """Points of (budget in bytes, overhead)."""

    curves: dict[str, list[tuple[int, float]]]
    bound: list[tuple[int, float]]
    checkpointing: tuple[int, float] | None = None  # of every block, with PyTorch's own


def layout_of(trace: Trace, plan: Plan | None = None) -> Layout:
    held = holdings.under_plan(trace, plan) if plan else holdings.as_recorded(trace)
    first_start = np.full(len(trace.buffers), np.iinfo(np.int64).max)
    np.minimum.at(first_start, held.buffer, held.start)
    made = np.where(held.start > first_start[held.buffer], Made.recomputed, Made.first)
    flights = _flights(held, plan.bound_to(trace).transfer_table if plan else column([]))
    made[flights.copy[flights.to_host == 0]] = Made.fetched
    return Layout(plan.strategy if plan else "as recorded", held, made, flights, plan)


def _flights(held: Holdings, table: Column) -> Flights:
    """A fetch fills the copy that starts with it, and a send reads the newest before it."""
    rows = table.reshape(-1, 4)
    buffer, to_device, start, end = rows[np.isin(rows[:, 0], held.buffer)].T
    span = int(held.end.max(initial=0)) + 1
    keys = held.buffer * span + held.start
    order = np.argsort(keys, kind="stable")
    before = keys[order].searchsorted(buffer * span + start + to_device) - 1
    return Flights(order[before], 1 - to_device, start, end)


def live_by_kind(trace: Trace, layout: Layout) -> tuple[Column, Column]:
    """Some times, and a row of bytes for each kind."""
    times, live = layout.held.curves(trace.buffers.size, trace.buffers.kind, len(KINDS))
    if len(times) <= _MOST_POINTS:
        return times, live
    # Each stretch is given at its fullest moment, so thinning never hides a peak.
    stretches = np.array_split(np.arange(len(times)), _MOST_POINTS)
    total = live.sum(axis=0)
    fullest = [stretch[total[stretch].argmax()] for stretch in stretches]
    return times[[stretch[0] for stretch in stretches]], live[:, fullest]


def on_host(trace: Trace, layout: Layout) -> Curve | None:
    """A computed storage is on the host from when it is sent until its last fetch ends. A source
    that lives there counts throughout."""
    flights, finish = layout.flights, int(layout.held.end.max(initial=0))
    sources = layout.plan.bound_to(trace).on_host_rows if layout.plan else column([])
    if not len(flights.copy) and not len(sources):
        return None
    buffer = layout.held.buffer[flights.copy]
    sent = (flights.to_host != 0) & ~np.isin(buffer, sources)
    last = np.zeros(len(trace.buffers), np.int64)
    np.maximum.at(last, buffer, flights.end)
    stays = Holdings(buffer[sent], flights.start[sent], last[buffer[sent]], buffer[sent])
    times, [values] = stays.curves(trace.buffers.size, np.zeros_like(last), 1)
    return Curve(
        column([0, *times, finish]), column([0, *values, 0]) + trace.buffers.size[sources].sum()
    )


def reserved(trace: Trace) -> Curve | None:
    """What the recorded allocator held from the driver."""
    if (history := history_of(trace)) is None:
        return None
    times = np.concatenate([[0], history.events.time, [history.finish]])
    return Curve(times, np.append(history.reserved, history.reserved[-1]))


def overheads(
    points: Sequence[TraceReport], checkpointing: tuple[int, float] | None = None
) -> Overheads:
    curves = {r.strategy: overhead_curve(points, r.strategy) for r in points[0].results}
    bound = [
        (p.budget_bytes or 0, p.bound_overhead) for p in points if p.bound_overhead is not None
    ]
    return Overheads(curves, bound, checkpointing)
