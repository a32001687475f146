"""The figures that budgets and overheads are shares of, which a split must not move."""

from typing import NamedTuple

from planner.core.trace import Trace

BEFORE_SPLIT = "before_split"  # a key of a trace's `source`


class Recorded(NamedTuple):
    live_bytes: int
    cost: int


def as_recorded(trace: Trace) -> Recorded:
    """The live peak and the cost that the trace had before any split."""
    match trace.source.get(BEFORE_SPLIT):
        case {"live_bytes": int(live_bytes), "cost": int(cost)}:
            return Recorded(live_bytes, cost)
    return Recorded(trace.live_bytes, trace.cost)
