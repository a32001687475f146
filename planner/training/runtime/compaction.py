"""Closing the allocator's gaps, by giving storages other addresses. Their views stay valid."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from planner.core.units import round_up
from planner.pytorch_internals import running
from planner.training.tensors import UNSPLIT_REMAINDER

_SEGMENT_GRAIN = 2**21
_PACKED = 2**28  # the most bytes in a segment that moved tensors share


class Block(NamedTuple):
    address: int
    size: int
    is_free: bool
    storage: Any  # None unless it may move


Segment = list[Block]


def segments_of(device: torch.device, movable: Iterable[Tensor]) -> list[Segment]:
    found = (tensor.untyped_storage() for tensor in movable if tensor.device == device)
    storages = {s.data_ptr(): s for s in found if s.resizable() and s.nbytes()}
    stream = torch.cuda.current_stream(device).cuda_stream
    return [
        [
            Block(b["address"], b["size"], b["state"] == "inactive", storages.get(b["address"]))
            for b in segment["blocks"]
        ]
        for segment in torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
        if (segment["device"], segment["stream"]) == (device.index, stream)
    ]


def cache_segment(size: int, device: torch.device) -> None:
    """Gaps merge only inside a segment, so one large one serves more than many small ones."""
    with suppress(torch.OutOfMemoryError):
        _bytes(max(size - size % _SEGMENT_GRAIN, 0), device)


def small_bytes_to_come(device: torch.device) -> int:
    """Going by the steps so far."""
    reserved = torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["small_pool"]
    return int(reserved["peak"] - reserved["current"])


def _bytes(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def make_gap(device: torch.device, movable: list[Tensor], sizes: list[int], limit: int) -> bool:
    """For the last of `sizes`, beside gaps for the others, by a few short copies on the device.

    It never has more than `limit` bytes allocated, and says if it has succeeded.
    """

    def taken(size: int) -> Tensor:
        if torch.cuda.memory_allocated(device) + size + UNSPLIT_REMAINDER > limit:
            raise torch.OutOfMemoryError
        return _bytes(size, device)

    with suppress(torch.OutOfMemoryError):
        plugs = [taken(size) for size in sizes[:-1] if size > _SEGMENT_GRAIN]
        if not (window := _cheapest_window(segments_of(device, movable), sizes[-1])):
            return False
        torch.cuda.synchronize(device)  # a copy on another stream may be reading one
        start, end = window[0].address, window[-1].address + window[-1].size
        for block in sorted((b for b in window if not b.is_free), key=lambda b: -b.size):
            # A trial shows which gap the allocator would choose. Those in the window get plugged.
            while start <= (trial := taken(block.storage.nbytes())).data_ptr() < end:
                plugs.append(trial)
            del trial
            running.resize(block.storage, block.storage.nbytes())  # this allocates, and copies
        return True
    return False


def _cheapest_window(segments: list[Segment], size: int) -> list[Block]:
    """Small tensors have segments of their own, for which a whole large one must be given up."""
    large = [blocks for blocks in segments if sum(b.size for b in blocks) > _SEGMENT_GRAIN]
    if size > _SEGMENT_GRAIN:
        windows = [window for blocks in large for window in _windows(blocks, size)]
    else:
        windows = [s for s in large if all(b.is_free or b.storage is not None for b in s)]
    windows.sort(key=lambda window: sum(block.size for block in window if not block.is_free))
    gaps = [block for blocks in large for block in blocks if block.is_free]
    return next((window for window in windows if _fits_elsewhere(window, gaps)), [])


def _windows(blocks: Segment, size: int) -> Iterator[list[Block]]:
    """The shortest runs of free and movable blocks that have that many bytes."""
    first = total = 0
    for last, block in enumerate(blocks):
        if not block.is_free and block.storage is None:
            first, total = last + 1, 0
            continue
        total += block.size
        while total - blocks[first].size >= size:
            first, total = first + 1, total - blocks[first].size
        if total >= size:
            yield blocks[first : last + 1]


def _fits_elsewhere(window: list[Block], gaps: list[Block]) -> bool:
    inside = {block.address for block in window}
    sizes = [gap.size for gap in gaps if gap.address not in inside]
    for size in sorted((block.size for block in window if not block.is_free), reverse=True):
        if not (best := min((gap for gap in sizes if gap >= size), default=0)):
            return False
        sizes[sizes.index(best)] -= size
    return True


def repack(segments: list[Segment], wasteful: float, filling: float) -> None:
    """Empties the segments of which more than a share is free, and `filling` bytes of the others.

    That frees the gaps of the first kind, and lets the tensors of the second fill gaps elsewhere.
    """
    chosen, full = list[Any](), []
    for blocks in segments:
        size, storages = (
            sum(b.size for b in blocks),
            [b.storage for b in blocks if b.storage is not None],
        )
        if sum(b.size for b in blocks if b.is_free) > wasteful * size:
            chosen += storages
        elif storages:
            full.append((max(storage.nbytes() for storage in storages), size, storages))
    for _, size, storages in sorted(full, key=lambda entry: entry[0]):
        if (filling := filling - size) >= 0:
            chosen += storages
    _move(chosen)


def _move(storages: list[Any]) -> None:
    """By way of the host, since the device has no room for a second copy."""
    copies = []
    try:
        for storage in storages:
            copies.append((storage, running.bytes_of(storage).cpu()))
            running.resize(storage, 0)
        torch.cuda.empty_cache()
    finally:
        copies.sort(key=lambda entry: -len(entry[1]))
        packed = 0  # bytes that are left of the segment which is being filled
        for at, (storage, copy) in enumerate(copies):
            if _PACKED > len(copy) > max(packed, UNSPLIT_REMAINDER):
                packed = _open_segment([len(other) for _, other in copies[at:]], storage.device)
            packed -= round_up(len(copy), 512)
            running.resize(storage, len(copy))
            running.bytes_of(storage).copy_(copy)


def _open_segment(sizes: list[int], device: torch.device) -> int:
    """Left to itself, the allocator puts two tensors of 9 MiB into a segment of 20."""
    large = (round_up(size, 512) for size in sizes if size > UNSPLIT_REMAINDER)
    size = max(takewhile(lambda total: total <= _PACKED, accumulate(large)), default=0)
    with suppress(torch.OutOfMemoryError):
        _bytes(size, device)
    return size
