"""The parts of the allocator's state that a snapshot implies without stating them."""

import numpy as np

from planner._native import allocators
from planner.allocators.settings import Settings
from planner.allocators.workload import Seed, Workload
from planner.core.columns import NONE, Column, column
from planner.core.history import History, Segments
from planner.core.tables import Buffers

_LARGEST_UNSPLIT = 2**20  # PyTorch leaves a remainder up to this size on a large block


def segment_of(segments: Segments, address: Column) -> Column:
    """The row of the segment that holds each address, or -1."""
    row = segments.address.searchsorted(address, side="right") - 1
    inside = address < np.append(segments.address + segments.size, 0)[row]
    return column(np.where(inside, row, NONE))


def occupied_sizes(
    buffers: Buffers, history: History, settings: Settings, segments: Segments, rows: Column
) -> Column:
    """The size of the block of each of `rows`: all the buffers live at one time, by address.

    A snapshot states it only for the blocks that are left at the end.
    """
    address, stated = history.allocations.address[rows], history.allocations.block_size[rows]
    size = allocators.rounded(buffers.size[rows], settings)
    segment = segment_of(segments, address)
    limit = np.append(segments.address + segments.size, 0)[segment]
    limit[:-1] = np.minimum(limit[:-1], address[1:])
    room = np.where(segment == NONE, size, limit - address)

    may_keep_remainder = np.append(segments.small | segments.expandable, 1)[segment] == 0
    unknown = np.flatnonzero(may_keep_remainder & (stated == 0))
    size[unknown] += _gap_to_later_neighbour(buffers, history, rows[unknown], size[unknown])
    unsplit = (room - size <= _LARGEST_UNSPLIT) | (size >= settings.max_split_size)
    size = np.where(may_keep_remainder & unsplit, room, np.minimum(size, room))
    return column(np.maximum(np.where(stated > 0, stated, size), buffers.size[rows]))


def _gap_to_later_neighbour(
    buffers: Buffers, history: History, rows: Column, size: Column
) -> Column:
    """A block that was handed out just beyond another one shows where that one ends."""
    gap = np.zeros(len(rows), np.int64)
    if not len(rows):
        return gap
    address = history.allocations.address
    end = address[rows] + size
    below = np.append(end, 2**62)[end.searchsorted(address) - 1]
    near = np.flatnonzero((address > below) & (address - below <= _LARGEST_UNSPLIT))
    owner = end.searchsorted(address[near]) - 1
    together = buffers.start[near] < buffers.end[rows[owner]]
    together &= buffers.end[near] > buffers.start[rows[owner]]
    gap[owner[together]] = (address[near] - end[owner])[together]
    return gap


def seed_of(buffers: Buffers, history: History, settings: Settings, workload: Workload) -> Seed:
    """The segments and blocks that were there when the recording began."""
    segments = history.initial_segments
    rows = np.flatnonzero(buffers.start == 0)
    rows = rows[np.argsort(history.allocations.address[rows], kind="stable")]
    cache = workload.caches.number(segments.stream, segments.pool)
    table = np.stack([segments.address, segments.size, cache, segments.small, segments.expandable])
    table = np.hstack([table, _unmapped_beginnings(table, workload)])
    address, size, cache, small, expandable = table[:, np.argsort(table[0], kind="stable")]
    return Seed(
        address,
        size,
        cache,
        small,
        expandable,
        np.arange(len(address)),
        rows,
        history.allocations.address[rows],
        occupied_sizes(buffers, history, settings, segments, rows),
    )


def _unmapped_beginnings(table: Column, workload: Workload) -> Column:
    """Empty ranges where expandable segments begin below their lowest mapped page."""
    requests = workload.requests
    mappers = np.flatnonzero(requests.driver_size == NONE)
    group = 2 * requests.cache[mappers] + (requests.size[mappers] <= _LARGEST_UNSPLIT)
    lowest = np.full(2 * len(workload.caches.pool), 2**62)
    np.minimum.at(lowest, group, requests.driver_address[mappers])

    expandable = table[:, table[4] != 0]
    groups, first = np.unique(2 * expandable[2] + expandable[3], return_index=True)
    beginnings = expandable[:, first]
    lower = lowest[groups] < beginnings[0]
    beginnings[0], beginnings[1] = lowest[groups], 0
    return column(beginnings[:, lower])
