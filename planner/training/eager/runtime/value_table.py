"""Which of one call's values have their data, and which storage of the step's each belongs to."""

import torch

from planner.pytorch_internals.dispatch import storage_key
from planner.pytorch_internals.running import Memory
from planner.training.eager.capture.recording import Action
from planner.training.eager.capture.spilling import Spiller
from planner.training.eager.lowering.program import State, Version
from planner.training.eager.runtime.empty_pages import EmptyPages
from planner.training.eager.runtime.offloading import Offloader
from planner.training.eager.runtime.values import (
    SavedCall,
    Value,
    can_recompute,
    dependencies,
    recompute,
)


class ValueTable:
    """It keeps every saved call, so that any dropped value can be recomputed."""

    def __init__(self, empty_pages: EmptyPages, offloader: Offloader) -> None:
        self.versions: dict[Version, Value] = {}
        self.saved_calls: dict[int, SavedCall] = {}
        self._empty_pages, self._offloader = empty_pages, offloader
        self._by_key: dict[int, Value] = {}
        self._latest: dict[int, Value] = {}  # by storage number

    def find(self, key: int) -> Value | None:
        value = self._by_key.get(key)
        return (
            value if value and value.owner and value.owner() is not None else None
        )  # keys are reused

    def has_seen(self, key: int) -> bool:
        return key in self._by_key

    def add_source(self, number: int, memory: Memory) -> Value:
        value = self._by_key[storage_key(memory)] = self._latest[number] = Value(
            number, None, memory
        )
        return value

    def add_results(
        self, time: int, action: Action, inputs: list[Value], results: list[torch.Tensor]
    ) -> dict[int, Value]:
        """The new value of each storage that the action has written or made."""
        memories: dict[int, tuple[Memory, bool]] = {}
        for use, old in zip(action.inputs, inputs, strict=True) if action.written else ():
            if use.storage in action.written and (memory := old.held_by_step()) is not None:
                memories[use.storage] = memory, old.in_arena
                old.forget()
        for use, tensor in zip(action.outputs, results, strict=False):
            if use.storage in action.created:
                memories[use.storage] = tensor.untyped_storage(), False
        outputs = {}
        for number, (memory, in_arena) in memories.items():
            value = outputs[number] = Value(number, time, memory, in_arena)
            self._by_key[storage_key(memory)] = value
            self._latest[number] = self.versions[time, number] = value
        return outputs

    def evict(self, value: Value, offload: bool) -> None:
        """Frees its bytes, even if the step holds it."""
        was_there, value.memory = value.memory is not None, None
        if was_there and (owner := value.held_by_step()) is not None:
            if offload and not value.offloaded:
                value.offloaded = self._offloader.offload(owner)
            self._empty_pages.empty_out(owner)

    def forget_source(self, number: int) -> None:
        if (value := self._latest.get(number)) and not value.is_shared:
            value.forget()

    def alive(self) -> dict[int, Memory]:
        held = ((number, value.held_by_step()) for number, value in self._latest.items())
        return {number: memory for number, memory in held if memory is not None}

    def dropped(self) -> set[Value]:
        """The values that the step holds and that have no data."""
        return {value for value in self._latest.values() if value.is_dropped()}

    def release_all(self) -> None:
        for value in (*self.versions.values(), *self._latest.values()):
            value.release()

    def materialize(self, planned: set[int], spiller: Spiller) -> None:
        """Gives every tensor that the step holds its data, in memory of its own."""
        values = (value for number, value in self._latest.items() if number in planned)
        spiller.offer(value.memory for value in values if value.memory is not None)
        recompute(self.dropped(), self.saved_calls, spiller, Value.release)
        self.release_all()
        for value in self._latest.values():
            if value.in_arena and value.memory is not None:
                spiller.with_room([], value.leave_arena)
                spiller.offer([value.memory])

    def become(self, state: State, planned: set[int]) -> bool:
        """Holds what another program would by now, if all of it can be had."""
        held = {self.versions[version] for version in state.held}
        held |= {
            v for n, v in self._latest.items() if n not in planned and n not in state.freed_sources
        }
        dropped = {self.versions[version]: offload for version, offload in state.dropped.items()}
        # Whatever else the step holds needs its data, if only to be offloaded.
        wanted = held | {value for value in self.dropped() if dropped.get(value, True)}
        if not can_recompute(wanted, self.saved_calls):
            return False

        def settle(value: Value) -> None:
            if value in dropped:
                self.evict(value, dropped[value])
            elif value not in held:
                value.release()

        # Each goes as soon as it can, so that the call does not hold both programs' values at once.
        still_needed = dependencies(wanted, self.saved_calls) | wanted
        for value in set(self.versions.values()) - still_needed:
            settle(value)
        recompute(wanted, self.saved_calls, None, settle)
        for value in wanted:
            settle(value)
        return True
