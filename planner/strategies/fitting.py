"""From a rule that limits live bytes to a plan whose packed arena fits the budget."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from planner._native import lifetimes
from planner.core.columns import Column
from planner.core.errors import BudgetError
from planner.strategies.floor import size_unit, target_bytes
from planner.strategies.pack import pack_schedule
from planner.strategies.strategy import Planned, Request

_PACK_EFFORT = 0.03  # for each try: a slightly leaner schedule is cheaper than a long packing
_CLOSE_ENOUGH = 0.002  # of the budget


def with_target(request: Request) -> Request:
    return replace(request, budget=target_bytes(request))


def live_bytes(request: Request, schedule: Column) -> int:
    trace, unit = request.trace, size_unit(request)
    return lifetimes.peak(trace, schedule, unit, False) + trace.external_bytes(unit)


def repeat_cost(request: Request, schedule: Column) -> int:
    return int(request.trace.ops.cost[schedule].sum()) - request.trace.cost


def standing(request: Request, planned: Planned) -> tuple[int, int]:
    """Lower is better: of the plans that fit, the cheapest; of the others, the smallest."""
    plan = planned.plan
    on_arena = request.budget_on == "arena"
    counted = plan.peak_bytes if on_arena else live_bytes(request, plan.schedule)
    return max(counted, target_bytes(request)), repeat_cost(request, plan.schedule)


def fit(request: Request, within: Callable[[int], Column], tries: int = 6) -> Planned:
    """Pack `within(limit)`, lowering the limit on live bytes until the arena fits.

    Once one fits, the remaining tries look between it and the last that did not.
    `within` may overshoot the limit, or raise BudgetError.
    """
    began, aimed = time.monotonic(), with_target(request)
    budget = limit = too_high = target_bytes(aimed)
    fitting, tried = 0, list[Planned]()
    for attempt in range(tries if request.budget_on == "arena" else 1):
        try:
            schedule = within(limit)
        except BudgetError:
            if not tried:
                raise
            break
        planned = next((p for p in tried if np.array_equal(p.plan.schedule, schedule)), None)
        live = live_bytes(request, schedule)
        hard_to_pack = request.budget_on == "arena" and live <= budget
        planned = planned or pack_schedule(aimed, schedule, _PACK_EFFORT if hard_to_pack else 0)
        tried.append(planned)
        excess = planned.plan.peak_bytes - budget
        if excess <= 0:
            fitting = limit
        else:
            too_high = min(limit, live)
        if live > limit or too_high - fitting <= _CLOSE_ENOUGH * budget:
            break
        if time.monotonic() - began > (request.time_limit or np.inf):
            break
        limit = (fitting + too_high) // 2 if fitting else too_high - 1 - excess * (attempt + 1) // 2
    best = min(tried, key=lambda planned: standing(aimed, planned))
    return Planned(best.plan, target_bytes=budget if request.budget is None else None)
