"""The allocator's memory at one moment."""

from typing import Any, NamedTuple

import numpy as np

from planner.allocators.occupancy import segment_of
from planner.core.columns import NONE, Column, column
from planner.core.history import Events, Segments
from planner.diagnosis.holders import find_holders
from planner.diagnosis.results import FailedRequest, Holder, PinnedSegment
from planner.diagnosis.sources import SourceLines
from planner.diagnosis.timeline import Timeline

_MiB = 2**20
_PINNED_BELOW = 0.25  # the share of a segment that is in use


def _sum_by(group: Column, values: Column, groups: int) -> Column:
    totals = np.zeros(groups, np.int64)
    np.add.at(totals, group, values)
    return totals


class Heap(NamedTuple):
    segments: Segments
    pinned: Column  # rows of `segments`
    # One row for each block in use:
    buffer: Column
    segment: Column
    offset: Column  # within its segment
    size: Column
    pending: Column


class HeapState:
    def __init__(self, timeline: Timeline, time: int) -> None:
        self._timeline, history = timeline, timeline.history
        self._segments = segments = history.segments_at(time)
        self._rows, self._occupied = timeline.blocks_at(time, segments)
        self._address = history.allocations.address[self._rows]
        self._size = timeline.requests.size[self._rows]
        self._segment = segment_of(segments, self._address)
        self._is_live = history.allocations.free_requested[self._rows] > time
        self._find_free_blocks()

        self.live = int(self._size[self._is_live].sum())
        self.rounding = int(self._occupied[self._is_live].sum()) - self.live
        self.pending = int(self._occupied[~self._is_live].sum())
        # Only a recording that contradicts itself has blocks outside its segments.
        self.reserved = max(int(segments.size.sum()), int(self._occupied.sum()))
        self.stranded = self.reserved - int(self._occupied.sum())
        self.largest_free = int(self._free_size.max(initial=0))

    def _find_free_blocks(self) -> None:
        """Each segment and each block is followed by a gap, which may be empty."""
        segments, inside = self._segments, self._segment != NONE
        address, block_end = self._address[inside], (self._address + self._occupied)[inside]
        self._free_start = np.concatenate([segments.address, block_end])
        self._free_segment = np.concatenate([np.arange(len(segments.size)), self._segment[inside]])
        next_block = np.append(address, 2**63 - 1)[address.searchsorted(self._free_start)]
        end = np.minimum(next_block, (segments.address + segments.size)[self._free_segment])
        self._free_size = np.maximum(end - self._free_start, 0)

    @property
    def releasable(self) -> int:
        """Whole free segments and whole free pages, outside private pools."""
        segments, row = self._segments, self._free_segment
        large_page = self._timeline.model.own_settings.large_segment_size_mb * _MiB
        page = np.where(segments.small[row], 2 * _MiB, large_page)
        lead = (segments.address[row] - self._free_start) % page
        pages = np.maximum(self._free_size - lead, 0) // page * page
        whole = np.where(self._free_size == segments.size[row], self._free_size, 0)
        return int(np.where(segments.expandable[row], pages, whole)[segments.pool[row] == 0].sum())

    def kept_by_pools(self, but: int = 0) -> int:
        """What is free in private pools. Only their own requests may use it."""
        pool = self._segments.pool[self._free_segment]
        return int(self._free_size[(pool != 0) & (pool != but)].sum())

    def failed_request(self, failure: Events, room: tuple[int, int]) -> FailedRequest:
        """`failure` has one row. The allocator could hold at least and at most `room` then."""
        segments, sources = self._segments, self._timeline.sources
        size, stream, stack, device_free = (
            int(values[0])
            for values in (failure.size, failure.stream, failure.stack, failure.device_free)
        )
        usable = (segments.stream == stream) & (segments.pool == failure.pool[0])
        usable &= (segments.small != 0) == (size <= _MiB)
        needed, (least, most) = self.live + self.pending + size, room
        with_pools = needed + self.kept_by_pools(but=int(failure.pool[0]))
        cause: Any = "fragmentation" if with_pools <= least else "unknown"
        if with_pools > most:
            cause = "live data" if needed > most else "private pool"
        return FailedRequest(
            size_bytes=size,
            stream=stream,
            source=sources.name_of_stack(stack)
            if isinstance(sources, SourceLines) and stack != NONE
            else None,
            device_free_bytes=None if device_free == NONE else device_free,
            largest_usable_block_bytes=int(
                self._free_size[usable[self._free_segment]].max(initial=0)
            ),
            cause=cause,
        )

    def holders(self, count: int) -> list[Holder]:
        buffers = self._timeline.buffer[self._rows[self._is_live]]
        return find_holders(self._timeline.sources, buffers, self._size[self._is_live])[:count]

    def heap(self) -> Heap:
        """Every segment and block, to be drawn."""
        inside = self._segment != NONE
        start = self._segments.address[self._segment[inside]]
        return Heap(
            segments=self._segments,
            pinned=self._pinned(),
            buffer=self._timeline.buffer[self._rows[inside]],
            segment=self._segment[inside],
            offset=self._address[inside] - start,
            size=self._occupied[inside],
            pending=column(~self._is_live[inside]),
        )

    def _used(self) -> Column:
        return _sum_by(self._segment, self._occupied, len(self._segments.size) + 1)[:-1]

    def _pinned(self) -> Column:
        """Large segments that cannot be released, though they are mostly free. The worst first."""
        segments, used = self._segments, self._used()
        pinned = (used > 0) & (used <= _PINNED_BELOW * segments.size)
        rows = np.flatnonzero(pinned & (segments.expandable == 0) & (segments.small == 0))
        return rows[np.argsort((used - segments.size)[rows], kind="stable")]

    def pinned_segments(self, count: int) -> list[PinnedSegment]:
        segments, sources = self._segments, self._timeline.sources
        found = []
        for row in self._pinned()[:count]:
            own = self._segment == row
            largest = self._rows[own][self._size[own].argmax()]
            found.append(
                PinnedSegment(
                    address=int(segments.address[row]),
                    segment_bytes=int(segments.size[row]),
                    live_bytes=int(self._size[own].sum()),
                    blocks=int(own.sum()),
                    source=sources.name(int(sources.source_of[self._timeline.buffer[largest]])),
                )
            )
        return found
