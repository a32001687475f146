"""Overhead against budget: the same strategies on one trace at many budgets."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

from planner.core.budget import Budget, BudgetLike
from planner.core.errors import InputError, quote
from planner.core.parallel import run_all
from planner.core.trace import Trace
from planner.formats.files import StrPath
from planner.formats.loading import as_trace
from planner.passes import apply_passes, as_recorded
from planner.passes.checkpointing import checkpoint_every_block
from planner.passes.registry import pass_names
from planner.report import series
from planner.report.evaluation import against_unsplit, run_strategies, summarise, with_bound
from planner.report.outcomes import Sweep
from planner.report.results import Result, TraceReport
from planner.strategies.recompute.floor import scheduler_for, size_unit
from planner.strategies.recompute.joint import JOINT
from planner.strategies.recompute.remat import REMAT
from planner.strategies.registry import Asked, Choice, choose_each
from planner.strategies.solving import make_request
from planner.strategies.strategy import BudgetOn, Request

_DEFAULT_STRATEGIES = ("checkpoint", "dtr", "dtr-online", "remat")
MAX_STEPS = 1000
_CHART_STEPS = 6


def sweep(
    trace: Trace | StrPath,
    strategies: Asked | None = None,
    budgets: Iterable[BudgetLike] | BudgetLike | None = None,
    *,
    steps: int = 10,
    budget_on: BudgetOn = "arena",
    alignment: int | None = None,
    time_limit: float | None = None,
    separate_streams: bool = False,
    link: int | str | None = None,
    host_budget: int | str | None = None,
    passes: Sequence[str] = (),
    bound: bool = False,
    jobs: int | None = None,
    executor: Executor | None = None,
) -> Sweep:
    """Run each strategy at each budget, largest budget first.

    Without `budgets`, there are `steps` of them, from no recomputation down to the least reached.
    The `passes` are applied anew for each budget, since `split` depends on it.
    """
    choices = choose_each(strategies or [*_DEFAULT_STRATEGIES, *["joint"] * (link is not None)])
    if not 2 <= steps <= MAX_STEPS:
        raise InputError(f"a sweep takes from 2 to {MAX_STEPS} steps, not {steps}")
    trace = as_trace(trace)
    if not trace.ops:
        raise InputError(
            f"{quote(trace.name)} has no operators, so nothing can be recomputed; "
            "`planner compare` gives its smallest arena"
        )

    common = make_request(
        apply_passes(trace, passes),
        budget_on=budget_on,
        alignment=alignment,
        time_limit=time_limit,
        separate_streams=separate_streams,
        link=link,
        host_budget=host_budget,
    )
    asked = [budgets] if isinstance(budgets, BudgetLike) else list(budgets or ())
    peak = as_recorded(common.trace).live_bytes
    sizes = {Budget.parse(size).bytes_of(peak) for size in asked or _spread(common, steps)}
    requests = [replace(common, budget=size) for size in sorted(sizes, reverse=True)]
    if "split" in pass_names(passes):
        requests = [replace(r, trace=apply_passes(trace, passes, r.budget)) for r in requests]

    def run_whole(point: TraceReport, whole: Trace) -> TraceReport:
        return _run([replace(point.request, trace=whole)], choices, bound, jobs, executor).points[0]

    points = _run(requests, choices, bound, jobs, executor).points
    return Sweep([against_unsplit(p, trace, passes, partial(run_whole, p)) for p in points])


def overheads_for_chart(
    report: TraceReport, recorded: Trace, jobs: int | None, strategies: Sequence[str] = ()
) -> series.Overheads | None:
    """By default a comparison's recompute strategies, at a few budgets and under its options.

    Checkpointing is predicted for the `recorded` trace, from before any pass.
    """
    names = strategies or [r.strategy for r in report.results if r.role == "recompute"]
    if not names or not report.ops:
        return None
    sizes = sorted(set(_spread(report.request, _CHART_STEPS)), reverse=True)
    requests = [replace(report.request, budget=size) for size in sizes]
    points = _run(requests, choose_each(names), True, jobs, None).points
    blocks = checkpoint_every_block(recorded)
    return series.overheads(points, blocks and (blocks.peak_bytes, blocks.recompute_overhead))


def _run(
    requests: list[Request],
    choices: list[Choice],
    bound: bool,
    jobs: int | None,
    executor: Executor | None,
) -> Sweep:
    results = run_strategies(requests, [choices] * len(requests), jobs, executor)
    for column, choice in enumerate(choices):
        if choice.strategy in (REMAT, JOINT):
            curve = [row[column] for row in results]
            for request, row in zip(requests, results, strict=True):
                row[column] = _cheapest_that_fits(request, row[column], curve)
    points = list(map(summarise, requests, results))
    if bound:
        points = run_all(with_bound, [(p,) for p in points], description="Bounding", jobs=jobs)
    return Sweep(points)


def _spread(request: Request, steps: int) -> list[int]:
    most = request.trace.lower_bound_bytes(size_unit(request))
    saving = most - scheduler_for(request).least_reached()
    return [most - saving * step // (steps - 1) for step in range(steps)]


def _cheapest_that_fits(request: Request, own: Result, curve: list[Result]) -> Result:
    """A plan made for one budget serves any other that it fits, so the curve cannot rise."""

    def fits(result: Result) -> bool:
        counted = result.live_bytes if request.budget_on == "live" else result.peak_bytes
        same_trace = result.plan is not None and result.plan.trace == request.trace.digest
        return same_trace and (counted or 0) <= (request.budget or 0)

    fitting = list(filter(fits, [own, *curve]))
    if not fitting or own.status == "invalid":
        return own
    best = min(fitting, key=lambda result: result.overhead or 0)
    return replace(best, status="ok", reason=None, seconds=own.seconds)
