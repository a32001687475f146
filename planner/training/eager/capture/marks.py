"""Noticing compiled code that takes a storage's address, as a C++ extension does."""

import weakref
from collections.abc import Iterable
from contextlib import suppress

from planner.pytorch_internals import running
from planner.pytorch_internals.dispatch import storage_key
from planner.pytorch_internals.running import Memory


class Marks:
    """Storages are marked between operators. A mark that is gone shows an access outside them."""

    def __init__(self) -> None:
        self._marked: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()

    def all(self) -> list[Memory]:
        return list(self._marked.values())

    def put(self, memories: Iterable[Memory]) -> None:
        for memory in memories:
            if memory.nbytes():
                with suppress(RuntimeError):  # pinned host memory cannot carry one
                    running.mark(memory)
                    self._marked[storage_key(memory)] = memory

    def take(self, memories: Iterable[Memory]) -> tuple[list[Memory], list[Memory]]:
        """Of those that were marked: the ones that still were, and the ones that were not."""
        intact: list[Memory] = []
        accessed: list[Memory] = []
        for memory in memories:
            if self._marked.pop(storage_key(memory), None) is not None:
                (intact if running.unmark(memory) else accessed).append(memory)
        return intact, accessed
