"""What a tensor of the step points at while its data is dropped."""

import mmap
import os
import weakref

import numpy as np
import torch

from planner.pytorch_internals import running


class EmptyPages:
    """Addresses that take no memory. A debugger that prints a dropped tensor must not crash."""

    def __init__(self, size: int) -> None:
        self._file = -1
        if hasattr(os, "memfd_create"):
            self._file = os.memfd_create("planner-empty-pages")
            weakref.finalize(self, os.close, self._file)
            os.ftruncate(self._file, max(size, 1))
        self._pages = np.frombuffer(mmap.mmap(self._file, max(size, 1)), np.uint8)
        self._address = self._pages.ctypes.data

    @property
    def was_read(self) -> bool:
        """The file gains a block when a page is first touched, by whatever code or thread."""
        return self._file >= 0 and os.fstat(self._file).st_blocks > 0

    def empty_out(self, memory: running.Memory) -> None:
        """Frees the storage's bytes. Tensors on it keep their shapes, and can still be viewed."""
        device: torch.device = memory.device
        running.swap_contents(
            memory, running.sealed_storage(self._address, device, memory.nbytes())
        )
        memory.empty_pages = self  # type: ignore[attr-defined]  # keeps the pages mapped
