"""What a recording with offloaded checkpoints shows of the same step under `planner.compile`."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from planner.core import aten, costs
from planner.core.cards import Card
from planner.recording.pytorch.brief import is_offloading
from planner.recording.pytorch.call_log import Call, CallLog, Operand

_LIBRARY_KERNELS = ("convolution", "_grouped_mm", "_fused_adam", "_fused_sgd", "solve", "sort")


class Outline(NamedTuple):
    attention_bytes: int  # the most that one fused attention's backward pass touches
    between_bytes: int  # activations that code outside the blocks holds while they run
    repeated_bytes: int  # what library kernels make again, and a plan with room would keep
    forward_ns: float
    repeated_ns: float  # of the blocks' forward passes, as far as checkpointing repeats them
    backward_ns: float


def _bytes(operands: Iterable[Operand]) -> int:
    return sum({operand.storage: operand.span[1] for operand in operands}.values())


def _is_generated(call: Call) -> bool:
    name = call.operator.name
    is_dear = name in aten.MATRIX_PRODUCTS or aten.is_attention(name)
    return not (is_dear or any(word in name for word in _LIBRARY_KERNELS))


def _compiled_ns(calls: list[tuple[int, Call]], card: Card) -> float:
    """The operators between two library kernels become one, which moves only what outlives it."""
    total = 0.0
    for is_generated, group in groupby(calls, key=lambda timed: _is_generated(timed[1])):
        times, members = zip(*group, strict=True)
        if not is_generated:
            total += sum(call.cost for call in members)
            continue
        made = {storage for call in members for storage in call.created}
        reading = (call for call in members if "_like" not in call.operator.name)
        reading = (call for call in reading if not call.operator.name.startswith("new_"))
        read = (o for call in reading for o in call.inputs if o.storage not in made)
        lasting = {s for s in made if s.freed is None or s.freed > times[-1] + 1}
        written = (o for call in members for o in call.outputs if o.storage in lasting)
        total += costs.fused_kernel_ns(_bytes(read) + _bytes(written), 0, card)
    return total


def _stage(call: Call) -> str:
    is_repeated = call.phase == "backward" and any(s.kind == "activation" for s in call.created)
    return "repeated" if is_repeated else call.phase


def outline_of(log: CallLog, card: Card) -> Outline:
    """The calls must have their costs."""
    on_gpu = [
        (time, call)
        for time, call in enumerate(log.calls)
        if all(o.storage.device.type == "cuda" for o in (*call.inputs, *call.outputs))
    ]
    nanoseconds: Counter[str] = Counter()
    for stage, calls in groupby(on_gpu, key=lambda timed: _stage(timed[1])):
        nanoseconds[stage] += int(_compiled_ns(list(calls), card))
    attention = (
        _bytes([*call.inputs, *call.outputs]) + call.workspace
        for _, call in on_gpu
        if aten.is_attention(call.operator.name) and call.operator.name.endswith("backward")
    )
    last = max((time for time, call in enumerate(log.calls) if is_offloading(call)), default=0)
    between = (
        storage.size
        for storage in log.storages
        if storage.device.type == "cuda"
        and storage.kind in ("activation", "input", "unknown")
        and (storage.born or 0) <= last < (storage.freed or len(log.calls))
    )
    repeats = (call for _, call in on_gpu if _stage(call) == "repeated" and not _is_generated(call))
    repeated = sum(storage.size for call in repeats for storage in call.created)
    times = (nanoseconds[stage] for stage in ("forward", "repeated", "backward"))
    return Outline(max(attention, default=0), sum(between), repeated, *times)
