"""Our own recompute planner. docs/recomputation.md describes the method."""

import time
from dataclasses import replace
from typing import Annotated

import msgspec

from planner.core.columns import Column
from planner.strategies import dtr
from planner.strategies.checkpoint import CHECKPOINT
from planner.strategies.fitting import fit, live_bytes, repeat_cost, standing, with_target
from planner.strategies.floor import scheduler_for, target_bytes
from planner.strategies.options import Options
from planner.strategies.strategy import Planned, Request, Strategy

_LONGEST_FOR_DTR = 20_000  # operators; its pass is quadratic
_ADJUSTMENTS = 8
_ADJUSTMENT_EFFORT = 0.04
_SEARCH_TIME = 0.7  # of a time limit; the rest is for packing


class RematOptions(Options, frozen=True, kw_only=True):
    effort: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 1
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0


def _run(request: Request, options: RematOptions) -> Planned:
    began, aimed = time.monotonic(), with_target(request)
    scheduler, budget = scheduler_for(request), target_bytes(aimed)

    def seconds_until(share: float) -> float:
        limit = request.time_limit
        return 0 if limit is None else max(began + share * limit - time.monotonic(), 1e-6)

    rivals = {CHECKPOINT: [scheduler.checkpoint(budget, 0)]}
    if len(request.trace.ops) <= _LONGEST_FOR_DTR:
        rivals[dtr.DTR] = list(dtr._schedules(aimed, dtr.DtrOptions(), budget + 1))
    starts = [schedule for schedules in rivals.values() for schedule in schedules]
    best = scheduler.remat(
        budget, starts, options.effort, seconds_until(_SEARCH_TIME), options.seed
    )

    def within(limit: int) -> Column:
        if limit == budget:
            return best
        effort = options.effort * _ADJUSTMENT_EFFORT
        return scheduler.adjust(limit, best, effort, seconds_until(1), options.seed + limit)

    plans = [fit(aimed, within, 1 + _ADJUSTMENTS)]
    # Fitting the arena has a price, after which a rival's schedule could be the better one.
    for rival, schedules in rivals.items():
        hopes = ((max(live_bytes(aimed, s), budget), repeat_cost(aimed, s)) for s in schedules)
        if any(hope < standing(aimed, plans[0]) for hope in hopes):
            answer = rival.run(aimed, rival.options())
            plans += [answer] if isinstance(answer, Planned) else []
    planned = min(plans, key=lambda planned: standing(aimed, planned))
    return replace(planned, target_bytes=budget if request.budget is None else None)


REMAT = Strategy(
    "remat",
    "recompute",
    "A search for the least recomputation whose packed arena fits the budget.",
    _run,
    RematOptions,
)
