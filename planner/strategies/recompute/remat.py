"""Our own recompute planner. docs/algorithms.md describes the method."""

from contextlib import suppress
from typing import Annotated

import msgspec

from planner.core.columns import Column
from planner.core.errors import NotApplicableError
from planner.strategies.options import Options
from planner.strategies.placement.pack import pack_schedule
from planner.strategies.recompute.checkpoint import CheckpointOptions, plan_checkpoints
from planner.strategies.recompute.dtr import DtrOptions, plan_evictions
from planner.strategies.recompute.fitting import Deadline, best_of, fit
from planner.strategies.recompute.floor import scheduler_for, target_bytes
from planner.strategies.reuse import once
from planner.strategies.strategy import Planned, Request, Strategy

_LONGEST_FOR_DTR = 20_000  # operators; its pass is quadratic
_ADJUSTMENTS, _ADJUSTMENT_EFFORT = 8, 0.025
_RIVALS_DONE, _SEARCH_DONE = 0.2, 0.75  # as shares of a time limit


class RematOptions(Options, frozen=True, kw_only=True):
    effort: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 1
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0


def _rivals(deadline: Deadline) -> list[Planned]:
    """The search starts from these plans and falls back on them, so it is never worse."""
    plans, request = [], deadline.until(_RIVALS_DONE)
    with suppress(NotApplicableError):
        plans.append(plan_checkpoints(request, CheckpointOptions()))
    if len(request.trace.ops) <= _LONGEST_FOR_DTR:
        with suppress(NotApplicableError):
            plans.append(plan_evictions(deadline.until(_RIVALS_DONE), DtrOptions()))
    return plans


def plan_remat(request: Request, options: RematOptions) -> Planned:
    return once(request, options, lambda: _search(request, options))


def _search(request: Request, options: RematOptions) -> Planned:
    deadline = Deadline(request)
    aimed = deadline.until()
    budget, scheduler = target_bytes(aimed), scheduler_for(aimed)
    plans = _rivals(deadline)
    starts = [planned.plan.schedule for planned in plans]
    seconds = deadline.seconds_until(_SEARCH_DONE) or 0
    best = scheduler.remat(budget, starts, options.effort, seconds, options.seed)

    def within(limit: int) -> Column:
        if limit == budget:
            return best
        effort, seconds = options.effort * _ADJUSTMENT_EFFORT, deadline.seconds_until() or 0
        return scheduler.adjust(limit, best, effort, seconds, options.seed + limit)

    try:
        plans.insert(0, fit(deadline.until(), within, 1 + _ADJUSTMENTS))
    except NotApplicableError:  # its schedule made two fixed offsets clash, which another may not
        plans = plans or [pack_schedule(deadline.until())]
    plan = best_of(aimed, plans).plan
    return Planned(plan, target_bytes=budget if request.budget is None else None)


REMAT = Strategy(
    "remat",
    "recompute",
    "A search for the least recomputation whose packed arena fits the budget.",
    plan_remat,
    RematOptions,
)
