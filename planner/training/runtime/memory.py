"""The check that stands between a plan and the allocator.

A plan counts the blocks that it expects. The allocator may give a larger one, code outside the plan
may hold more than it did, and a capped allocator may have the bytes but no large enough gap.
"""

import gc
from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

from planner.pytorch_internals import eager, running
from planner.training.tensors import plain_tensors

Result = TypeVar("Result")
_MOVES = 3  # tries at closing gaps, each of which frees twice as much as the last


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
        _move(self._wasteful(plain_tensors(self.movable()), 0.25 if tries == 0 else 0.02))

    def _wasteful(self, tensors: list[Tensor], share: float) -> list[Any]:
        """The storages of each segment that can be emptied, and has more than that share free."""
        found = {
            t.untyped_storage().data_ptr(): t.untyped_storage()
            for t in tensors
            if t.device == self.device
        }
        storages = {address: s for address, s in found.items() if s.resizable() and s.nbytes()}
        addresses, chosen = sorted(storages), []
        for segment in torch.cuda.memory_snapshot():  # type: ignore[no-untyped-call]
            start, size = segment["address"], segment["total_size"]
            inside = addresses[
                bisect_right(addresses, start - 1) : bisect_right(addresses, start + size - 1)
            ]
            used = sum(block["state"] != "inactive" for block in segment["blocks"])
            if len(inside) == used and size - segment["allocated_size"] > share * size:
                chosen += [storages[address] for address in inside]
        return chosen


def _move(storages: list[Any]) -> None:
    """By way of the host, since the device has no room for a second copy. Views stay valid."""
    copies = []
    try:
        for storage in storages:
            copies.append((storage, running.bytes_of(storage).cpu()))
            running.resize(storage, 0)
        torch.cuda.empty_cache()
    finally:
        for storage, copy in sorted(copies, key=lambda entry: -len(entry[1])):
            running.resize(storage, len(copy))
            running.bytes_of(storage).copy_(copy)


class Retrying(eager.EagerMode):  # type: ignore[no-untyped-call]
    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self._guard = guard

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._guard.retrying(lambda: function(*args, **(kwargs or {})))
