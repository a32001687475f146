"""Restates a `CallLog` as a trace, in which each buffer is written once."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from planner.core.records import BufferRecord, OpRecord
from planner.recording.pytorch.call_log import Call, CallLog, Operand, Storage

ALIGNMENT = 512  # PyTorch's on a GPU


@dataclass
class _Version:
    """What a storage holds now, and the buffers that name parts of it."""

    buffer: BufferRecord
    is_source: bool
    names: dict[Operand, BufferRecord] = field(default_factory=dict)


def _ids(buffers: Iterable[BufferRecord]) -> list[str]:
    return list(dict.fromkeys(buffer.id for buffer in buffers))


class _Restatement:
    def __init__(self, log: CallLog, device: torch.device) -> None:
        self.buffers: list[BufferRecord] = []
        self.ops: list[OpRecord] = []
        self._device = device
        self._current: dict[Storage, _Version] = {}
        self._call_of_op: list[int] = []
        made = {storage for call in log.calls for storage in call.created}
        for storage in log.storages:
            if storage.device == device and storage not in made:
                self._new_version(storage, is_source=True)
        for time, call in enumerate(log.calls):
            if op := self._restate(call):
                self.ops.append(op)
                self._call_of_op.append(time)
        for storage, version in self._current.items():
            self._set_lifetime(storage, version)

    def _restate(self, call: Call) -> OpRecord | None:
        inputs, written, outputs = map(self._here, (call.inputs, call.written, call.outputs))
        if not (inputs or outputs) or (call.is_view and set(outputs) <= set(inputs)):
            return None
        if call.operator.name == "set_" and not call.created:
            return None  # a view of a storage that is no operand; it is named when it is read
        read = {operand: self._name(operand) for operand in inputs}
        made, updated = [], []
        for storage in call.created:
            if storage.device == self._device:
                made.append(self._new_version(storage).buffer)
        replaced = []
        for storage in dict.fromkeys(operand.storage for operand in written):
            old = self._current[storage]
            if storage in call.created:
                continue
            if old.is_source:
                updated.append(old.buffer)
                continue
            replaced.append(old.buffer)
            made.append(self._new_version(storage).buffer)
            made[-1].overwrites = old.buffer.id
        for operand in dict.fromkeys(outputs):
            if call.is_view or (operand.storage in call.created and not self._claim(operand)):
                made.append(self._new_view(operand))
        for operand in written:
            self._claim(operand)

        returned = {
            operand: self._current[operand.storage].names.get(operand) for operand in outputs
        }
        for operand in self._here(call.differentiable):
            for buffer in filter(None, (read.get(operand), returned.get(operand))):
                buffer.requires_grad = True
        saved = [
            returned.get(operand) or read.get(operand) or self._current[operand.storage].buffer
            for operand in self._here(call.saved)
        ]
        op = OpRecord(
            call.operator.name,
            _ids([*replaced, *read.values(), *updated]),
            _ids(made),
            call.cost,
            recomputable=not (call.random or call.operator.is_collective),
            updates=_ids(updated),
            repeat_skips_updates=bool(updated) and call.operator.is_batch_norm,
            elementwise=call.operator.is_elementwise,
        )
        op.saves = [name for name in _ids(saved) if name in op.inputs or name in op.outputs]
        for buffer in made:  # a write to a slice carries the gradient of the whole
            buffer.requires_grad |= bool(
                buffer.overwrites and set(call.differentiable) & {*written}
            )
        return op

    def _here(self, operands: list[Operand]) -> list[Operand]:
        return [operand for operand in operands if operand.storage.device == self._device]

    def _new_buffer(self) -> BufferRecord:
        self.buffers.append(BufferRecord(f"t{len(self.buffers)}"))
        return self.buffers[-1]

    def _new_version(self, storage: Storage, is_source: bool = False) -> _Version:
        buffer = self._new_buffer()
        buffer.size, buffer.kind = storage.size, storage.kind
        self._current[storage] = _Version(buffer, is_source)
        return self._current[storage]

    def _claim(self, operand: Operand) -> bool:
        """The first tensor that spans a version goes by the version's own name."""
        version = self._current[operand.storage]
        if version.names or operand.span != (0, operand.storage.size):
            return False
        version.names[operand] = version.buffer
        return True

    def _new_view(self, operand: Operand) -> BufferRecord:
        version, view = self._current[operand.storage], self._new_buffer()
        view.view_of = version.buffer.id
        start, size = operand.span
        if size < operand.storage.size and start + size <= operand.storage.size:
            view.view_offset, view.view_size = start, size
        version.names[operand] = view
        return view

    def _name(self, operand: Operand) -> BufferRecord:
        names = self._current[operand.storage].names
        return (
            names[operand] if operand in names or self._claim(operand) else self._new_view(operand)
        )

    def _set_lifetime(self, storage: Storage, version: _Version) -> None:
        buffer = version.buffer
        if version.is_source and storage.size <= ALIGNMENT:
            return  # holding a scalar throughout costs nothing, and lets its readers be repeated
        if version.is_source and storage.born is not None:
            buffer.start = bisect_left(self._call_of_op, storage.born)
        if storage.freed is not None:
            buffer.end = max(bisect_left(self._call_of_op, storage.freed), (buffer.start or 0) + 1)
        elif not version.is_source:
            buffer.keep = True


def restate(log: CallLog, device: torch.device) -> tuple[list[BufferRecord], list[OpRecord]]:
    """The part of the log that touches one device."""
    restatement = _Restatement(log, device)
    return restatement.buffers, restatement.ops
