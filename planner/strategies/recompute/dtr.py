"""MegEngine's static eviction pass, with its threshold tightened until the plan fits."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import msgspec
import numpy as np

from planner._native import eviction
from planner._native.cancel import stopped_after
from planner.core.columns import NONE, Column
from planner.core.trace import Trace
from planner.core.units import format_bytes
from planner.strategies.options import ByteCount, Options
from planner.strategies.placement.pack import pack_schedule
from planner.strategies.recompute.fitting import Deadline, fit, live_bytes
from planner.strategies.recompute.floor import memory_floor, size_unit
from planner.strategies.strategy import Planned, Request, Strategy

Factor = Annotated[float, msgspec.Meta(ge=0, le=100)]

_MEGENGINE_MINIMUM = 2**20
_TIGHTENING = (1, 0.995, 0.99, 0.98, 0.965, 0.95, 0.925, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5)
_MAX_STEPS_PER_OP = 4  # past this the pass is thrashing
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
    """One run of the pass. None if it thrashes, or reaches the time limit."""
    trace, minimum = request.trace, options.evictee_minimum_size
    with suppress(TimeoutError), stopped_after(request.time_limit):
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
    return None


def _tighten(request: Request, options: DtrOptions) -> Planned:
    deadline, floor = Deadline(request), memory_floor(request).bytes

    def within(limit: int) -> Column:
        """Ever tighter, because the pass may overshoot its threshold."""
        highest = options.eviction_threshold
        first = max(limit, floor) + 1 if highest is None else min(limit + 1, highest)
        smallest, thrashed = request.trace.recorded_schedule, 0
        for share in _TIGHTENING:
            schedule = evict(deadline.until(), options, int(first * share))
            if schedule is None:
                thrashed += 1
            elif live_bytes(request, schedule) <= limit:
                return schedule
            else:
                smallest = min(smallest, schedule, key=partial(live_bytes, request))
            if thrashed == 2 or deadline.passed:
                break
        return smallest

    return fit(request, within)


def plan_evictions(request: Request, options: DtrOptions) -> Planned:
    threshold, note = options.eviction_threshold, None
    if request.budget is not None or threshold is None:
        planned = _tighten(request, options)
    else:
        schedule = evict(request, options, threshold)
        if schedule is None:
            cause = "thrashed" if request.time_limit is None else "thrashed or ran out of time"
            note = f"it {cause} at this threshold, so nothing is evicted"
        planned = Planned(pack_schedule(request, schedule).plan, target_bytes=threshold)

    minimum = options.evictee_minimum_size
    if minimum and _output_sizes(request.trace).max(initial=0) < minimum:
        note = f"nothing can be evicted: every tensor is below {format_bytes(minimum)}"
    return replace(planned, note=note)


DTR = Strategy(
    "dtr",
    "recompute",
    "MegEngine's eviction pass, tightened until the packed arena fits.",
    plan_evictions,
    DtrOptions,
)
