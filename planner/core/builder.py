"""Turns calls on storages that change in place into a trace, where each buffer is written once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from planner.core.records import BufferRecord, OpRecord, tabulate
from planner.core.tables import Buffers, Ops


class Storage(Protocol):
    """A block of the program's memory. It must hash by identity."""

    size: int
    kind: str


class Window(Protocol):
    """A tensor: one way to see a storage. Equal windows go by one name."""

    @property
    def storage(self) -> Storage: ...
    @property
    def span(self) -> tuple[int, int]: ...  # its first byte, and the bytes from there to its last
    @property
    def shape(self) -> tuple[int, ...] | None: ...
    @property
    def strides(self) -> tuple[int, ...] | None: ...
    @property
    def dtype(self) -> object: ...


@dataclass
class Version:
    """What a storage holds between two writes, and the buffers that name parts of it."""

    whole: BufferRecord
    maker: OpRecord | None  # None for a source
    names: dict[Window, BufferRecord] = field(default_factory=dict)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= max(length, 1)
    return tuple(reversed(strides))


def is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    pairs = zip(shape, strides, contiguous_strides(shape), strict=True)
    return all(length == 1 or stride == dense for length, stride, dense in pairs)


def _describe(buffer: BufferRecord, window: Window) -> None:
    shape, strides = window.shape, window.strides
    buffer.shape = shape
    buffer.strides = strides if shape and strides and not is_contiguous(shape, strides) else None
    buffer.dtype = None if window.dtype is None else str(window.dtype).removeprefix("torch.")


class TraceBuilder:
    """The order in which it numbers buffers enters the digests of imported files: keep it."""

    def __init__(self) -> None:
        self.buffers: list[BufferRecord] = []
        self.ops: list[OpRecord] = []
        self.current: dict[Storage, Version] = {}

    def tables(self) -> tuple[Buffers, Ops]:
        return tabulate(self.buffers, self.ops)

    def add_source(self, storage: Storage) -> BufferRecord:
        """A storage that no call makes becomes a source by itself, when it is first read."""
        return self._new_version(storage, None)

    def add_op(
        self,
        op: OpRecord,
        reads: Sequence[Window],
        writes: Sequence[Storage] = (),
        creates: Sequence[Storage] = (),
        returns: Sequence[Window] = (),
        workspace: int = 0,
    ) -> dict[Window, BufferRecord]:
        """Fills in `op`'s inputs, outputs and updates, and gives the buffer of each window read.

        Each storage in `writes` must be that of a window in `reads`.
        """
        read = {window: self.name(window) for window in reads}
        op.inputs = [buffer.id for buffer in read.values()]
        names_in = defaultdict(list)
        for window, buffer in read.items() if writes else ():
            names_in[window.storage].append(buffer.id)
        for storage in writes:
            old = self.current[storage]
            if old.maker is None:
                op.updates += names_in[storage]
            else:
                op.inputs.append(old.whole.id)
                op.outputs.append(self._new_version(storage, op).id)
                self.buffers[-1].overwrites = old.whole.id
        op.outputs += [self._new_version(storage, op).id for storage in creates]
        for window in dict.fromkeys(returns):
            if window.storage in creates and self.claim(window):
                continue
            if window.storage not in writes and window not in read:
                op.outputs.append(self._new_view(window).id)
        if workspace:
            op.outputs.append(self._new_buffer(workspace, "workspace").id)
        op.inputs = list(dict.fromkeys(op.inputs))
        self.ops.append(op)
        return read

    def name(self, window: Window) -> BufferRecord:
        """The buffer that a call would read now."""
        if window.storage not in self.current:
            self.add_source(window.storage)
        known = self.current[window.storage].names.get(window)
        return known or self.claim(window) or self._new_view(window)

    def claim(self, window: Window) -> BufferRecord | None:
        """The first tensor that spans a version goes by the version's own name."""
        version = self.current[window.storage]
        if version.names or window.span != (0, window.storage.size):
            return None
        version.names[window] = version.whole
        _describe(version.whole, window)
        return version.whole

    def _new_buffer(self, size: int | None = None, kind: str = "unknown") -> BufferRecord:
        self.buffers.append(BufferRecord(f"t{len(self.buffers)}", size, kind))
        return self.buffers[-1]

    def _new_version(self, storage: Storage, maker: OpRecord | None) -> BufferRecord:
        self.current[storage] = Version(self._new_buffer(storage.size, storage.kind), maker)
        return self.buffers[-1]

    def _new_view(self, window: Window) -> BufferRecord:
        version, view = self.current[window.storage], self._new_buffer()
        view.view_of = version.whole.id
        start, size = window.span
        end = min(start + size, window.storage.size)
        start = min(start, end)
        if end - start < window.storage.size:
            view.view_offset, view.view_size = start, end - start
        _describe(view, window)
        version.names[window] = view
        return view
