"""Which buffers are live when, with every byte counted once."""

from typing import NamedTuple

import numpy as np

from planner.core.columns import NONE, Column, column, constant
from planner.core.lifetimes import Lifetimes
from planner.core.plan import Plan
from planner.core.trace import Trace


class Holdings(NamedTuple):
    """A row for each copy of a buffer that has bytes. One that is written over ends there."""

    buffer: Column
    start: Column
    end: Column
    offset: Column  # in the arena, or -1

    def at(self, time: int) -> Column:
        """The buffers that are live then."""
        return column(self.buffer[(self.start <= time) & (time < self.end)])

    def curves(self, size: Column, group: Column, groups: int) -> tuple[Column, Column]:
        """The times at which memory changes, and from each on, a row of bytes for each group."""
        times, at = np.unique(np.concatenate([self.start, self.end]), return_inverse=True)
        times = times if len(times) else np.arange(2)
        change, size = np.zeros((groups, len(times)), np.int64), size[self.buffer]
        np.add.at(change, (np.tile(group[self.buffer], 2), at), np.concatenate([size, -size]))
        return times, np.cumsum(change, axis=1)

    def peak_time(self, size: Column) -> int:
        times, [live] = self.curves(size, constant(0, len(size)), 1)
        return int(times[live.argmax()])


def as_recorded(trace: Trace) -> Holdings:
    copies = Lifetimes(trace, 1, as_recorded=True)
    unplaced = constant(NONE, len(copies.buffer))
    return _completed(
        trace, Holdings(copies.buffer, copies.start, copies.end, unplaced), copies.block
    )


def under_plan(trace: Trace, plan: Plan) -> Holdings:
    plan = plan.bound_to(trace)
    return _completed(trace, Holdings(plan.buffer, plan.start, plan.end, plan.offset), plan.offset)


def _completed(trace: Trace, copies: Holdings, slot: Column) -> Holdings:
    """Copies in one slot overlap only where one is written over the other."""
    buffers = trace.buffers
    rows = np.flatnonzero(buffers.size[copies.buffer] > 0)
    buffer, start, end, offset = (values[rows] for values in copies)
    if (buffers.overwrites != NONE).any():
        order = np.lexsort((end, start, slot[rows]))
        follows = slot[rows][order[1:]] == slot[rows][order[:-1]]
        old, new = order[:-1][follows], order[1:][follows]
        end[old] = np.minimum(end[old], start[new])
    external = np.flatnonzero(buffers.external)
    whole = (start.min(), end.max()) if len(rows) else (0, 1)
    outside = (external, *(constant(value, len(external)) for value in (*whole, NONE)))
    return Holdings(*map(np.concatenate, zip((buffer, start, end, offset), outside, strict=True)))
