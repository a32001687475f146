"""One search over order, recomputation and transfers. docs/algorithms.md describes the method."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from planner._native.recompute import JointScheduler
from planner.core.columns import NONE, Column, column
from planner.core.errors import NotApplicableError
from planner.core.schedule import Schedule, transfers_in
from planner.core.tables import KINDS
from planner.core.units import MAX_BYTES
from planner.passes.splitting.updates import first_of_optimizer
from planner.strategies.placement.pack import pack_schedule
from planner.strategies.recompute.fitting import Deadline, best_of, fit, standing
from planner.strategies.recompute.floor import memory_floor, operand_floor, size_unit, target_bytes
from planner.strategies.recompute.remat import RematOptions, plan_remat
from planner.strategies.strategy import Planned, Request, Strategy

_ADJUSTMENTS = 8
_NEAR_MISS, _LOWER_BUDGETS = 1.05, (0.96, 0.92)  # in times the budget
# Transfers fill the budget at most steps. On a long trace that seldom packs, and trying is slow.
_LONG_TRACE, _ROOM_TO_PACK = 20_000, 0.9995
# An answer that is adjusted to pack can by luck get cheaper, so it is packed if it would win with
# this share of its added time. The share goes by the number of operators, as packing's cost does.
_HOPES = ((300, 0.0), (_LONG_TRACE, 0.95), (math.inf, 1.0))
_REMAT_DONE, _SEARCH_DONE = 0.4, 0.8  # as shares of a time limit


class JointOptions(RematOptions, frozen=True, kw_only=True):
    reorder: bool = True
    recompute: bool = True
    offload: bool = True  # only where the request has a link
    host_sources: bool = True  # only where it may offload


class _Answer(NamedTuple):
    steps: Column
    transfers: Column
    on_host: Column
    live_bytes: int
    added_time: int

    def schedule(self, request: Request) -> Schedule:
        ids = request.trace.buffers.ids
        on_host = tuple(ids[row] for row in self.on_host.tolist())
        return Schedule(self.steps, transfers_in(self.transfers, ids), request.link, on_host)


def joint_scheduler(request: Request, options: JointOptions) -> JointScheduler:
    trace = request.trace
    # Kernels use a library's workspace without listing it, so it must stay.
    movable = (trace.producer == NONE) & (trace.buffers.kind != KINDS.index("workspace"))
    return JointScheduler(
        trace,
        size_unit(request),
        (request.link or 0) if options.offload else 0,
        MAX_BYTES if request.host_budget is None else request.host_budget,
        reorder=options.reorder,
        recompute=options.recompute,
        sources=column(np.flatnonzero(movable & options.host_sources)),
        first_of_optimizer=first_of_optimizer(trace),
    )


def _in_recorded_order(request: Request, options: JointOptions, deadline: Deadline) -> Planned:
    """The search starts from this plan and falls back on it, so it is never worse."""
    if not options.recompute:
        return pack_schedule(deadline.until(_REMAT_DONE))
    shared = request if request.time_limit is None else deadline.until(_REMAT_DONE)
    return plan_remat(shared, RematOptions(effort=options.effort, seed=options.seed))


def _from_lower_budgets(
    deadline: Deadline, options: JointOptions, missed: Planned
) -> list[Planned]:
    """Near a floor, a schedule that barely fails to pack is often a dead end that a search for a
    lower budget avoids. Its plan serves this budget too."""
    request = deadline.until()
    budget = target_bytes(request)
    if not budget < standing(request, missed)[0] <= _NEAR_MISS * budget:
        return []
    quicker = RematOptions(effort=options.effort / len(_LOWER_BUDGETS), seed=options.seed)
    floor, plans = memory_floor(request).bytes, []
    for lower in dict.fromkeys(max(int(share * budget), floor) for share in _LOWER_BUDGETS):
        if lower < budget and not deadline.passed:
            plans.append(plan_remat(replace(deadline.until(_SEARCH_DONE), budget=lower), quicker))
            if standing(request, plans[-1])[0] == budget:
                break
    return plans


def _search(deadline: Deadline, options: JointOptions, start: Planned) -> Planned:
    request = deadline.until()
    budget, scheduler = target_bytes(request), joint_scheduler(request, options)
    seconds = deadline.seconds_until(_SEARCH_DONE) or 0
    found = scheduler.search(budget, start.plan.schedule, options.effort, seconds, options.seed)
    answers = list(map(_Answer._make, found))

    leaves_room = request.budget_on == "arena" and len(request.trace.ops) > _LONG_TRACE
    hope = next(share for ops, share in _HOPES if len(request.trace.ops) <= ops)

    def promise(answer: _Answer, share: float = 1) -> tuple[int, int]:
        return max(answer.live_bytes, budget), request.trace.cost + int(share * answer.added_time)

    @cache
    def within(index: int, limit: int) -> Schedule:
        if limit == budget:
            if not (leaves_room and len(answers[index].transfers)):
                return answers[index].schedule(request)
            limit = int(_ROOM_TO_PACK * budget)
        seconds, seed = deadline.seconds_until() or 0, options.seed + limit
        answer = _Answer(*scheduler.adjust(index, limit, options.effort, seconds, seed))
        return answer.schedule(request)

    best, standard = start, standing(request, start)
    # Of equal answers, the one that most programs can follow comes first.
    for index, answer in sorted(
        enumerate(answers),
        key=lambda pair: (promise(pair[1]), len(pair[1].on_host), len(pair[1].transfers)),
    ):
        if deadline.passed and best is not start:
            break
        if promise(answer, hope) >= standard or within(index, budget).same_as(best.plan.unplaced):
            continue
        with suppress(NotApplicableError):  # its schedule made two fixed offsets clash
            planned = fit(deadline.until(), partial(within, index), 1 + _ADJUSTMENTS)
            if (reached := standing(request, planned)) < standard:
                best, standard = planned, reached
    return best


def _needs_host_sources(request: Request, options: JointOptions) -> bool:
    if not (request.link and options.offload and options.host_sources):
        return False
    least, on_device = (operand_floor(request, leave).bytes for leave in (True, False))
    return least <= target_bytes(request) < on_device


def _best(request: Request, options: JointOptions, deadline: Deadline) -> Planned:
    aimed = deadline.until()
    plans = []
    if _needs_host_sources(aimed, options):  # so remat could only tell by how much it misses
        plans.append(_search(deadline, options, pack_schedule(aimed, effort=0)))
        if standing(aimed, plans[0])[0] == aimed.budget or deadline.passed:
            return plans[0]
    start = _in_recorded_order(request, options, deadline)
    has_freedom = options.reorder or (options.offload and request.link is not None)
    is_free = standing(aimed, start) == (aimed.budget, request.trace.cost)
    if not has_freedom or is_free or deadline.passed:
        return start
    searched = _search(deadline, options, start)
    if options.recompute:
        plans += _from_lower_budgets(deadline, options, start)
    return best_of(aimed, [*plans, searched]) if plans else searched


def _run(request: Request, options: JointOptions) -> Planned:
    deadline = Deadline(request)
    target = deadline.until().budget if request.budget is None else None
    return Planned(_best(request, options, deadline).plan, target_bytes=target)


JOINT = Strategy(
    "joint",
    "recompute",
    "A search over order, recomputation and, given a link, what waits on the host.",
    _run,
    JointOptions,
    reorders=True,
)
