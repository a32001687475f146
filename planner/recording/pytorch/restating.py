"""Restates the part of a `CallLog` that touches one device as a trace's tables."""

import math
from bisect import bisect_left
from typing import Any

import torch

from planner.core.builder import TraceBuilder
from planner.core.records import BufferRecord, OpRecord
from planner.core.tables import Buffers, Ops
from planner.recording.pytorch.call_log import Call, CallLog, Operand, Storage

ALIGNMENT = 512  # PyTorch's on a GPU


def _plain(value: Any, positions: dict[Any, int]) -> Any:
    """An argument as JSON can hold it. A tensor on another device has no position."""
    if isinstance(value, Operand):
        return {"input": positions.get(value)}
    if isinstance(value, list):
        return [_plain(item, positions) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, torch.Generator | torch.ScriptObject):
        return None
    return value if isinstance(value, int | str | None) else str(value)


def gradient_summed_into(call: Call, time: int) -> Operand | None:
    """Unwatched, autograd adds a gradient to the last in place, if nothing else holds that one."""
    is_sum = call.phase == "backward" and call.operator.name == "add" and len(call.inputs) == 2
    if not is_sum or call.differentiable:
        return None
    first, total = call.inputs[0], call.outputs[0]
    is_spent = first.storage.freed == time + 1 and first.storage.size == total.storage.size
    return first if is_spent and first[1:] == total[1:] else None


def op_record(call: Call) -> OpRecord:
    """All that does not depend on the trace's buffers."""
    return OpRecord(
        call.operator.name,
        cost=call.cost,
        recomputable=not call.operator.is_collective,
        elementwise=call.operator.is_elementwise,
        random=call.random,
        module=call.site.scope.name if call.site.scope else None,
        line=call.site.line,
        phase=call.phase,
        overload=call.operator.overload,
    )


class _Restatement:
    def __init__(self, log: CallLog, device: torch.device) -> None:
        self.builder = builder = TraceBuilder()
        self._device = device
        self._call_of_op: list[int] = []
        made = {storage for call in log.calls for storage in call.created}
        read = {operand.storage for call in log.calls for operand in call.inputs}
        for storage in log.storages:
            takes_room = storage.size and (storage.born or 0) < len(log.calls)
            if storage.device == device and storage not in made and (takes_room or storage in read):
                builder.add_source(storage)
        for time, call in enumerate(log.calls):
            self._restate(call, time)
        for storage in log.storages:
            if storage in builder.current:
                self._set_lifetime(storage)
        for buffer in builder.buffers:
            if buffer.shape is None:  # no tensor spans it
                buffer.shape, buffer.dtype = (buffer.size or 0,), "uint8"

    def _restate(self, call: Call, time: int) -> None:
        inputs, written, outputs = map(self._here, (call.inputs, call.written, call.outputs))
        if not (inputs or outputs) or (call.is_view and set(outputs) <= set(inputs)):
            return
        if call.operator.name == "set_" and not call.created:
            return  # a view of a storage that is no operand; it is named when it is read
        created = [storage for storage in call.created if storage.device == self._device]
        changed = [s for s in dict.fromkeys(o.storage for o in written) if s not in created]
        op = op_record(call)
        builder, first_new = self.builder, len(self.builder.buffers)
        read = builder.add_op(op, inputs, changed, created, outputs, call.workspace)
        self._call_of_op.append(time)
        op.repeat_skips_updates = bool(op.updates) and call.operator.is_batch_norm
        for operand in written:
            builder.claim(operand)
        at = {name: position for position, name in enumerate(op.inputs)}
        positions = {operand: at[buffer.id] for operand, buffer in read.items()}
        op.arguments = {name: _plain(value, positions) for name, value in call.arguments.items()}
        self._mark_for_backward(op, call, read, builder.buffers[first_new:])
        if (old := gradient_summed_into(call, time)) and old in read:
            version = builder.current[old.storage]
            if version.maker:
                builder.current[created[0]].whole.overwrites = version.whole.id
                op.inputs = list(dict.fromkeys([*op.inputs, version.whole.id]))

    def _mark_for_backward(
        self, op: OpRecord, call: Call, read: dict[Any, BufferRecord], new: list[BufferRecord]
    ) -> None:
        current = self.builder.current
        returned = {o: current[o.storage].names.get(o) for o in self._here(call.outputs)}
        for operand in self._here(call.differentiable):
            for buffer in filter(None, (read.get(operand), returned.get(operand))):
                buffer.requires_grad = True
        if not set(call.differentiable).isdisjoint(call.written):
            for buffer in new:  # a write to a slice carries the gradient of the whole
                buffer.requires_grad |= bool(buffer.overwrites)
        saved = (
            (returned.get(operand) or read.get(operand) or current[operand.storage].whole).id
            for operand in self._here(call.saved)
            if operand.storage in current
        )
        op.saves = [name for name in dict.fromkeys(saved) if name in op.inputs + op.outputs]

    def _here(self, operands: list[Operand]) -> list[Operand]:
        return [operand for operand in operands if operand.storage.device == self._device]

    def _set_lifetime(self, storage: Storage) -> None:
        version = self.builder.current[storage]
        buffer, is_source = version.whole, version.maker is None
        if is_source and storage.size <= ALIGNMENT:
            return  # holding a scalar throughout costs nothing, and lets its readers be repeated
        if is_source and storage.born is not None:
            last = max(len(self._call_of_op) - 1, 0)
            buffer.start = min(bisect_left(self._call_of_op, storage.born), last)
        if storage.freed is not None:
            buffer.end = max(bisect_left(self._call_of_op, storage.freed), (buffer.start or 0) + 1)
        elif not is_source:
            buffer.keep = True


def restate(log: CallLog, device: torch.device) -> tuple[Buffers, Ops]:
    return _Restatement(log, device).builder.tables()
