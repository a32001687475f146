"""Measuring the time and the workspace of an operator as it runs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from statistics import median
from typing import Any

import torch

from planner.pytorch_internals import dispatch
from planner.recording.pytorch.call_log import Call

_PENDING_EVENTS = 4096
# Python is slower than the GPU, so two events on an idle stream would also time the launch. The
# stream spins for this long first, some 0.3 ms, and longer for operators on lists of tensors.
_SPIN_CYCLES = 500_000
_SPIN_CYCLES_PER_TENSOR = 10_000
_CALIBRATION_RUNS = 21
_LEAST_KERNEL_NS = 1_000
_SCALARS_BYTES = 512  # each Python number becomes a tensor inside a kernel, and is not worth a row


@dataclass(slots=True)
class Reading:
    result: Any
    nanoseconds: int = 0
    workspace: int = 0
    allocated: int = 0
    events: tuple[Any, Any] | None = None
    device: torch.device | None = None


def _between_events(run: Callable[[], Any], device: torch.device, cycles: int) -> Reading:
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    with torch.cuda.device(device):
        dispatch.spin_gpu(cycles)
    stream = torch.cuda.current_stream(device)
    began.record(stream)
    result = run()
    ended.record(stream)
    return Reading(result, events=(began, ended), device=device)


def _elapsed_ns(events: Any) -> int:
    began, ended = events
    ended.synchronize()
    return int(began.elapsed_time(ended) * 1e6)


@cache
def _event_overhead_ns(device: torch.device) -> int:
    """What two events show with nothing between them."""
    runs = [_between_events(int, device, _SPIN_CYCLES) for _ in range(_CALIBRATION_RUNS)]
    return int(median(_elapsed_ns(run.events) for run in runs))


def _allocator_counts(device: torch.device) -> dict[str, int]:
    counts: dict[str, int] = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"][
        "all"
    ]
    return counts


def on_gpu(run: Callable[[], Any], device: torch.device, tensors: int) -> Reading:
    torch.cuda.init()  # type: ignore[no-untyped-call]
    before = _allocator_counts(device)
    reading = _between_events(run, device, _SPIN_CYCLES + _SPIN_CYCLES_PER_TENSOR * tensors)
    after = _allocator_counts(device)
    # Resetting the peak would spoil the user's own figure. All that it freed is an upper bound,
    # and so is the room below that peak.
    reading.workspace = min(after["freed"] - before["freed"], after["peak"] - after["current"])
    reading.allocated = after["current"]
    return reading


def on_host(run: Callable[[], Any]) -> Reading:
    began = time.perf_counter_ns()
    result = run()
    return Reading(result, time.perf_counter_ns() - began)


def on_host_with_workspace(run: Callable[[], Any]) -> Reading:
    reading, taken = dispatch.with_temporary_bytes(lambda: on_host(run))
    reading.workspace = taken if taken > _SCALARS_BYTES else 0
    return reading


class Charges:
    """Kernels on a GPU run later than they are launched, so their costs arrive at `settle`."""

    def __init__(self) -> None:
        self._pending: list[tuple[Call, Any, torch.device]] = []

    def charge(self, call: Call, reading: Reading) -> None:
        if call.is_view:
            return
        call.cost, call.workspace = reading.nanoseconds, reading.workspace
        call.allocated = reading.allocated
        if reading.device:
            self._pending.append((call, reading.events, reading.device))
        if len(self._pending) >= _PENDING_EVENTS:
            self.settle()

    def settle(self) -> None:
        for call, events, device in self._pending:
            call.cost = max(_elapsed_ns(events) - _event_overhead_ns(device), _LEAST_KERNEL_NS)
        self._pending.clear()
