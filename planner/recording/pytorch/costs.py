"""The nanoseconds that an operator takes: measured where it runs, estimated where it cannot."""

import time
from typing import Any

import torch

from planner.core.roofline import estimate_ns
from planner.recording.pytorch.call_log import Call
from planner.recording.pytorch.operators import Arguments, Keywords

_PENDING_EVENTS = 4096


def estimate(call: Call, args: Arguments, kwargs: Keywords, result: Any) -> int:
    from torch.utils.flop_counter import flop_registry

    if call.is_view:
        return 0
    formula = flop_registry.get(call.operator.function.overloadpacket)
    flops = formula(*args, **kwargs, out_val=result) if formula else 0
    if call.operator.name.startswith("_scaled_dot_product") and not formula:
        backward = call.operator.name.endswith("backward")
        query, key = args[backward : backward + 2]
        flops = (10 if backward else 4) * query.numel() * key.shape[-2]
    moved = sum(operand.span[1] for operand in (*call.inputs, *call.outputs))
    return estimate_ns(int(flops), moved)


class Stopwatch:
    """Kernels on a GPU run later than they are launched, so their costs arrive at `settle`."""

    def __init__(self) -> None:
        self._pending: list[tuple[Call, Any, Any]] = []

    def start(self, device: torch.device | None) -> None:
        self._stream = torch.cuda.current_stream(device) if device else None
        self._began = self._now()

    def stop(self) -> None:
        self._ended = self._now()

    def charge(self, call: Call) -> None:
        if call.is_view:
            return
        if self._stream is None:
            call.cost = self._ended - self._began
            return
        self._pending.append((call, self._began, self._ended))
        if len(self._pending) >= _PENDING_EVENTS:
            self.settle()

    def settle(self) -> None:
        for call, began, ended in self._pending:
            ended.synchronize()
            call.cost = round(began.elapsed_time(ended) * 1e6)
        self._pending.clear()

    def _now(self) -> Any:
        if self._stream is None:
            return time.perf_counter_ns()
        event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(self._stream)
        return event
