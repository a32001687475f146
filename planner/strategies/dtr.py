"""MegEngine's static eviction pass, with its threshold tightened until the plan fits."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal

import msgspec
import numpy as np

from planner._native import eviction, lifetimes
from planner.core.columns import NONE, Column
from planner.core.trace import Trace
from planner.core.units import format_bytes
from planner.strategies.floor import size_unit, target_bytes
from planner.strategies.options import ByteCount, Options
from planner.strategies.pack import pack_schedule
from planner.strategies.strategy import Planned, Request, Strategy

Factor = Annotated[float, msgspec.Meta(ge=0, le=100)]

_MEGENGINE_MINIMUM = 2**20
_TIGHTENING = (1, 0.995, 0.99, 0.98, 0.965, 0.95, 0.925, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5)
_MAX_STEPS_PER_OP = 20  # past this the pass is thrashing
_SPARE_STEPS = 1000


class DtrOptions(Options, frozen=True, kw_only=True):
    eviction_threshold: ByteCount | None = None
    evictee_minimum_size: ByteCount | None = None
    recomp_memory_factor: Factor = 1
    recomp_time_factor: Factor = 1
    cost: Literal["measured", "bytes"] = "measured"


def _output_sizes(trace: Trace) -> Column:
    return np.sort(trace.buffers.size[trace.producer != NONE])


def _default_minimum(trace: Trace) -> int:
    """MegEngine's 1 MiB, lowered where that would exempt over a tenth of the output bytes."""
    sizes = _output_sizes(trace)
    if not sizes.any():
        return _MEGENGINE_MINIMUM
    below = np.cumsum(sizes)
    return min(_MEGENGINE_MINIMUM, int(sizes[np.searchsorted(below, below[-1] // 10, "right")]))


def evict(request: Request, options: DtrOptions, threshold: int) -> Column | None:
    """One run of the pass. None if it thrashes."""
    trace, minimum = request.trace, options.evictee_minimum_size
    schedule = eviction.schedule(
        trace,
        threshold=threshold,
        minimum_size=_default_minimum(trace) if minimum is None else minimum,
        unit=size_unit(request),
        max_steps=_MAX_STEPS_PER_OP * len(trace.ops) + _SPARE_STEPS,
        memory_factor=options.recomp_memory_factor,
        time_factor=options.recomp_time_factor,
        time_from_bytes=options.cost == "bytes" or trace.cost == 0,
    )
    return schedule if len(schedule) else None


def _schedules(request: Request, options: DtrOptions, first_threshold: int) -> Iterator[Column]:
    """Ever tighter, because the pass ignores fragmentation and may overshoot its threshold."""
    began, thrashed = time.monotonic(), 0
    for share in _TIGHTENING:
        schedule = evict(request, options, int(first_threshold * share))
        thrashed += schedule is None
        if schedule is not None:
            yield schedule
        if thrashed == 2 or time.monotonic() - began > (request.time_limit or np.inf):
            return


def _tighten(request: Request, options: DtrOptions, budget: int) -> Planned:
    trace, unit = request.trace, size_unit(request)

    def live(schedule: Column) -> int:
        return lifetimes.peak(trace, schedule, unit, False) + trace.external_bytes(unit)

    threshold = options.eviction_threshold
    smallest = trace.recorded_schedule
    too_large: list[Planned] = []
    for schedule in _schedules(request, options, budget + 1 if threshold is None else threshold):
        if live(schedule) > budget:
            smallest = min(smallest, schedule, key=live)
        elif not any(np.array_equal(schedule, tried.plan.schedule) for tried in too_large):
            packed = pack_schedule(request, schedule)
            if request.budget_on == "live" or packed.plan.peak_bytes <= budget:
                return packed
            too_large.append(packed)
    best = min(too_large, key=lambda tried: tried.plan.peak_bytes, default=None)
    return best or pack_schedule(request, smallest)


def _run(request: Request, options: DtrOptions) -> Planned:
    target, note = None, None
    if request.budget is not None:
        packed = _tighten(request, options, request.budget)
    elif options.eviction_threshold is None:
        target = target_bytes(request)
        packed = _tighten(replace(request, budget=target), options, target)
    else:
        target = options.eviction_threshold
        schedule = evict(request, options, target)
        note = "it thrashed at this threshold, so nothing is evicted" if schedule is None else None
        packed = pack_schedule(request, schedule)

    minimum = options.evictee_minimum_size
    if minimum and _output_sizes(request.trace).max(initial=0) < minimum:
        note = f"nothing can be evicted: every tensor is below {format_bytes(minimum)}"
    return Planned(packed.plan, target_bytes=target, note=note)


DTR = Strategy(
    "dtr",
    "recompute",
    "MegEngine's eviction pass, tightened until the packed arena fits.",
    _run,
    DtrOptions,
)
