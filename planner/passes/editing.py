"""What the passes share: a trace as editable records, and the way back."""

from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate

from planner.core.errors import InputError, quote
from planner.core.records import BufferRecord, buffer_records, op_records, tabulate
from planner.core.trace import Trace

GRADIENT_KINDS = ("gradient", "parameter-gradient")


class Draft:
    """The lookups describe the trace that it was made from, and do not follow edits."""

    def __init__(self, trace: Trace) -> None:
        ids = trace.buffers.ids
        self.trace = trace
        self.buffers = {buffer.id: buffer for buffer in buffer_records(trace.buffers)}
        self.ops = op_records(trace.ops, ids)
        self._storage = dict(zip(ids, (ids[row] for row in trace.storage.tolist()), strict=True))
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
            if any(self.buffers[name].kind in GRADIENT_KINDS for name in op.outputs)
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
        self.buffers = remaining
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
        return replace(
            self.trace, buffers=buffers, ops=ops, history=None, recorded_reserved_bytes=None
        )
