"""Running one strategy on one trace, and judging what it returns."""

import time
from dataclasses import dataclass, replace
from typing import Literal, get_args

from planner.core.budget import Budget, BudgetLike
from planner.core.checks import check_alignment
from planner.core.errors import (
    BudgetError,
    InputError,
    InvalidPlanError,
    NotApplicableError,
    quote,
    suggest,
)
from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.core.units import format_bytes, parse_bytes
from planner.core.verify import Figures, verify
from planner.formats.files import StrPath
from planner.formats.loading import as_trace
from planner.strategies.custom import Function
from planner.strategies.recompute.floor import explain_miss
from planner.strategies.registry import Choice, choose
from planner.strategies.strategy import BudgetOn, Planned, Request, Simulated

Status = Literal["ok", "over-budget", "no-plan", "not-applicable", "invalid"]


@dataclass(frozen=True)
class Attempt:
    """`figures` is present exactly when `answer` holds a plan that the verifier passed."""

    status: Status
    seconds: float
    reason: str | None = None
    answer: Planned | Simulated | None = None
    figures: Figures | None = None


def make_request(
    trace: Trace,
    budget: BudgetLike | None = None,
    *,
    budget_on: BudgetOn = "arena",
    alignment: int | None = None,
    time_limit: float | None = None,
    capacity: int | str | None = None,
    separate_streams: bool = False,
) -> Request:
    if budget_on not in get_args(BudgetOn):
        hint = suggest(str(budget_on), get_args(BudgetOn))
        raise InputError(f"a budget cannot be on {quote(budget_on)}; {hint}")
    if time_limit is not None and not 0 < time_limit < 1e9:
        raise InputError(f"the time limit must be a positive number of seconds, not {time_limit}")
    alignment = trace.alignment if alignment is None else alignment
    check_alignment(alignment)
    return Request(
        trace,
        int(alignment),
        None if budget is None else Budget.parse(budget).bytes_of(trace.live_bytes),
        budget_on,
        time_limit,
        None if capacity is None else parse_bytes(capacity),
        separate_streams,
    )


def attempt(request: Request, choice: Choice) -> Attempt:
    """Run the strategy and verify its plan. Whatever it does wrong becomes a status."""
    _ = request.trace.digest  # every plan carries it, so the first strategy should not pay for it
    began = time.perf_counter()
    try:
        if choice.strategy.role == "recompute" and not request.trace.ops:
            raise NotApplicableError("the trace has no operators to recompute")
        answer = choice.strategy.run(request, choice.options)
    except NotApplicableError as error:
        return Attempt("not-applicable", time.perf_counter() - began, str(error))
    except BudgetError as error:
        return Attempt("no-plan", time.perf_counter() - began, str(error))
    except InvalidPlanError as error:
        return Attempt("invalid", time.perf_counter() - began, str(error))
    seconds = time.perf_counter() - began

    if isinstance(answer, Simulated):
        reason = answer.failure
        if not reason and request.budget is not None:
            counted = answer.live_bytes if request.budget_on == "live" else answer.reserved_bytes
            reason = _excess(counted, request.budget)
        return Attempt("over-budget" if reason else "ok", seconds, reason, answer)

    answer = replace(answer, plan=replace(answer.plan, strategy=choice.text))
    try:
        figures = verify(request.trace, answer.plan)
    except InvalidPlanError as error:
        return Attempt("invalid", seconds, str(error))
    reason = None
    if request.budget is not None:
        counted = figures.live_bytes if request.budget_on == "live" else figures.peak_bytes
        reason = _excess(counted, request.budget)
        if reason and choice.strategy.role == "recompute":
            reason = f"{reason}; {explain_miss(request)}"
    return Attempt("over-budget" if reason else "ok", seconds, reason, answer, figures)


def _excess(needed: int, budget: int) -> str | None:
    if needed <= budget:
        return None
    return f"reached {format_bytes(needed)}, {format_bytes(needed - budget)} over the budget"


def solve(
    trace: Trace | StrPath,
    strategy: str | Function | None = None,
    budget: BudgetLike | None = None,
    *,
    budget_on: BudgetOn = "arena",
    alignment: int | None = None,
    time_limit: float | None = None,
    separate_streams: bool = False,
) -> Plan:
    """A verified plan that fits the budget. `strategy` is `NAME[:key=value,...]` or a function.

    The default is `pack`, or `remat` where there is a budget and there are operators.
    """
    trace = as_trace(trace)
    choice = choose(strategy or ("remat" if budget is not None and trace.ops else "pack"))
    if choice.strategy.role == "allocator":
        raise InputError(f"{choice.strategy.name} is an allocator model, which makes no plan")
    request = make_request(
        trace,
        budget,
        budget_on=budget_on,
        alignment=alignment,
        time_limit=time_limit,
        separate_streams=separate_streams,
    )
    result = attempt(request, choice)
    if result.status == "ok" and isinstance(result.answer, Planned):
        return result.answer.plan
    errors = {"not-applicable": NotApplicableError, "invalid": InvalidPlanError}
    raise errors.get(result.status, BudgetError)(f"{choice.text} on {trace.name}: {result.reason}")
