"""Getting a rehearsal through when the plain step does not fit on the device."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

from planner.execution.pytorch.operands import allocate

Result = TypeVar("Result")


class Spiller:
    """Moves idle storages to the host when an allocation fails, and back when they are used."""

    def __init__(self) -> None:
        # Both are by address; the first is in order of last use.
        self._resident: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._spilled: dict[int, tuple[weakref.ref[Any], torch.UntypedStorage]] = {}

    def offer(self, memories: Iterable[torch.UntypedStorage]) -> None:
        """These may be spilled from now on."""
        self._resident.update({memory._cdata: memory for memory in memories if memory.resizable()})

    def withdraw(self, memories: list[torch.UntypedStorage]) -> None:
        """These must stay in place from now on."""
        self.with_room(memories, lambda: None)
        for memory in memories:
            self._resident.pop(memory._cdata, None)

    def with_room(self, needed: list[torch.UntypedStorage], work: Callable[[], Result]) -> Result:
        while True:
            try:
                for memory in needed:
                    self._touch(memory)
                return work()
            except torch.OutOfMemoryError:
                if not self._spill_some(but={memory._cdata for memory in needed}):
                    raise

    def bring_back_all(self) -> None:
        for reference, _ in list(self._spilled.values()):
            if (memory := reference()) is not None:
                self._touch(memory)

    def _touch(self, memory: Any) -> None:
        address = memory._cdata
        if address in self._spilled:
            copy = self._spilled[address][1]
            with _disable_current_modes():
                memory.resize_(copy.nbytes()).copy_(copy)
            del self._spilled[address]
            self._resident[address] = memory
        elif self._resident.pop(address, None) is not None:
            self._resident[address] = memory

    def _spill_some(self, but: set[int]) -> bool:
        """The older half of the bytes: less would rarely leave a large enough gap."""
        idle = [memory for address, memory in self._resident.items() if address not in but]
        wanted = sum(memory.nbytes() for memory in idle) / 2
        for memory in idle:
            wanted -= memory.nbytes()
            self._spill(memory)
            if wanted < 0:
                break
        return bool(idle)

    def _spill(self, memory: Any) -> None:
        address, spilled = memory._cdata, self._spilled
        with _disable_current_modes():
            copy = allocate(memory.nbytes(), "cpu").copy_(memory)
        spilled[address] = weakref.ref(memory, lambda _: spilled.pop(address, None)), copy
        del self._resident[address]
        memory.resize_(0)
