"""Overhead against budget: the same strategies on one trace at many budgets."""

from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import replace

from planner.core.budget import Budget, BudgetLike
from planner.core.errors import InputError, quote
from planner.core.parallel import run_all
from planner.core.trace import Trace
from planner.formats.files import StrPath
from planner.formats.loading import as_trace
from planner.report.curves import Sweep
from planner.report.evaluation import run_strategies, summarise, with_bound
from planner.report.results import Result
from planner.strategies.recompute.floor import scheduler_for, size_unit
from planner.strategies.recompute.remat import REMAT
from planner.strategies.registry import Asked, choose_each
from planner.strategies.solving import make_request
from planner.strategies.strategy import BudgetOn, Request

_DEFAULT_STRATEGIES = ("checkpoint", "dtr", "dtr-online", "remat")
MAX_STEPS = 1000


def sweep(
    trace: Trace | StrPath,
    strategies: Asked | None = None,
    budgets: Iterable[BudgetLike] | BudgetLike | None = None,
    *,
    steps: int = 10,
    budget_on: BudgetOn = "arena",
    alignment: int | None = None,
    time_limit: float | None = None,
    bound: bool = False,
    jobs: int | None = None,
    executor: Executor | None = None,
) -> Sweep:
    """Run each strategy at each budget, largest budget first.

    Without `budgets`, there are `steps` of them, from no recomputation down to the least reached.
    """
    choices = choose_each(strategies or _DEFAULT_STRATEGIES)
    if not 2 <= steps <= MAX_STEPS:
        raise InputError(f"a sweep takes from 2 to {MAX_STEPS} steps, not {steps}")
    trace = as_trace(trace)
    if not trace.ops:
        raise InputError(
            f"{quote(trace.name)} has no operators, so nothing can be recomputed; "
            "`planner compare` gives its smallest arena"
        )

    common = make_request(trace, budget_on=budget_on, alignment=alignment, time_limit=time_limit)
    asked = [budgets] if isinstance(budgets, BudgetLike) else list(budgets or ())
    sizes = {
        Budget.parse(size).bytes_of(trace.live_bytes) for size in asked or _spread(common, steps)
    }
    requests = [replace(common, budget=size) for size in sorted(sizes, reverse=True)]
    results = run_strategies(requests, [choices] * len(requests), jobs, executor)
    for column, choice in enumerate(choices):
        if choice.strategy is REMAT:
            curve = [row[column] for row in results]
            for request, row in zip(requests, results, strict=True):
                row[column] = _cheapest_that_fits(request, row[column], curve)

    points = list(map(summarise, requests, results))
    if bound:
        work = list(zip(points, requests, strict=True))
        points = run_all(with_bound, work, description="Bounding", jobs=jobs)
    return Sweep(points)


def _spread(request: Request, steps: int) -> list[int]:
    most = request.trace.lower_bound_bytes(size_unit(request))
    saving = most - scheduler_for(request).least_reached()
    return [most - saving * step // (steps - 1) for step in range(steps)]


def _cheapest_that_fits(request: Request, own: Result, curve: list[Result]) -> Result:
    """A plan made for one budget serves any other that it fits, so the curve cannot rise."""

    def fits(result: Result) -> bool:
        counted = result.live_bytes if request.budget_on == "live" else result.peak_bytes
        return counted is not None and counted <= (request.budget or 0)

    fitting = list(filter(fits, [own, *curve]))
    if not fitting or own.status == "invalid":
        return own
    best = min(fitting, key=lambda result: result.recompute_cost or 0)
    return replace(best, status="ok", reason=None, seconds=own.seconds)
