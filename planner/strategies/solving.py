"""Running one strategy on one trace, and judging what it returns."""

import re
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
from planner.passes.baseline import as_recorded
from planner.strategies.custom import Function
from planner.strategies.recompute.floor import explain_miss
from planner.strategies.registry import Choice, choose
from planner.strategies.reuse import planning_clock
from planner.strategies.strategy import BudgetOn, Planned, Request, Simulated

Status = Literal["ok", "over-budget", "no-plan", "not-applicable", "invalid"]

_CONFIRMATIONS = 8  # the first nearly always succeeds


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
    link: int | str | None = None,
    host_budget: int | str | None = None,
) -> Request:
    if budget_on not in get_args(BudgetOn):
        hint = suggest(str(budget_on), get_args(BudgetOn))
        raise InputError(f"a budget cannot be on {quote(budget_on)}; {hint}")
    if time_limit is not None and not 0 < time_limit < 1e9:
        raise InputError(f"the time limit must be a positive number of seconds, not {time_limit}")
    if host_budget is not None and link is None:
        raise InputError("a host budget limits offloading, so it needs a link speed too")
    alignment = trace.alignment if alignment is None else alignment
    check_alignment(alignment)
    return Request(
        trace,
        int(alignment),
        None if budget is None else Budget.parse(budget).bytes_of(as_recorded(trace).live_bytes),
        budget_on,
        time_limit,
        None if capacity is None else parse_bytes(capacity),
        separate_streams,
        None if link is None else parse_link(link),
        None if host_budget is None else parse_bytes(host_budget),
    )


def parse_link(speed: int | str) -> int:
    """Read `25GB/s`, or a number of bytes a second."""
    text = str(speed).strip()
    hint = "write it in bytes a second, like 25GB/s"
    if re.search(r"[KMGT]b(/s|ps)$", text):
        raise InputError(f"the link speed {quote(speed)} seems to count bits: {hint}")
    try:
        rate = parse_bytes(re.sub(r"(?i)\s*(/\s*s|ps)$", "", text))
    except InputError:
        rate = 0
    if not rate:
        raise InputError(f"{quote(speed)} is not a link speed: {hint}")
    return rate


def attempt(request: Request, choice: Choice) -> Attempt:
    """Run the strategy and verify its plan. Whatever it does wrong becomes a status."""
    _ = request.trace.digest  # every plan carries it, so the first strategy should not pay for it
    began = planning_clock()
    try:
        if choice.strategy.role == "recompute" and not request.trace.ops:
            raise NotApplicableError("the trace has no operators to recompute")
        answer = choice.strategy.run(request, choice.options)
    except NotApplicableError as error:
        return Attempt("not-applicable", planning_clock() - began, str(error))
    except BudgetError as error:
        return Attempt("no-plan", planning_clock() - began, str(error))
    except InvalidPlanError as error:
        return Attempt("invalid", planning_clock() - began, str(error))
    seconds = planning_clock() - began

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
        reason = _excess(_counted(request, figures), request.budget)
        if reason and choice.strategy.role == "recompute":
            reason = f"{reason}; {explain_miss(request, choice.strategy.reorders)}"
    if request.host_budget is not None and (
        excess := _excess(figures.host_bytes, request.host_budget)
    ):
        reason = reason or f"on the host it {excess}"
    return Attempt("over-budget" if reason else "ok", seconds, reason, answer, figures)


def _counted(request: Request, figures: Figures) -> int:
    return figures.live_bytes if request.budget_on == "live" else figures.peak_bytes


def _least_budget_met(request: Request, choice: Choice, missed: Attempt) -> int | None:
    """What a missed attempt reached, raised until the strategy meets it when asked for it."""
    for _ in range(_CONFIRMATIONS):
        if missed.figures is None:
            break
        least = _counted(request, missed.figures)
        if request.time_limit is not None:  # the time is spent, and no run would repeat anyway
            return least
        missed = attempt(replace(request, budget=least), choice)
        if missed.status == "ok":
            return least
    return None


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
    link: int | str | None = None,
    host_budget: int | str | None = None,
) -> Plan:
    """A verified plan that fits the budget. `strategy` is `NAME[:key=value,...]` or a function.

    The default is `pack`, or `remat` where there is a budget and there are operators.
    With a `link` speed such as `25GB/s` it is `joint`, which may then offload to the host.
    """
    trace = as_trace(trace)
    recomputing = "remat" if link is None else "joint"
    choice = choose(strategy or (recomputing if budget is not None and trace.ops else "pack"))
    if choice.strategy.role == "allocator":
        raise InputError(f"{choice.strategy.name} is an allocator model, which makes no plan")
    request = make_request(
        trace,
        budget,
        budget_on=budget_on,
        alignment=alignment,
        time_limit=time_limit,
        separate_streams=separate_streams,
        link=link,
        host_budget=host_budget,
    )
    result = attempt(request, choice)
    if result.status == "ok" and isinstance(result.answer, Planned):
        return result.answer.plan
    message = f"{choice.text} on {trace.name}: {result.reason}"
    if result.status == "not-applicable":
        raise NotApplicableError(message)
    if result.status == "invalid":
        raise InvalidPlanError(message)
    raise BudgetError(message, _least_budget_met(request, choice, result))
