"""PyTorch's caching allocator, run on a trace as it was recorded or as it might have been."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from planner.allocators.reproduction import Replayer, Reproduction
from planner.allocators.settings import UNLIMITED, Settings, split_items
from planner.allocators.workload import (
    Detail,
    Kind,
    Limits,
    Outcome,
    Ties,
    Workload,
    history_of,
    workload_of,
)
from planner.core.columns import NONE, Column, column, constant
from planner.core.errors import InputError, NotApplicableError
from planner.core.history import Action, Events, History
from planner.core.trace import Trace
from planner.core.units import round_up
from planner.formats.pytorch.profiler_trace import failed_requests

_SEGMENT_UNIT = 2 * 2**20
_CLEANUP_ALLOCATIONS = 16  # a program that makes more after a failed request has got over it


class TorchModel:
    def __init__(self, trace: Trace, ties: Ties | None = None) -> None:
        self.trace, self.history, self._ties = trace, history_of(trace), ties
        self.workload = workload_of(trace)
        self.own_settings = _recorded_settings(self.history) if self.history else Settings()
        self._prepared: dict[int | None, Workload] = {}

    @cached_property
    def reproduction(self) -> Reproduction | None:
        if self.history is None:
            return None
        replayer = Replayer(self.trace.buffers, self.history, self.own_settings, self.workload)
        return replayer.reproduce(self._ties)

    @property
    def ties(self) -> Ties:
        return self.reproduction.ties if self.reproduction else self._ties or "address"

    @cached_property
    def load(self) -> Column:
        """The bytes in use after each step of the workload's order."""
        order = self.workload.order
        change = self.workload.requests.size[np.maximum(order, ~order)]
        return column(np.cumsum(np.negative(change, out=change, where=order < 0), out=change))

    @cached_property
    def earlier_blocks(self) -> int:
        return int((self.trace.buffers.start == 0).sum()) if self.history else 0

    @property
    def starts_warm(self) -> bool:
        return self.history is not None and len(self.history.initial_segments.size) > 0

    @cached_property
    def failures(self) -> Events:
        """The requests that failed in the recorded run."""
        if self.history:
            return self.history.events.of(Action.oom)
        failed = failed_requests(self.trace)
        zero, none = constant(0, len(failed)), constant(NONE, len(failed))
        time, size = column([f.time for f in failed]), column([f.size_bytes for f in failed])
        action = constant(Action.oom, len(failed))
        return Events(time, action, zero, size, zero, zero, none, none, zero)

    @cached_property
    def fatal_failure(self) -> int | None:
        """The time of the failed request that ended the recorded run."""
        if not len(times := self.failures.time):
            return None
        afterwards = (self.trace.buffers.start > times[-1]).sum()
        return int(times[-1]) if afterwards <= _CLEANUP_ALLOCATIONS else None

    @cached_property
    def recorded_limits(self) -> Limits:
        """The least room that the run can have had, if it ever ran short."""
        if self.history is None:
            recorded = self.trace.recorded_reserved_bytes
            return Limits(capacity=recorded) if recorded and len(self.failures.time) else Limits()
        events, reserved = self.history.events, self.history.reserved
        failed, peak = events.action == Action.oom, int(reserved.max())
        if not failed.any():
            short = events.forced.any() and not self.own_settings.garbage_collection_threshold
            return Limits(capacity=peak) if short else Limits()
        # A request that the device had room for was refused by a memory fraction.
        needed = np.maximum(events.size, self.own_settings.large_segment_size_mb << 20)
        if (failed & (events.device_free >= needed + _SEGMENT_UNIT)).any():
            return Limits(allowed=peak)
        at_last_failure = (reserved[1:] + events.device_free)[failed][-1]
        return Limits(capacity=max(peak, int(at_last_failure)))

    @cached_property
    def most_limits(self) -> Limits:
        """The most room that the run can have had: with more, a refused request would have fit."""
        least = self.recorded_limits
        if min(least) == UNLIMITED:
            return least
        if self.history and len(self.failures.time) and least.capacity != UNLIMITED:
            return least  # the driver said what it had left
        segment = self.own_settings.large_segment_size_mb << 20
        asked = (held + round_up(max(n, segment), _SEGMENT_UNIT) for held, n in self._refusals())
        most = min(asked, default=0) - 1
        if isinstance(device := self.trace.source.get("device_bytes"), int):
            most = min(most, device)
        return Limits(*(limit if limit == UNLIMITED else max(limit, most) for limit in least))

    def _refusals(self) -> Iterable[tuple[int, int]]:
        """What was reserved, and the size of the request, each time that one did not fit."""
        if self.history is None:
            return [(each.reserved_bytes, each.size_bytes) for each in failed_requests(self.trace)]
        if len(times := self.failures.time):
            return zip(
                self.history.reserved_at(times).tolist(), self.failures.size.tolist(), strict=True
            )
        # The cache was emptied for the request that comes next.
        events, buffers = self.history.events, self.trace.buffers
        order, forced = np.argsort(buffers.start), np.flatnonzero(events.forced)
        places, first = np.unique(buffers.start[order].searchsorted(events.time[forced]), True)
        held = self.history.reserved[forced[first]].tolist()
        return zip(held, buffers.size[order[places[places < len(order)]]].tolist(), strict=False)

    def run(
        self,
        settings: Settings,
        limits: Limits,
        *,
        failure: int | None = None,
        keep_start: bool = False,
        detail: Detail = Detail.totals,
        ties: Ties | None = None,
    ) -> Outcome:
        """A what-if. The recorded request that failed at time `failure` has to be served.

        Blocks from before the recording go into an empty cache, unless `keep_start` is set.
        """
        workload = self._what_if_workload(failure)
        if keep_start and self.reproduction:
            workload = replace(workload, seed=self.reproduction.seed)
        return workload.run_torch(settings, ties or self.ties, limits, detail)

    def _what_if_workload(self, failure: int | None) -> Workload:
        """Calls to empty_cache remain. Releases under pressure are left to the model."""
        if self.history is None:
            # A profiler's failure comes after the event of its time, and a command before.
            failed = self.failures.where(self.failures.time == failure)
            kinds = constant(Kind.try_request, len(failed.time))
            return self.workload.obeying(failed._replace(time=failed.time + 1), kinds)
        if failure not in self._prepared:
            events = self.history.events.of(Action.segment_free, Action.segment_unmap, Action.oom)
            failed = events.action == Action.oom
            # The model cannot tell when a private pool is no longer referenced.
            events = events.where(failed | (events.forced == 0) | (events.pool != 0))
            kinds = np.where(events.time == failure, Kind.try_request, Kind.empty_pool)
            self._prepared[failure] = self.workload.obeying(events, kinds)
        return self._prepared[failure]

    @property
    def ignores_expandable(self) -> bool:
        """Whether the run asked for expandable segments and did not get them."""
        asked = split_items(self.history.settings if self.history else "")
        return (
            asked.get("expandable_segments") == "True" and not self.own_settings.expandable_segments
        )

    @property
    def capture_assumption(self) -> str | None:
        if not self.workload.caches.pool.any():
            return None
        return (
            "a private pool is taken for a graph capture, during which the cache is not emptied; "
            "with a MemPool the run may fit in less"
        )

    @property
    def start_assumption(self) -> str | None:
        if not self.earlier_blocks:
            return None
        return (
            f"the recording starts mid-run, so a what-if assumes that the {self.earlier_blocks:,} "
            "earlier blocks were allocated back to back in an empty cache"
        )


def limits_for(settings: Settings, capacity: int | None) -> Limits:
    """Garbage collection needs a memory fraction, so it takes the capacity for one."""
    if capacity is None:
        return Limits()
    if settings.per_process_memory_fraction < 1 or settings.garbage_collection_threshold:
        return Limits(capacity, int(capacity * settings.per_process_memory_fraction))
    return Limits(capacity, UNLIMITED)


def _recorded_settings(history: History) -> Settings:
    try:
        settings = Settings.parse(history.settings, skip_unknown=True)
    except InputError as error:
        raise NotApplicableError(f"the recording's allocator settings: {error}") from None
    # Old snapshots state no settings, and some platforms ignore this one.
    mapped = len(history.events.of(Action.segment_map).time)
    if mapped or (history.events.of(Action.segment_alloc).pool == 0).any():
        return replace(settings, expandable_segments=bool(mapped))
    if len(history.initial_segments.size):
        return replace(
            settings, expandable_segments=bool(history.initial_segments.expandable.any())
        )
    return settings
