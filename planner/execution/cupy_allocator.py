"""Serving a CuPy program's allocations from one planned arena."""

import warnings
from bisect import bisect_left, insort
from collections import deque
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from planner.core.columns import NONE, column
from planner.core.errors import InputError
from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.core.verify import verify
from planner.execution.gpu import import_cupy
from planner.recording.cupy_tape import POOL_ROUNDING, current_stream
from planner.strategies.solving import solve


class PlanDepartureWarning(RuntimeWarning):
    """The program did not allocate or free as it did when it was recorded."""


class _Slot(NamedTuple):
    """The planned answer to one request."""

    size: int
    offset: int | None  # None where it is meant to come from the pool
    stream: int


class _Loan(NamedTuple):
    low: int
    high: int
    run: int
    request: int


class _Receipt:
    """Dies with the last pointer to a loan, and keeps the arena alive until then."""

    def __init__(self, loan: _Loan, returned: deque[_Loan], arena: Any) -> None:
        self._loan, self._returned, self._arena = loan, returned, arena

    def __del__(self) -> None:
        # This runs on any thread, even in the middle of a request, so it only leaves word.
        self._returned.append(self._loan)


class _Arena:
    """Knows which of its bytes are in use, whatever the plan says."""

    def __init__(self, memory: Any, pointer: Any) -> None:
        self._memory, self.pointer = memory, pointer
        self._loans: list[_Loan] = []
        self._returned: deque[_Loan] = deque()

    def holder(self, low: int, high: int) -> _Loan | None:
        while self._returned:
            del self._loans[bisect_left(self._loans, self._returned.popleft())]
        above = bisect_left(self._loans, (high,))
        return self._loans[above - 1] if above and self._loans[above - 1].high > low else None

    def lend(self, loan: _Loan) -> Any:
        insort(self._loans, loan)
        receipt = _Receipt(loan, self._returned, self.pointer)
        address, device = self.pointer.ptr + loan.low, self.pointer.device_id
        memory = self._memory.UnownedMemory(address, loan.high - loan.low, receipt, device)
        return self._memory.MemoryPointer(memory, 0)


class PlannedAllocator:
    """Each `with` block is one run of the program that a `CupyTape` recorded as `trace`.

    `plan` is a plan for that trace, or the strategy that makes one. With `results_in_pool`, arrays
    that outlive a run come from CuPy's pool, so that holding them does not hinder the next run.
    """

    def __init__(
        self, trace: Trace, plan: Plan | str = "pack", *, results_in_pool: bool = False
    ) -> None:
        _check_recording(trace)
        self._cupy = import_cupy()
        buffers = trace.buffers
        pooled = (buffers.keep != 0) & results_in_pool
        if isinstance(plan, str):
            sizes = column(np.where(pooled, 0, buffers.size))
            planned = replace(trace, buffers=replace(buffers, size=sizes))
            several = len(np.unique(buffers.stream)) > 1
            plan = solve(planned, plan, alignment=POOL_ROUNDING, separate_streams=several)
        else:
            verify(trace, plan)
            plan = plan.bound_to(trace)
        offsets = np.zeros(len(buffers), np.int64)
        offsets[plan.buffer] = plan.offset
        self._slots = [
            _Slot(int(buffers.size[row]), None if pooled[row] else int(offsets[row]), int(stream))
            for row, stream in sorted(enumerate(buffers.stream), key=lambda b: buffers.start[b[0]])
            if buffers.size[row]
        ]
        _check_slots(self._slots)

        self.arena_bytes = plan.peak_bytes
        self.served = 0  # requests of the latest run that got their planned place
        self.departures: list[str] = []  # why the others did not
        self._arena: _Arena | None = None
        self._streams: dict[int, int] = {}
        self._context: Any = None
        self._run = 0

    def __enter__(self) -> Self:
        if self._context is not None:
            raise InputError("this allocator is in use already")
        cuda = self._cupy.cuda
        self._pool = cuda.get_allocator()
        if self._arena is None:
            self._arena = _Arena(cuda.memory, self._pool(max(self.arena_bytes, 1)))
            self._arena_stream = current_stream(self._cupy)
            self._streams = {}
        self._run += 1
        self._request, self.served, self.departures = 0, 0, []
        self._streams_of_run: dict[int, int] = {}
        self._context = cuda.using_allocator(self._allocate)
        self._context.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        context, self._context = self._context, None
        context.__exit__(None, None, None)
        # The pool will reuse the arena on the stream that asked for it, and wait for no other.
        if set(self._streams_of_run.values()) - {self._arena_stream}:
            self._synchronize()

    def release(self) -> None:
        """Give the arena back once its last array is gone. The next run takes a new one."""
        if self._context is not None:
            raise InputError("the arena cannot be released during a run")
        self._arena = None

    def _allocate(self, size: int) -> Any:
        arena = self._arena
        if size == 0 or arena is None or not self._on_device(arena.pointer.device_id):
            return self._pool(size)
        request, self._request = self._request, self._request + 1
        if request >= len(self._slots):
            return self._depart(size, f"request {request} is past the {len(self._slots)} planned")
        slot = self._slots[request]
        if size != slot.size:
            return self._depart(size, f"request {request} is for {size} bytes, not {slot.size}")
        if slot.offset is None:
            return self._pool(size)
        if not self._on_stream(slot.stream):
            return self._depart(size, f"request {request} is on another stream than was recorded")
        if holder := arena.holder(slot.offset, slot.offset + size):
            owner = f"request {holder.request}"
            if holder.run != self._run:
                owner += " of an earlier run (see results_in_pool)"
            return self._depart(size, f"the place of request {request} is still held by {owner}")
        self.served += 1
        return arena.lend(_Loan(slot.offset, slot.offset + size, self._run, request))

    def _depart(self, size: int, cause: str) -> Any:
        self.departures.append(cause)
        if len(self.departures) == 1:
            message = f"the program departs from its plan, so CuPy's pool steps in: {cause}"
            warnings.warn(message, PlanDepartureWarning, stacklevel=3)
        return self._pool(size)

    def _on_device(self, device: int) -> bool:
        try:
            return bool(self._cupy.cuda.runtime.getDevice() == device)
        except self._cupy.cuda.runtime.CUDARuntimeError:
            return True

    def _on_stream(self, recorded: int) -> bool:
        """Freed bytes may still be in use by queued kernels, so only their stream may have them."""
        stream = current_stream(self._cupy)
        if recorded not in self._streams_of_run:
            if self._streams.get(recorded, self._arena_stream) != stream:
                self._synchronize()
            self._streams[recorded] = self._streams_of_run[recorded] = stream
        return self._streams_of_run[recorded] == stream

    def _synchronize(self) -> None:
        self._cupy.cuda.runtime.deviceSynchronize()


def _check_recording(trace: Trace) -> None:
    buffers = trace.buffers
    if trace.ops or (buffers.view_of != NONE).any() or buffers.external.any():
        raise InputError(
            "a planned allocator needs a trace of allocations alone, as CupyTape records; "
            "this one has operators, views or external buffers"
        )


def _check_slots(slots: list[_Slot]) -> None:
    placed = sorted((s.offset, s.size, s.stream) for s in slots if s.offset is not None)
    top, owner = 0, None
    for offset, size, stream in placed:
        if offset % POOL_ROUNDING:
            raise InputError(f"CuPy needs a plan with an alignment of {POOL_ROUNDING}")
        if offset < top and stream != owner:
            raise InputError("the plan shares bytes between streams; use separate_streams=True")
        top, owner = max(top, offset + size), stream
