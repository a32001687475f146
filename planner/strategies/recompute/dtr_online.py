"""The run-time eviction policy of the DTR paper (Kirisame et al., 2021)."""

from dataclasses import replace
from enum import IntEnum
from typing import Annotated, Literal, get_args

import msgspec

from planner._native.cancel import stopped_after
from planner.core.columns import Column
from planner.core.errors import BudgetError
from planner.core.units import format_bytes
from planner.strategies.options import Options
from planner.strategies.recompute.fitting import Deadline, fit
from planner.strategies.recompute.floor import explain_miss, moment, scheduler_for
from planner.strategies.strategy import Planned, Request, Strategy

# Both are in the order of their C++ enums.
Heuristic = Literal["full", "eq-class", "local", "msps", "lru", "size", "random"]


class _Outcome(IntEnum):
    DONE = 0
    OUT_OF_MEMORY = 1
    THRASHED = 2


_MAX_COST = 2**61
_SAMPLED = "it had too many tensors to score at every eviction, so it scored a random sample"


class OnlineOptions(Options, frozen=True, kw_only=True):
    heuristic: Heuristic = "eq-class"
    max_overhead: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 1  # 1 is 100%
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0


def _run(request: Request, options: OnlineOptions) -> Planned:
    deadline, scheduler, note = Deadline(request), scheduler_for(request), None
    heuristic = get_args(Heuristic).index(options.heuristic)
    cost_limit = min(int(options.max_overhead * request.trace.cost), _MAX_COST)

    def within(limit: int) -> Column:
        nonlocal note
        try:
            with stopped_after(deadline.seconds_until()):
                outcome, op, sampled, schedule = scheduler.online(
                    limit, heuristic, cost_limit, options.seed
                )
        except TimeoutError:
            raise BudgetError("it reached the time limit before it had a plan") from None
        if outcome == _Outcome.DONE:
            note = _SAMPLED if sampled else note
            return schedule
        failure = "ran out of memory, with nothing left to evict,"
        if outcome == _Outcome.THRASHED:
            failure = f"thrashed, passing {options.max_overhead:.0%} overhead"
        where = f"at {moment(request, op)}, given {format_bytes(limit)}"
        raise BudgetError(f"it {failure} {where}; {explain_miss(request)}")

    planned = fit(request, within)
    return replace(planned, note=note)


DTR_ONLINE = Strategy(
    "dtr-online",
    "recompute",
    "The DTR paper's run-time policy, which evicts without knowing the future.",
    _run,
    OnlineOptions,
)
