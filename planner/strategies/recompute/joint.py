"""One search over order, recomputation and transfers. docs/joint.md describes the method."""

from contextlib import suppress

from planner._native.recompute import JointScheduler
from planner.core.columns import Column
from planner.core.errors import NotApplicableError
from planner.core.schedule import Schedule, transfers_in
from planner.core.units import MAX_BYTES
from planner.strategies.placement.pack import pack_schedule
from planner.strategies.recompute.fitting import Deadline, best_of, fit, standing
from planner.strategies.recompute.floor import size_unit, target_bytes
from planner.strategies.recompute.remat import RematOptions, plan_remat
from planner.strategies.strategy import Planned, Request, Strategy

_ADJUSTMENTS = 8
_REMAT_DONE, _SEARCH_DONE = 0.4, 0.8  # as shares of a time limit


class JointOptions(RematOptions, frozen=True, kw_only=True):
    reorder: bool = True
    recompute: bool = True
    offload: bool = True  # only where the request has a link
    host_sources: bool = True  # weights and other sources may live on the host; needs a link too


def joint_scheduler(request: Request, options: JointOptions) -> JointScheduler:
    return JointScheduler(
        request.trace,
        size_unit(request),
        options.reorder,
        options.recompute,
        (request.link or 0) if options.offload else 0,
        MAX_BYTES if request.host_budget is None else request.host_budget,
    )


def _in_recorded_order(request: Request, options: JointOptions, deadline: Deadline) -> Planned:
    """The search starts from this plan and falls back on it, so it is never worse."""
    if not options.recompute:
        return pack_schedule(deadline.until(_REMAT_DONE))
    shared = request if request.time_limit is None else deadline.until(_REMAT_DONE)
    return plan_remat(shared, RematOptions(effort=options.effort, seed=options.seed))


def _search(deadline: Deadline, options: JointOptions, start: Planned) -> list[Planned]:
    request = deadline.until()
    budget, scheduler = target_bytes(request), joint_scheduler(request, options)

    def as_schedule(steps: Column, transfers: Column) -> Schedule:
        return Schedule(steps, transfers_in(transfers, request.trace.buffers.ids), request.link)

    seconds = deadline.seconds_until(_SEARCH_DONE) or 0
    steps = start.plan.schedule
    best = as_schedule(*scheduler.search(budget, steps, options.effort, seconds, options.seed))
    if best.same_as(start.plan.unplaced):
        return []

    def within(limit: int) -> Schedule:
        if limit == budget:
            return best
        seconds = deadline.seconds_until() or 0
        return as_schedule(*scheduler.adjust(limit, options.effort, seconds, options.seed + limit))

    return [fit(deadline.until(), within, 1 + _ADJUSTMENTS)]


def _run(request: Request, options: JointOptions) -> Planned:
    deadline = Deadline(request)
    aimed = deadline.until()
    plans = [_in_recorded_order(request, options, deadline)]
    has_freedom = options.reorder or (options.offload and request.link is not None)
    is_free = standing(aimed, plans[0]) == (aimed.budget, request.trace.cost)
    if has_freedom and not is_free and not deadline.passed:
        with suppress(NotApplicableError):  # its schedule made two fixed offsets clash
            plans += _search(deadline, options, plans[0])
    target = aimed.budget if request.budget is None else None
    return Planned(best_of(aimed, plans).plan, target_bytes=target)


JOINT = Strategy(
    "joint",
    "recompute",
    "A search over order, recomputation and, given a link, offloading to the host.",
    _run,
    JointOptions,
    reorders=True,
)
