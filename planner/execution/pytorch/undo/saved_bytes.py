"""The contents of tensors and arrays, saved whether or not anything is seen to write them."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from planner.pytorch_internals import running
from planner.pytorch_internals.running import Memory

# Beyond this many bytes of copies, the rest is frozen weights and data sets. A checksum watches it.
_COPY_ALLOWANCE = 2**30
_CHUNK_BYTES = 2**24


def _array_checksum(array: NDArray[Any]) -> int:
    rows, total = np.atleast_1d(array), 0
    step = max(_CHUNK_BYTES * len(rows) // max(rows.nbytes, 1), 1)
    for first in range(0, len(rows), step):
        total = zlib.crc32(rows[first : first + step].tobytes(), total)
    return total


class _SavedArray:
    def __init__(self, array: NDArray[Any]) -> None:
        self.size, self._array = array.nbytes, array
        self.name = f"an array of shape {array.shape}"
        self.copy: Any = None

    def checksum(self) -> object:
        return _array_checksum(self._array)

    def save(self) -> None:
        self.copy = self._array.copy()

    def restore(self) -> None:
        if self._array.tobytes() != self.copy.tobytes():
            np.copyto(self._array, self.copy)


class _SavedStorage:
    def __init__(self, memory: Memory) -> None:
        self.size, self._memory = memory.nbytes(), memory
        self.name = f"a tensor of {self.size} bytes"
        self._on_host = memory.device.type == "cpu"
        self.copy: Any = None

    def checksum(self) -> object:
        if self._on_host:
            return _array_checksum(running.as_array(self._memory))
        words = running.bytes_of(self._memory)[: self._memory.nbytes() // 8 * 8].view(torch.int64)
        return int(words.sum())

    def save(self) -> None:
        memory = self._memory
        self.copy = (
            running.as_array(memory).copy() if self._on_host else running.bytes_of(memory).cpu()
        )

    def restore(self) -> None:
        if self._memory.nbytes() != self.size:
            running.resize(self._memory, self.size)
        if not self._on_host:
            running.bytes_of(self._memory).copy_(self.copy)
        elif not np.array_equal(
            now := running.as_array(self._memory), self.copy
        ):  # it may be read-only
            np.copyto(now, self.copy)


class SavedBytes:
    def __init__(self) -> None:
        self._saved: dict[int, _SavedArray | _SavedStorage] = {}  # by the id of its owner
        self._checksums: dict[int, object] = {}

    def add_array(self, array: NDArray[Any]) -> None:
        if array.flags.writeable:
            self._saved.setdefault(id(array), _SavedArray(array))

    def add_storage(self, memory: Memory) -> bool:
        """Whether it has bytes to save, or room for them."""
        has_data = memory.device.type != "meta" and (
            not memory.nbytes() or running.address_of(memory) != 0
        )
        if has_data:
            self._saved.setdefault(id(memory), _SavedStorage(memory))
        return has_data

    def save_added(self) -> None:
        allowance = _COPY_ALLOWANCE
        for key, saved in sorted(self._saved.items(), key=lambda pair: pair[1].size):
            if saved.copy is None:
                allowance -= saved.size
                if allowance >= 0:
                    saved.save()
                else:
                    self._checksums[key] = saved.checksum()

    def save_now(self, memory: Memory) -> None:
        """Whatever its size, since it is likely to be written."""
        if self.add_storage(memory) and self._saved[id(memory)].copy is None:
            self._saved[id(memory)].save()

    def restore(self) -> Iterator[str]:
        """Yields the name of each that has changed and cannot be put back."""
        for saved in self._saved.values():
            if saved.copy is not None:
                saved.restore()
        for key, checksum in self._checksums.items():
            if self._saved[key].checksum() != checksum:
                yield self._saved[key].name
