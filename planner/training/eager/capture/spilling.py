"""Getting an unplanned call through when it does not fit on the device."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from planner.pytorch_internals import running
from planner.pytorch_internals.dispatch import storage_key
from planner.pytorch_internals.running import Memory
from planner.training.eager.operands import allocate

Result = TypeVar("Result")


class Spiller:
    """Moves idle storages to the host when an allocation fails, and back when they are used."""

    def __init__(self) -> None:
        # All are by the storage's key; the first is in order of last use.
        self._resident: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._spilled: dict[int, tuple[weakref.ref[Any], Memory]] = {}
        self.before_moving: Callable[[Memory], object] = id

    def offer(self, memories: Iterable[Memory]) -> None:
        """These may be spilled from now on."""
        self._resident.update({storage_key(m): m for m in memories if m.resizable()})

    def withdraw(self, memories: list[Memory]) -> None:
        """These must stay in place from now on."""
        self.with_room(memories, lambda: None)
        for memory in memories:
            self._resident.pop(storage_key(memory), None)

    def with_room(self, needed: list[Memory], work: Callable[[], Result]) -> Result:
        while True:
            try:
                for memory in needed:
                    self._touch(memory)
                return work()
            except torch.OutOfMemoryError:
                if not self._spill_some(but=set(map(storage_key, needed))):
                    raise

    def bring_back_all(self) -> None:
        for reference, _ in list(self._spilled.values()):
            if (memory := reference()) is not None:
                self._touch(memory)

    def _touch(self, memory: Memory) -> None:
        key = storage_key(memory)
        if key in self._spilled:
            copy = self._spilled[key][1]
            with running.kernels_only():
                running.resize(memory, copy.nbytes())
                memory.copy_(copy)
            del self._spilled[key]
            self._resident[key] = memory
        elif self._resident.pop(key, None) is not None:
            self._resident[key] = memory

    def _spill_some(self, but: set[int]) -> bool:
        """The older half of the bytes: less would rarely leave a large enough gap."""
        idle = [memory for key, memory in self._resident.items() if key not in but]
        wanted = sum(memory.nbytes() for memory in idle) / 2
        for memory in idle:
            wanted -= memory.nbytes()
            self._spill(memory)
            if wanted < 0:
                break
        return bool(idle)

    def _spill(self, memory: Memory) -> None:
        self.before_moving(memory)
        key, spilled = storage_key(memory), self._spilled
        with running.kernels_only():
            copy = allocate(memory.nbytes(), "cpu").copy_(memory)
        spilled[key] = weakref.ref(memory, lambda _: spilled.pop(key, None)), copy
        self._resident.pop(key, None)
        running.resize(memory, 0)
