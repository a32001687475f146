"""The check that stands between a plan and the allocator.

A plan counts the blocks that it expects. The allocator may give a larger one, code outside the plan
may hold more than it did, and a capped allocator may have the bytes but no large enough gap.
"""

import gc
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import accumulate, takewhile
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from planner.core.units import round_up
from planner.pytorch_internals import eager, running
from planner.training.tensors import UNSPLIT_REMAINDER, plain_tensors

Result = TypeVar("Result")
_WASTEFUL = (0.25, 0.02, 0)  # the share of a segment that is free, at each try at closing gaps
_MOVES = len(_WASTEFUL)
_PACKED = 2**28  # the most bytes in a segment that moved tensors share


class _Segment(NamedTuple):
    """Of the allocator's, where every tensor in it may change its address."""

    size: int
    free: int
    storages: list[Any]


class Guard:
    def __init__(self, device: torch.device) -> None:
        self.device, self.is_active = device, device.type == "cuda"
        self.budget: int | None = None
        self.bound = 0  # on the bytes that are allocated now
        self.shortfall = 0  # the most by which the plan has been too generous in this step
        self.gaps = 0  # likewise, where the allocator failed for want of a large enough gap
        self.compactions = 0
        self.is_fragmenting = False
        # Frees at least that many bytes if it can, and lists what may change its address.
        self.evict: Callable[[int], None] = lambda _: None
        self.movable: Callable[[], Iterable[Any]] = tuple

    def counters(self) -> dict[str, int]:
        """The allocator's `current`, `peak` and, over all time, `allocated` bytes."""
        if not self.is_active:
            return dict.fromkeys(("current", "peak", "allocated"), 0)
        statistics = torch.cuda.memory_stats_as_nested_dict(self.device)
        return statistics["allocated_bytes"]["all"]  # type: ignore[no-any-return]

    def refresh(self) -> int:
        self.bound = self.counters()["current"]
        return self.bound

    def between_passes(self) -> None:
        """Tensors that last would be cut from the large blocks of the pass before, and pin them."""
        self.is_fragmenting = self.compactions > 0
        if self.is_fragmenting:
            torch.cuda.empty_cache()

    def admit(self, size: int) -> None:
        """Makes sure that `size` more bytes are inside the budget, as far as that can be done."""
        if self.budget is None or self.bound + size <= self.budget or not self.is_active:
            return
        if (excess := self.refresh() + size - self.budget) > 0:
            self.evict(excess)
            self.shortfall = max(self.shortfall, excess)
            self.refresh()

    def retrying(self, work: Callable[[], Result]) -> Result:
        """`work` must allocate before it writes, as kernels do."""
        for tries in range(_MOVES + 1):
            try:
                return work()
            except torch.OutOfMemoryError:
                if tries == _MOVES or not self.is_active:
                    raise
            with eager.running_kernels(), eager.without_torch_function(), torch.no_grad():
                self._compact(tries)
        raise AssertionError

    def _compact(self, tries: int) -> None:
        self.compactions += 1
        if tries:
            gc.collect()
        if tries == _MOVES - 1:
            self.evict(torch.cuda.memory_allocated(self.device))
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()
        gaps = torch.cuda.memory_reserved(self.device) - self.refresh()
        if self.is_fragmenting:  # starting each pass with an empty cache was not enough
            self.gaps = max(self.gaps, gaps // 2)
        segments = self._movable_segments(plain_tensors(self.movable()))
        # Emptying a segment frees its gaps. Emptying a full one lets its tensors fill other gaps.
        chosen = [s for s in segments if s.free > _WASTEFUL[tries] * s.size]
        filling = (2 * gaps, math.inf)[tries == _MOVES - 1] if tries else 0
        full = (s for s in segments if s.free <= _WASTEFUL[tries] * s.size)
        for segment in sorted(full, key=lambda s: max(storage.nbytes() for storage in s.storages)):
            if (filling := filling - segment.size) >= 0:
                chosen.append(segment)
        _move([storage for segment in chosen for storage in segment.storages])

    def _movable_segments(self, tensors: list[Tensor]) -> list[_Segment]:
        found = (tensor.untyped_storage() for tensor in tensors if tensor.device == self.device)
        storages = {s.data_ptr(): s for s in found if s.resizable() and s.nbytes()}
        addresses, segments = sorted(storages), []
        for segment in torch.cuda.memory_snapshot():  # type: ignore[no-untyped-call]
            start, size = segment["address"], segment["total_size"]
            inside = addresses[bisect_left(addresses, start) : bisect_left(addresses, start + size)]
            if inside and len(inside) == sum(b["state"] != "inactive" for b in segment["blocks"]):
                free = size - segment["allocated_size"]
                segments.append(_Segment(size, free, [storages[address] for address in inside]))
        return segments


def _move(storages: list[Any]) -> None:
    """By way of the host, since the device has no room for a second copy. Views stay valid."""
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
        torch.empty(size, dtype=torch.uint8, device=device)  # it goes to the cache at once
    return size


class Retrying(eager.EagerMode):  # type: ignore[no-untyped-call]
    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self._guard = guard

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._guard.retrying(lambda: function(*args, **(kwargs or {})))
