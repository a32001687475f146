"""The check that stands between a plan and the allocator.

A plan counts the blocks that it expects. The allocator may give a larger one, code outside the plan
may hold more than it did, and a capped allocator may have the bytes but no large enough gap.
"""

import gc
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from planner.pytorch_internals import eager
from planner.training.runtime import compaction
from planner.training.runtime.residents import allowed_bytes
from planner.training.tensors import UNSPLIT_REMAINDER, plain_tensors

Result = TypeVar("Result")
_WASTEFUL = (0.25, 0.02, 0)  # the share of a segment that is free, at each try at closing gaps
_MOVES, _WINDOWS = len(_WASTEFUL), 6  # tries through the host, and before those on the device
_NEARLY_FULL = 1.25  # times a plan's peak is more than the device allows
_SLACK, _MOST_FOR_GAPS = 0.01, 0.05  # of the budget; the second is what one step may add
_MANY_GAPS = 12  # made in one step; each takes the host some milliseconds


class Guard:
    def __init__(self, device: torch.device) -> None:
        self.device, self.is_active = device, device.type == "cuda"
        self.budget: int | None = None
        self.bound = 0  # on the bytes that are allocated now
        self.shortfall = 0  # the most by which the plan has been too generous in this step
        self.gaps = 0  # likewise, where the allocator failed for want of a large enough gap
        self.compactions = 0  # through the host, in all steps
        self.gaps_made = 0  # on the device, in this step
        self.is_prepared = False
        self._lasting = self._compactions = 0  # when it was last prepared
        # Frees at least that many bytes if it can, and lists what may change its address.
        self.evict: Callable[[int], None] = lambda _: None
        self.movable: Callable[[], Iterable[Any]] = tuple

    def counters(self) -> dict[str, int]:
        """The allocator's `current`, `peak` and, over all time, `allocated` bytes."""
        if not self.is_active:
            return dict.fromkeys(("current", "peak", "allocated"), 0)
        return eager.allocator_counters(self.device)["allocated_bytes"]["all"]  # type: ignore[no-any-return]

    def refresh(self) -> int:
        self.bound = self.counters()["current"]
        return self.bound

    def prepare(self, lasting: int, peak: int, to_come: int) -> None:
        """Before a planned step that nearly fills the device, gives the allocator one free segment.

        Gaps merge only inside a segment, and tensors that last pin the segments of earlier steps.
        """
        if not (self.is_active and self.budget):
            return
        is_same = abs(lasting - self._lasting) <= _SLACK * self.budget
        if self.is_prepared and is_same and self.compactions == self._compactions:
            return
        if _NEARLY_FULL * peak <= (allowed := allowed_bytes(self.device)) and not self.compactions:
            return
        with eager.running_kernels(), eager.without_torch_function(), torch.no_grad():
            self._empty_cache()
            if self._gap_bytes() > _SLACK * self.budget:
                compaction.repack(self._segments(), _WASTEFUL[1], 0)
            room = allowed - torch.cuda.memory_reserved(self.device) - int(_SLACK * self.budget)
            room -= compaction.small_bytes_to_come(self.device)
            size = min(room, self.budget - self.refresh()) - to_come
            compaction.cache_segment(size, self.device)
        eager.note_refusals()
        self.is_prepared, self._lasting, self._compactions = True, lasting, self.compactions

    def admit(self, size: int) -> None:
        """Makes sure that `size` more bytes are inside the budget, as far as that can be done."""
        if self.budget is None or self.bound + size <= self.budget or not self.is_active:
            return
        if (excess := self.refresh() + size - self.budget) > 0:
            self.evict(excess)
            # Moving a block's remainder is quicker than the repeats that a small budget would need.
            spared = max(UNSPLIT_REMAINDER - int(_SLACK * self.budget), 0)
            self.shortfall = max(self.shortfall, excess - spared)
            self.refresh()

    def retrying(self, work: Callable[[], Result]) -> Result:
        """`work` must allocate before it writes, as kernels do."""
        for tries in range(_MOVES):
            try:
                return work() if tries else self.making_gaps(work)
            except torch.OutOfMemoryError:
                if not self.is_active:
                    raise
            with eager.running_kernels(), eager.without_torch_function(), torch.no_grad():
                self._compact(tries)
        return work()

    def making_gaps(self, work: Callable[[], Result]) -> Result:
        """Likewise, but it gives up sooner than send anything through the host."""
        refused = []
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                refused.append(eager.refused_bytes())
                with eager.running_kernels(), eager.without_torch_function(), torch.no_grad():
                    if len(refused) > _WINDOWS or not self._make_gap(refused):
                        raise

    def _make_gap(self, sizes: list[int]) -> bool:
        """A kernel's first result may have taken the gap that was made for its second."""
        if not (self.is_prepared and self.budget):
            return False
        self.gaps_made += 1
        if self.gaps_made > _MANY_GAPS:
            self.gaps = max(self.gaps, int(_SLACK * self.budget))
        return compaction.make_gap(self.device, plain_tensors(self.movable()), sizes, self.budget)

    def _compact(self, tries: int) -> None:
        self.compactions += 1
        if tries:
            gc.collect()
        if tries == _MOVES - 1:
            self.evict(torch.cuda.memory_allocated(self.device))
        self._empty_cache()
        gaps = self._gap_bytes()
        if self.is_prepared and self.budget:  # and that was not enough
            self.gaps = max(self.gaps, min(gaps // 2, int(_MOST_FOR_GAPS * self.budget)))
        compaction.repack(self._segments(), _WASTEFUL[tries], (0, 2 * gaps, math.inf)[tries])

    def _empty_cache(self) -> None:
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()

    def _gap_bytes(self) -> int:
        return torch.cuda.memory_reserved(self.device) - self.refresh()

    def _segments(self) -> list[compaction.Segment]:
        return compaction.segments_of(self.device, plain_tensors(self.movable()))


class Retrying(eager.EagerMode):  # type: ignore[no-untyped-call]
    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self._guard = guard

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._guard.retrying(lambda: function(*args, **(kwargs or {})))
