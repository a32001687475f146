"""What the passes share: a trace as editable records, and the way back."""

from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate
from typing import Any

from planner.core.errors import InputError, quote
from planner.core.records import BufferRecord, OpRecord, buffer_records, op_records, tabulate
from planner.core.rowwise import position
from planner.core.trace import Trace
from planner.passes.baseline import BEFORE_SPLIT

GRADIENT_KINDS = ("gradient", "parameter-gradient")


class Draft:
    """The lookups describe the trace that it was made from, and do not follow edits."""

    def __init__(self, trace: Trace) -> None:
        ids = trace.buffers.ids
        self.trace = trace
        self.does_other_work = False  # than the recorded step, which a split is measured against
        self.buffers = {buffer.id: buffer for buffer in buffer_records(trace.buffers)}
        self.ops = op_records(trace.ops, ids)
        storages = (ids[row] for row in trace.storage.tolist())
        self._storage: dict[str, str] = dict(zip(ids, storages, strict=True))
        self.producer = {name: at for at, op in enumerate(self.ops) for name in op.outputs}
        self.readers: dict[str, list[int]] = {}  # by storage, in order
        for at, op in enumerate(self.ops):
            for storage in dict.fromkeys(map(self._storage.__getitem__, op.inputs)):
                self.readers.setdefault(storage, []).append(at)
        self.kept = {self._storage[name] for name, buffer in self.buffers.items() if buffer.keep}

    def storage(self, name: str) -> BufferRecord:
        return self.buffers[self._storage[name]]

    def storage_id(self, name: str) -> str:
        return self._storage.get(name, name)

    def extent(self, name: str) -> int:
        """The bytes that a buffer covers, be it a view or not."""
        buffer = self.buffers[name]
        if buffer.view_size is not None:
            return buffer.view_size
        return (self.storage(name).size or 0) - buffer.view_offset

    def unused_id(self, wish: str) -> str:
        name, clashes = wish, 1
        while name in self.buffers:
            clashes += 1
            name = f"{wish}{clashes}"
        return name

    def add(self, buffer: BufferRecord) -> str:
        self.buffers[buffer.id] = buffer
        self._storage[buffer.id] = self._storage[buffer.view_of] if buffer.view_of else buffer.id
        return buffer.id

    def need_operators(self) -> None:
        if not self.ops:
            raise InputError(f"it needs operators, and {quote(self.trace.name)} has none")

    def backward_start(self) -> int:
        """The first operator of the backward pass; the number of operators if there is none."""
        by_kind = (
            at
            for at, op in enumerate(self.ops)
            if op.phase == "backward"
            or any(self.buffers[name].kind in GRADIENT_KINDS for name in op.outputs)
        )
        by_name = (at for at, op in enumerate(self.ops) if "backward" in op.name.lower())
        return min(next(by_kind, len(self.ops)), next(by_name, len(self.ops)))

    def free_after_last_read(self, storages: Collection[str]) -> None:
        """Forget when the recorded program freed these outputs."""
        for name, buffer in self.buffers.items():
            storage = self._storage[name]
            if storage in storages and storage in self.producer:
                buffer.end = None

    def remove(self, ops: Collection[int], storages: Collection[str]) -> None:
        """Take out these operators with their outputs, and these storages with their views."""
        gone = {name for at in ops for name in self.ops[at].outputs}.union(storages)
        remaining = {
            name: buffer
            for name, buffer in self.buffers.items()
            if name not in gone and self._storage[name] not in gone
        }
        for name, buffer in remaining.items():
            if buffer.view_of is not None and buffer.view_of not in remaining:
                buffer.view_of = self._storage[name]
            if buffer.overwrites not in remaining:
                buffer.overwrites = None
        for op in self.ops:
            results = (name for name in op.outputs if self.buffers[name].kind != "workspace")
            if op.arguments and not all(
                name in remaining for name in [*arguments_of(op), *results]
            ):
                op.arguments = None  # it is no longer the call that they describe
        self.buffers = remaining
        self.does_other_work |= bool(ops)
        if not self.ops:
            return

        new_time = [0, *accumulate(at not in ops for at in range(len(self.ops)))]
        self.ops = [op for at, op in enumerate(self.ops) if at not in ops]
        if not self.ops:
            raise InputError(f"it leaves {quote(self.trace.name)} without operators")
        for op in self.ops:
            for names in (op.inputs, op.outputs, op.updates, op.saves):
                names[:] = [name for name in names if name in remaining]
        for buffer in remaining.values():
            if buffer.start is not None:
                buffer.start = new_time[buffer.start]
            if buffer.end is not None:
                end = new_time[min(buffer.end, len(new_time) - 1)]
                buffer.end = max(end, (buffer.start or 0) + 1)

    def finished(self) -> Trace:
        """What an allocator did with the recorded program says nothing about the new one."""
        buffers, ops = tabulate(list(self.buffers.values()), self.ops)
        source = dict(self.trace.source)
        if self.does_other_work:
            source.pop(BEFORE_SPLIT, None)
        forgotten: dict[str, Any] = {"history": None, "recorded_reserved_bytes": None}
        return replace(self.trace, buffers=buffers, ops=ops, source=source, **forgotten)


def arguments_of(op: OpRecord) -> list[str]:
    """Its inputs, less the old version that an operator working in place also lists."""
    values = [v for a in (op.arguments or {}).values() for v in (a if isinstance(a, list) else [a])]
    named = [at for at in map(position, values) if at is not None]
    return op.inputs[: max(named, default=-1) + 1]


def only_views(draft: Draft, op: OpRecord) -> bool:
    return bool(op.outputs) and all(draft.buffers[name].view_of for name in op.outputs)
