"""Pinned host memory, within a limit.

PyTorch rounds each pinned request up to a power of two and keeps it, so this asks only for powers
of two and divides them itself.
"""

import weakref
from bisect import insort
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from planner.core.errors import BudgetError
from planner.core.units import format_bytes, round_up
from planner.training.tensors import card_of

_ALIGNMENT = 256
_SAMPLE, _SAMPLES = 2**21, 12  # small, since it counts against both budgets
_SMALLEST_SLAB, _GROWTH = 2**21, 8  # a new slab is an eighth of what there is, so little is unused


def available_host_bytes() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["MemAvailable"].split()[0]) * 1024


@cache
def measured_link(device: torch.device) -> int:
    """Bytes a second, in the slower direction. A CPU rehearses with a card's usual link."""
    if device.type != "cuda":
        return card_of(device).link_bytes_per_second
    ends = (
        torch.empty(_SAMPLE, dtype=torch.uint8, device=device),
        torch.empty(_SAMPLE, dtype=torch.uint8, device="cpu", pin_memory=True),
    )
    slowest = 0.0
    for source, target in (ends, ends[::-1]):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        target.copy_(source)
        start.record()
        for _ in range(_SAMPLES):
            target.copy_(source, non_blocking=True)
        end.record()
        end.synchronize()
        slowest = max(slowest, start.elapsed_time(end))
    return int(_SAMPLE * _SAMPLES / slowest * 1000)


class PinnedPool:
    def __init__(self, limit: int | None) -> None:
        self.limit, self.pinned_bytes, self.used_bytes = limit, 0, 0
        self._slabs: list[Any] = []
        self._free: list[tuple[int, int, int]] = []  # the slab, the start and the end
        self._returned: list[tuple[int, int, int]] = []  # any thread may add to these

    def has_room(self, size: int) -> bool:
        self._merge()
        if self.limit is None:
            return size <= self.pinned_bytes - self.used_bytes + available_host_bytes()
        return self.used_bytes + round_up(size, _ALIGNMENT) <= self.limit - self.limit % _ALIGNMENT

    def pieces(self, size: int) -> list[Tensor]:
        """Bytes in several places, so that no gap is wasted."""
        self._merge()
        found = []
        while size:
            if not self._free:
                self._grow(_ALIGNMENT, size)
            _, start, end = self._free[0]
            found.append(self._take(0, min(size, end - start)))
            size -= len(found[-1])
        return found

    def like(self, tensor: Tensor) -> Tensor:
        """With a storage of its own, so that saving it writes no more than it."""
        self._merge()
        size = max(tensor.nbytes, 1)
        if not any(end - start >= size for _, start, end in self._free):
            self._grow(size, size)
        at = next(at for at, (_, start, end) in enumerate(self._free) if end - start >= size)
        memory = self._take(at, size).untyped_storage()
        strides = torch.empty_like(tensor, device="meta").stride()
        return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
            memory, 0, tensor.shape, strides
        )

    def reserve(self, sizes: list[int]) -> None:
        """Raises BudgetError now if tensors of these sizes cannot all be held."""
        held = [self.like(torch.empty(size, dtype=torch.uint8, device="meta")) for size in sizes]
        held.clear()

    def _take(self, at: int, size: int) -> Tensor:
        slab, start, end = self._free.pop(at)
        stop = start + round_up(size, _ALIGNMENT)
        if stop < end:
            self._free.insert(at, (slab, stop, end))
        self.used_bytes += stop - start
        window = self._slabs[slab][start : start + size]
        weakref.finalize(window, self._returned.append, (slab, start, stop)).atexit = False
        return torch.from_numpy(window)

    def _merge(self) -> None:
        if not self._returned:
            return
        while self._returned:
            insort(self._free, extent := self._returned.pop())
            self.used_bytes -= extent[2] - extent[1]
        merged = self._free[:1]
        for slab, start, end in self._free[1:]:
            if merged[-1][::2] == (slab, start):
                start = merged.pop()[1]
            merged.append((slab, start, end))
        self._free = merged

    def _grow(self, least: int, wanted: int) -> None:
        room = available_host_bytes() if self.limit is None else self.limit - self.pinned_bytes
        least = 1 << (max(least, _ALIGNMENT) - 1).bit_length()
        if least > room:
            limit = "the host has no more" if self.limit is None else "host_budget allows no more"
            raise BudgetError(
                f"too little host memory: {format_bytes(self.pinned_bytes)} is pinned, "
                f"{format_bytes(least)} more is needed, and {limit}"
            )
        usual = min(max(wanted, self.pinned_bytes // _GROWTH, _SMALLEST_SLAB), room)
        size = max(least, 1 << usual.bit_length() - 1)
        slab = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._free.append((len(self._slabs), 0, size))
        self._slabs.append(slab.numpy())
        self.pinned_bytes += size
