"""From a rule that limits live bytes to a plan whose packed arena fits the budget."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from planner._native import lifetimes
from planner.core.errors import BudgetError, NotApplicableError
from planner.core.schedule import Schedule, ScheduleLike
from planner.core.verify import verify
from planner.strategies.placement.pack import pack_schedule
from planner.strategies.recompute.floor import size_unit, target_bytes
from planner.strategies.strategy import Planned, Request

# A slightly leaner schedule costs less than a long packing, until no leaner one is left.
_PACK_EFFORT, _LAST_PACK_EFFORT = 0.03, 0.3
_CLOSE_ENOUGH = 0.002  # of the budget


class Deadline:
    """Shares a request's time limit among the steps of one strategy, and settles its budget."""

    def __init__(self, request: Request) -> None:
        self._began = time.monotonic()
        self._request = replace(request, budget=target_bytes(request))

    def seconds_until(self, share: float = 1) -> float | None:
        limit = self._request.time_limit
        return None if limit is None else max(self._began + share * limit - time.monotonic(), 1e-6)

    def until(self, share: float = 1) -> Request:
        return replace(self._request, time_limit=self.seconds_until(share))

    @property
    def passed(self) -> bool:
        return time.monotonic() - self._began > (self._request.time_limit or np.inf)


def live_bytes(request: Request, schedule: ScheduleLike) -> int:
    trace, unit, whole = request.trace, size_unit(request), Schedule.of(schedule)
    tables = whole.tables(trace.buffers.ids)
    return lifetimes.peak(trace, whole.steps, unit, False, *tables) + trace.external_bytes(unit)


def standing(request: Request, planned: Planned) -> tuple[int, int]:
    """Lower is better: the bytes, where they exceed the budget, and then the whole time."""
    plan, trace = planned.plan, request.trace
    on_arena = request.budget_on == "arena"
    counted = plan.peak_bytes if on_arena else live_bytes(request, plan.unplaced)
    stall = verify(trace, plan).stall_cost if plan.transfers else 0
    return max(counted, target_bytes(request)), sum(trace.ops.cost[plan.schedule].tolist()) + stall


def best_of(request: Request, plans: list[Planned]) -> Planned:
    """Of the plans that fit, the cheapest; if none does, the smallest."""
    return min(plans, key=partial(standing, request))


def fit(request: Request, within: Callable[[int], ScheduleLike], tries: int = 6) -> Planned:
    """Pack `within(limit)`, lowering the limit on live bytes until the arena fits.

    Once one fits, the remaining tries look between it and the last that did not.
    `within` may overshoot the limit, or raise BudgetError.
    """
    deadline = Deadline(request)
    aimed = deadline.until()
    budget = target_bytes(aimed)
    if request.budget_on == "live":
        best = pack_schedule(aimed, within(budget), effort=0)
    else:
        best = best_of(aimed, _tighten(deadline, budget, within, tries))
        schedule = best.plan.unplaced
        if live_bytes(aimed, schedule) <= budget < best.plan.peak_bytes:
            repacked = pack_schedule(deadline.until(), schedule, _LAST_PACK_EFFORT)
            best = best_of(aimed, [repacked, best])
    return Planned(best.plan, target_bytes=budget if request.budget is None else None)


def _tighten(
    deadline: Deadline, budget: int, within: Callable[[int], ScheduleLike], tries: int
) -> list[Planned]:
    tried: list[Planned] = []

    def packed(schedule: Schedule, live: int) -> Planned:
        for planned in tried:
            if planned.plan.unplaced.same_as(schedule):
                return planned
        request = deadline.until()
        # Before anything is recomputed, `pack` gets its full chance.
        as_recorded = schedule.same_as(Schedule(request.trace.recorded_schedule))
        effort = 1 if as_recorded else _PACK_EFFORT
        tried.append(pack_schedule(request, schedule, effort if live <= budget else 0))
        return tried[-1]

    fitting, too_high, limit = 0, budget, budget
    for attempt in range(tries):
        try:
            schedule = Schedule.of(within(limit))
            live = live_bytes(deadline.until(), schedule)
            excess = packed(schedule, live).plan.peak_bytes - budget
        except (BudgetError, NotApplicableError):
            if not tried:
                raise
            break
        if excess <= 0:
            fitting = limit
        else:
            too_high = min(limit, live)
        if live > limit or too_high - fitting <= _CLOSE_ENOUGH * budget or deadline.passed:
            break
        lower = max(too_high - 1 - excess * (attempt + 1) // 2, 0)
        limit = (fitting + too_high) // 2 if fitting else lower
    return tried
