"""A trace as an allocator sees it, and what comes of running it. Mirrors workload.hpp."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np

from planner._native import allocators
from planner.allocators.settings import UNLIMITED, Settings
from planner.core.columns import NONE, UNSET, Column, column, constant
from planner.core.history import Action, Events, History
from planner.core.lifetimes import Lifetimes
from planner.core.trace import Trace
from planner.core.units import format_bytes
from planner.formats.pytorch.profiler_trace import EARLIER

Ties = Literal["address", "creation"]

NOTHING = column([])

_LARGEST_SMALL, _SEGMENT_UNIT, _OWN_SEGMENT_FROM = 2**20, 2 * 2**20, 10 * 2**20


class Caches:
    """Numbers each pair of a stream and a pool."""

    def __init__(self, *users: tuple[Column, Column]) -> None:
        streams, pools = zip(*users, strict=True)
        self._streams, self._pools = _distinct(streams), _distinct(pools)
        self._codes = _distinct(tuple(self._code(*user) for user in users))
        self.stream = self._streams[self._codes // max(len(self._pools), 1)]
        self.pool = self._pools[self._codes % max(len(self._pools), 1)]

    def _code(self, stream: Column, pool: Column) -> Column:
        rank = self._streams.searchsorted(stream) * len(self._pools)
        return column(rank + self._pools.searchsorted(pool))

    def number(self, stream: Column, pool: Column) -> Column:
        if len(self._codes) == 1:
            return constant(0, len(stream))
        return column(self._codes.searchsorted(self._code(stream, pool)))


def _distinct(columns: tuple[Column, ...]) -> Column:
    run_starts = [
        np.append(values[:1], values[1:][values[1:] != values[:-1]]) for values in columns
    ]
    return np.unique(np.concatenate(run_starts))


class Requests(NamedTuple):
    size: Column
    start: Column
    end: Column
    cache: Column
    driver_address: Column
    driver_size: Column
    free_requested: Column
    retried: Column


class Kind(IntEnum):
    empty_pool = 0
    release_segment = 1
    try_request = 2


class Commands(NamedTuple):
    time: Column = NOTHING
    kind: Column = NOTHING
    cache: Column = NOTHING
    size: Column = NOTHING
    address: Column = NOTHING


class Seed(NamedTuple):
    segment_address: Column = NOTHING
    segment_size: Column = NOTHING
    segment_cache: Column = NOTHING
    segment_small: Column = NOTHING
    segment_expandable: Column = NOTHING
    segment_order: Column = NOTHING
    block_request: Column = NOTHING
    block_address: Column = NOTHING
    block_size: Column = NOTHING


class Limits(NamedTuple):
    capacity: int = UNLIMITED  # the driver refuses to go beyond it
    allowed: int = UNLIMITED  # PyTorch's own memory fraction


class Detail(IntEnum):
    until_failure = 0
    totals = 1
    everything = 2


class Outcome(NamedTuple):
    peak_reserved: int
    failure_time: int  # of the first request that did not fit; see `survived`
    failure_size: int
    retries: int
    most_admitted: int  # a limit must fall below this before the run goes differently
    least_refused: int  # or rise to this
    address: Column  # the last three only with Detail.everything
    block_size: Column
    events: tuple[Column, ...]

    @property
    def survived(self) -> bool:
        return self.failure_time == UNSET

    def failure(self, capacity: int | None) -> str | None:
        if self.survived or capacity is None:
            return None
        cause = "the segments already in use at the start do not fit"
        if self.failure_size:
            cause = f"a request for {format_bytes(self.failure_size)} fails"
            cause += f" at time {self.failure_time}"
        return f"out of memory in {format_bytes(capacity)}: {cause}"


@dataclass(frozen=True, eq=False)
class Workload:
    caches: Caches
    requests: Requests
    order: Column
    buffer: Column  # the buffer that makes each request
    commands: Commands = Commands()  # noqa: RUF009 (immutable)
    seed: Seed = Seed()  # noqa: RUF009 (immutable)

    def obeying(self, events: Events, kinds: Column) -> "Workload":
        """With a command for each of these events. Emptying a pool twice in a row is once."""
        repeats = np.zeros(len(kinds), bool)
        repeats[1:] = (np.diff(events.time) == 1) & (np.diff(events.pool) == 0)
        repeats[1:] &= (kinds[1:] == Kind.empty_pool) & (kinds[:-1] == Kind.empty_pool)
        events, kinds = events.where(~repeats), kinds[~repeats]
        cache = self.caches.number(events.stream, events.pool)
        return replace(
            self, commands=Commands(events.time, column(kinds), cache, events.size, events.address)
        )

    def run_torch(self, settings: Settings, ties: Ties, limits: Limits, detail: Detail) -> Outcome:
        return Outcome(*allocators.torch(self, settings, ties == "creation", limits, detail))

    def run_cupy(self, limits: Limits, detail: Detail) -> Outcome:
        return Outcome(*allocators.cupy(self, limits, detail))


def history_of(trace: Trace) -> History | None:
    """A history speaks of the buffers' own times, which operators would override."""
    return None if trace.ops else trace.history


def workload_of(trace: Trace) -> Workload:
    """The trace's requests, each freed when the recorded program freed it."""
    history = history_of(trace)
    return _from_lifetimes(trace) if history is None else _from_history(trace, history)


def _from_history(trace: Trace, history: History) -> Workload:
    buffers, events, segments = trace.buffers, history.events, history.initial_segments
    caches = Caches(*((table.stream, table.pool) for table in (buffers, events, segments)))
    # The driver's answer is the entry just before the request's own.
    answers = events.of(Action.segment_alloc, Action.segment_map)
    asked = np.flatnonzero(np.isin(buffers.start, answers.time + 1))
    answers = answers.where(answers.time.searchsorted(buffers.start[asked] - 1))
    driver_address, driver_size = np.zeros((2, len(buffers)), np.int64)
    driver_address[asked] = answers.address
    driver_size[asked] = np.where(answers.action == Action.segment_map, NONE, answers.size)
    end, free_requested = (
        np.where(time == history.finish, UNLIMITED, time)
        for time in (buffers.end, history.allocations.free_requested)
    )
    requests = Requests(
        buffers.size,
        buffers.start,
        end,
        caches.number(buffers.stream, buffers.pool),
        driver_address,
        driver_size,
        free_requested,
        retried=constant(0, len(buffers)),
    )
    return Workload(caches, requests, allocators.order(requests), np.arange(len(buffers)))


def _from_lifetimes(trace: Trace) -> Workload:
    buffers, lifetimes = trace.buffers, Lifetimes(trace, 1, as_recorded=True)
    blocks = lifetimes.blocks
    first_copy = np.unique(lifetimes.block, return_index=True)[1]
    # The caller's own memory came from the same allocator, before anything else.
    external = np.flatnonzero(buffers.external)
    beginning = int(blocks.start.min()) if len(blocks) else 0
    buffer = np.concatenate([external, lifetimes.buffer[first_copy]])
    size = np.concatenate([buffers.size[external], blocks.size])
    start = np.concatenate([constant(beginning, len(external)), blocks.start])
    end = np.concatenate([constant(UNLIMITED, len(external)), blocks.end])
    if trace.source.get("recorder") == "torch.profiler" and EARLIER in buffers.ids:
        rows, size = _cut_up(size, int((buffer == buffers.ids.index(EARLIER)).argmax()))
        buffer, start, end = buffer[rows], start[rows], end[rows]
    owners = buffers.stream[buffer], buffers.pool[buffer]
    caches, zeros = Caches(owners), constant(0, len(buffer))
    requests = Requests(
        size,
        start,
        end,
        caches.number(*owners),
        driver_address=zeros,
        driver_size=zeros,
        free_requested=end,
        retried=zeros,
    )
    return Workload(caches, requests, allocators.order(requests), buffer)


def _cut_up(size: Column, lump: int) -> tuple[Column, Column]:
    """The rows and sizes of the requests, with one that stands for unknown blocks in pieces.

    They fill their segments, so the model reserves no more for them than the run must have.
    """
    total = int(size[lump])
    large = total - total % _SEGMENT_UNIT if total >= _OWN_SEGMENT_FROM else 0
    whole, rest = divmod(total - large, _LARGEST_SMALL)
    pieces = [piece for piece in (large, *[_LARGEST_SMALL] * whole, rest) if piece]
    rows = np.repeat(np.arange(len(size)), np.where(np.arange(len(size)) == lump, len(pieces), 1))
    return rows, column(np.concatenate([size[:lump], column(pieces), size[lump + 1 :]]))
