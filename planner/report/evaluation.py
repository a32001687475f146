"""Running strategies over traces, choosing a plan for each and replaying it."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Literal

import numpy as np

from planner.allocators.torch_model import TorchModel
from planner.core.budget import Budget, BudgetLike
from planner.core.errors import NotApplicableError
from planner.core.parallel import run_all
from planner.core.trace import Trace
from planner.core.units import format_bytes
from planner.execution.replay.replaying import Backend, Replay, pick_backend, try_replay
from planner.formats.files import StrPath
from planner.formats.loading import as_trace
from planner.passes.baseline import as_recorded
from planner.report.outcomes import Report
from planner.report.results import Costs, Result, TraceReport
from planner.strategies.passing import without_split
from planner.strategies.recompute.bound import recompute_bound
from planner.strategies.recompute.floor import operand_floor, target_bytes
from planner.strategies.registry import Asked, Choice, choose_each
from planner.strategies.solving import attempt, make_request
from planner.strategies.strategy import BudgetOn, Planned, Request, Simulated

_PLACEMENT = ("naive", "sharing", "first-fit", "greedy-size", "pack")
_REORDERING = ("joint",)
_RECOMPUTE = ("dtr", "dtr-online", "remat", *_REORDERING)


def evaluate(
    traces: Iterable[Trace | StrPath] | Trace | StrPath,
    strategies: Asked | None = None,
    budget: BudgetLike | None = None,
    *,
    budget_on: BudgetOn = "arena",
    alignment: int | None = None,
    capacity: int | str | None = None,
    time_limit: float | None = None,
    separate_streams: bool = False,
    link: int | str | None = None,
    host_budget: int | str | None = None,
    bound: bool = False,
    replay: Backend | Literal["off"] = "auto",
    jobs: int | None = None,
    executor: Executor | None = None,
) -> Report:
    """Compare strategies, by default those that apply to each trace.

    Planning runs on `executor` if one is given, and otherwise on `jobs` threads.
    """
    backend = None if replay == "off" else pick_backend(replay)
    asked = choose_each(strategies or [])
    budget = None if budget is None else Budget.parse(budget)
    requests = [
        make_request(
            as_trace(trace),
            budget,
            budget_on=budget_on,
            alignment=alignment,
            time_limit=time_limit,
            capacity=capacity,
            separate_streams=separate_streams,
            link=link,
            host_budget=host_budget,
        )
        for trace in ([traces] if isinstance(traces, Trace | str | os.PathLike) else traces)
    ]
    choices = [asked or _default_choices(request.trace) for request in requests]
    results = run_strategies(requests, choices, jobs, executor)
    if not asked:
        results = [[r for r in each if r.status != "not-applicable"] or each for each in results]
    # Programs that read saved plans rely on the recorded order, so leaving it must be asked for.
    may_reorder = bool(asked) or link is not None
    reports = [
        summarise(request, each, () if may_reorder else _REORDERING)
        for request, each in zip(requests, results, strict=True)
    ]

    if bound:
        work = [(report,) for report in reports]
        reports = run_all(with_bound, work, description="Bounding", jobs=jobs)
    if backend:
        replays = run_all(
            _replay_chosen,
            [(report, replay) for report in reports],
            description="Replaying",
            jobs=1 if backend == "gpu" else jobs,  # each arena may need the whole device
        )
        reports = [replace(r, replay=outcome) for r, outcome in zip(reports, replays, strict=True)]
    return Report(reports)


def against_unsplit(
    report: TraceReport,
    recorded: Trace,
    passes: Sequence[str],
    run: Callable[[Trace], TraceReport],
) -> TraceReport:
    """The report with the unsplit trace as its baseline, or else `run`'s on that trace, if the
    budget is met only there."""
    whole, budget = without_split(recorded, passes, report.trace), report.budget_bytes
    if whole is None:
        return report
    if report.plan is None and budget is not None:
        floor = operand_floor(replace(report.request, trace=whole), host_sources=True)
        if floor.bytes <= budget and (other := run(whole)).plan is not None:
            return other
    return replace(
        report,
        recorded_reserved_bytes=whole.recorded_reserved_bytes,
        modelled_reserved_bytes=_modelled_reserved_bytes(whole),
    )


def _modelled_reserved_bytes(trace: Trace) -> int | None:
    """What PyTorch's allocator would reserve for a CUDA run whose recording does not say."""
    by_cupy = trace.source.get("recorder") in ("cupy-hook", "tensor-pool")
    if by_cupy or trace.recorded_reserved_bytes is not None or "cuda" not in (trace.device or ""):
        return None
    try:
        model = TorchModel(trace)
    except NotApplicableError:  # recorded under another allocator
        return None
    return model.run(model.own_settings, model.recorded_limits).peak_reserved


def _default_choices(trace: Trace) -> list[Choice]:
    names = [*_PLACEMENT, *(_RECOMPUTE if trace.ops else ())]
    names += ["torch"] if trace.history else []
    return choose_each(names)


def run_strategies(
    requests: list[Request],
    choices: list[list[Choice]],
    jobs: int | None,
    executor: Executor | None,
) -> list[list[Result]]:
    work = {
        (i, choice.text): (request, choice)
        for i, request in enumerate(requests)
        for choice in choices[i]
    }
    done: dict[tuple[int, str], Result] = {}
    # A user's function stays in the calling thread: it may not be thread-safe, and only there does
    # Ctrl-C reach it.
    for built_in, threads in [(True, jobs), (False, 1)]:
        keys = [key for key, (_, choice) in work.items() if choice.strategy.built_in == built_in]
        # Longest first, so that no core idles at the end.
        keys.sort(key=lambda key: _expected_work(*work[key]), reverse=True)
        arguments = [work[key] for key in keys]
        results = run_all(_run, arguments, description="Planning", jobs=threads, executor=executor)
        done.update(zip(keys, results, strict=True))
    return [[done[i, choice.text] for choice in each] for i, each in enumerate(choices)]


def _expected_work(request: Request, choice: Choice) -> tuple[bool, bool, int]:
    """A strategy that reorders waits for remat's result, so it starts after remat."""
    searches = choice.strategy.role == "recompute"
    return searches, not choice.strategy.reorders, len(request.trace.buffers)


def _run(request: Request, choice: Choice) -> Result:
    tried = attempt(request, choice)
    result = Result(
        strategy=choice.text,
        role=choice.strategy.role,
        status=tried.status,
        reason=tried.reason,
        seconds=tried.seconds,
    )
    answer, figures = tried.answer, tried.figures
    if isinstance(answer, Simulated):
        return replace(
            result,
            peak_bytes=answer.reserved_bytes,
            live_bytes=answer.live_bytes,
            recompute_cost=0,
            recompute_overhead=0.0,
            recomputed_ops=0,
            stall_cost=0,
            host_bytes=0,
            overhead=_overhead(0, request.trace),
            reproduced=answer.reproduced,
            note=answer.note,
        )
    if isinstance(answer, Planned) and figures:
        return replace(
            result,
            **vars(figures),
            recompute_overhead=_share_of_cost(figures.recompute_cost, request.trace),
            overhead=_overhead(figures.recompute_cost + figures.stall_cost, request.trace),
            target_bytes=answer.target_bytes,
            optimal=answer.optimal,
            note=answer.note,
            plan=answer.plan,
        )
    return result


def _share_of_cost(cost: int, trace: Trace) -> float:
    return cost / trace.cost if trace.cost else 0.0


def _overhead(added: int, trace: Trace) -> float:
    """With what a split adds, as a share of the step before it."""
    recorded = as_recorded(trace).cost
    return (trace.cost + added - recorded) / recorded if recorded else 0.0


def _choose_plan(results: Iterable[Result], has_budget: bool) -> Result | None:
    """The cheapest that fits, then the smallest. Without a budget, the cheapest is a free one."""

    def rank(result: Result) -> tuple[object, ...]:
        added = (result.recompute_cost or 0) + (result.stall_cost or 0)
        is_free = not (result.recomputed_ops or result.stall_cost)
        version = result.plan and result.plan.version
        return (
            added * has_budget,
            not is_free,
            result.peak_bytes,
            version,
            result.strategy != "pack",
        )

    fitting = [result for result in results if result.status == "ok" and result.plan]
    return min(fitting, key=rank, default=None)


def _passed_over(chosen: Result | None, best: Result | None) -> Iterator[str]:
    """What the best plan would save, where it is not chosen."""
    if best is None or best is chosen:
        return
    gain = f"fit, with {best.overhead:.1%} overhead"
    if chosen and (chosen.overhead or 0) > (best.overhead or 0):
        gain = f"lower the overhead from {chosen.overhead:.1%} to {best.overhead:.1%}"
    elif chosen:
        gain = f"save {format_bytes((chosen.peak_bytes or 0) - (best.peak_bytes or 0))}"
    yield (
        f"{best.strategy} would {gain}; it may reorder operators, so it is chosen only with "
        f"-s {best.strategy} or --link"
    )


def _costs(trace: Trace) -> Costs | None:
    source = trace.source
    if not trace.ops or source.get("costs") not in ("measured", "estimated"):
        return None
    if source["costs"] == "estimated":
        return "estimated"
    # Events around each call time its launch as well as its kernels.
    by_events = str(source.get("recorder")).startswith("planner.") and "timing" not in source
    on_gpu = (trace.device or "").startswith("cuda")
    return "measured-with-launch" if by_events and on_gpu else "measured"


def summarise(
    request: Request, results: list[Result], shown_only: Collection[str] = ()
) -> TraceReport:
    """The strategies in `shown_only` are not chosen."""
    trace, has_budget = request.trace, request.budget is not None
    chosen = _choose_plan((r for r in results if r.strategy not in shown_only), has_budget)
    recorded = as_recorded(trace)
    is_split = recorded != (trace.live_bytes, trace.cost)
    card = trace.source.get("cost_model")
    return TraceReport(
        path=trace.path,
        name=trace.name,
        device=trace.device,
        buffers=len(trace.buffers),
        ops=len(trace.ops),
        cost=trace.cost,
        costs=_costs(trace),
        cost_model=card if isinstance(card, str) else None,
        unsplit_cost=recorded.cost if is_split else None,
        unsplit_live_bytes=recorded.live_bytes if is_split else None,
        alignment=request.alignment,
        live_bytes=trace.live_bytes,
        lower_bound_bytes=trace.lower_bound_bytes(request.alignment),
        recorded_reserved_bytes=trace.recorded_reserved_bytes,
        modelled_reserved_bytes=None if is_split else _modelled_reserved_bytes(trace),
        budget_bytes=request.budget,
        budget_on=request.budget_on,
        chosen=None if chosen is None else chosen.strategy,
        notes=[
            *trace.notes,
            *_stream_notes(request),
            *_passed_over(chosen, _choose_plan(results, has_budget)),
        ],
        results=results,
        request=request,
    )


def _stream_notes(request: Request) -> list[str]:
    buffers = request.trace.buffers
    stream = buffers.stream[buffers.view_of < 0]
    if request.separate_streams or (stream == stream[:1]).all():
        return []
    return [
        f"its buffers are on {len(np.unique(stream))} streams, and a static plan assumes the "
        "recorded order of events; --separate-streams keeps each stream's memory apart"
    ]


def with_bound(report: TraceReport) -> TraceReport:
    request = report.request
    if not request.trace.ops:
        return replace(
            report, notes=[*report.notes, "it has no operators, so no bound on overhead"]
        )
    cost = recompute_bound(replace(request, budget=target_bytes(request)))
    if cost is None:
        note = "the bound proves that no plan fits in the recorded order without offloading"
        return replace(report, notes=[*report.notes, note])
    return replace(report, bound_cost=cost, bound_overhead=_overhead(cost, request.trace))


def _replay_chosen(report: TraceReport, backend: Backend) -> Replay | None:
    return None if report.plan is None else try_replay(report.trace, report.plan, backend)
