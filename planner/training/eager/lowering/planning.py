"""Choosing the plan for a recording, by the memory that the process will really hold."""

from dataclasses import dataclass
from functools import partial

from planner.core.budget import Budget
from planner.core.errors import BudgetError
from planner.core.plan import Plan
from planner.core.units import format_bytes
from planner.recording.pytorch.restating import ALIGNMENT
from planner.strategies.recompute.floor import memory_floor
from planner.strategies.registry import choose
from planner.strategies.solving import make_request, solve
from planner.training.eager.capture.recording import Recording
from planner.training.eager.lowering.layout import Layout, plain_use
from planner.training.eager.lowering.program import Program, lower
from planner.training.eager.lowering.step_trace import StepTrace


@dataclass(frozen=True)
class Target:
    name: str
    strategy: str
    budget: Budget | None
    library_bytes: int = 0
    first_peak: int = 0  # what the first plan took; a small last batch need not do with less


def plan_recording(recording: Recording, target: Target) -> Program:
    """Offloading costs a copy in every call, so it is the last resort."""
    describe = partial(
        StepTrace, recording, target.name, target.library_bytes, target.budget is not None
    )
    try:
        return _plan(describe(offloading=False), target)
    except BudgetError as error:
        if not (step_trace := describe(offloading=True)).offloaded:
            raise
        least_without = error.least_bytes
    try:
        return _plan(step_trace, target)
    except BudgetError as error:
        error.least_bytes = min(filter(None, (least_without, error.least_bytes)), default=None)
        raise


def _plan(step_trace: StepTrace, target: Target) -> Program:
    before = plain_use(step_trace)
    recomputes = choose(target.strategy).strategy.role == "recompute"
    trace = step_trace.trace if recomputes else step_trace.arena_trace()
    if target.budget is None:
        layout = _lay_out(step_trace, solve(trace, target.strategy))
        layout.cut_to(before.total())
        return lower(layout, trace, before)

    limit = max(target.budget.bytes_of(before.total()), target.first_peak)
    floor = _floor(step_trace, before.total()) if recomputes else 0
    if recomputes:
        layout = _lay_out(step_trace, _solve_within(step_trace, target.strategy, limit, floor))
    else:
        layout = _lay_out(step_trace, solve(trace, target.strategy))
    if not layout.cut_to(limit) or limit < floor:
        needed = max(layout.total_bytes(), floor)
        excess = f"{format_bytes(needed - limit)} over the budget"
        raise BudgetError(f"{target.strategy} on {target.name}: {excess}", needed)
    return lower(layout, trace, before)


def _lay_out(step_trace: StepTrace, plan: Plan) -> Layout:
    plan.require_recorded_order("planner.optimize")
    return Layout(step_trace, plan)


def _floor(step_trace: StepTrace, plain_bytes: int) -> int:
    """With sizes rounded as a tape's are, so that the two agree on which budgets are possible."""
    return min(memory_floor(make_request(step_trace.trace, alignment=ALIGNMENT)).bytes, plain_bytes)


def _solve_within(step_trace: StepTrace, strategy: str, limit: int, floor: int) -> Plan:
    """Room is kept for the small outputs that a repeat discards, which the trace omits."""
    reserve = step_trace.most_discarded()
    try:
        return solve(step_trace.trace, strategy, max(limit - reserve, 1), budget_on="live")
    except BudgetError as error:
        if error.least_bytes is not None:
            error.least_bytes = max(error.least_bytes + reserve, floor)
        raise
