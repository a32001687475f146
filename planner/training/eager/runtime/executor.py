"""Following a program through one call, for as long as the step does what the program expects."""

import weakref
from functools import partial
from typing import Any

import torch

from planner.pytorch_internals import running
from planner.pytorch_internals.dispatch import storage_key
from planner.pytorch_internals.running import Memory
from planner.recording.pytorch.operators import (
    Arguments,
    Keywords,
    Operator,
    dense_parts,
    tensors_in,
)
from planner.training.eager.capture.recording import Action, Prefix, Recording, StorageFacts
from planner.training.eager.capture.spilling import Spiller
from planner.training.eager.lowering.program import Instruction, Program
from planner.training.eager.operands import TensorRef, allocate, constants, substitute
from planner.training.eager.runtime.value_table import ValueTable
from planner.training.eager.runtime.values import HOLE, SavedCall, Value, copy_of, run_into
from planner.training.eager.settings import RandomState, Settings

KEPT = "it kept a tensor that it was to drop"


class Departure(Exception):  # noqa: N818 (it is no error)
    """The step is about to do something else. Nothing has been lost, and nothing done twice."""


class Executor:
    """`saved_calls` names the actions that any program that it may switch to could repeat."""

    def __init__(
        self, program: Program, arena: Memory | None, table: ValueTable, saved_calls: set[int]
    ) -> None:
        self._saved_calls = saved_calls
        self._program, self._arena, self._table = program, arena, table
        self._time = self._position = 0  # how many actions and how many instructions have run
        self._unsettled: Instruction | None = None  # its frees wait for the step's own
        self._accesses: list[tuple[int, int, bool]] = []
        self._watchers: list[weakref.ref[Memory]] = []
        self.freed_gradients: list[StorageFacts] = []

    def watch(self, gradients: list[Memory]) -> None:
        """The last call's gradients take memory until the step drops them, though none is read."""
        for memory in gradients:
            facts = StorageFacts(memory.nbytes(), memory.device, "parameter-gradient", None, None)
            freed = partial(Executor._on_freed, weakref.ref(self), storage_key(memory), facts)
            self._watchers.append(weakref.ref(memory, freed))

    @staticmethod
    def _on_freed(owner: "weakref.ref[Executor]", key: int, facts: StorageFacts, _: object) -> None:
        if (self := owner()) and self._time and not self._table.has_seen(key):
            facts.freed = self._time
            self.freed_gradients.append(facts)

    def run(
        self, operator: Operator, args: Arguments, kwargs: Keywords, holders: tuple[int, ...] | None
    ) -> Any:
        self._catch_up()
        program, time = self._program, self._time
        if (
            time == len(program.first_runs)
            or program.recording.actions[time].operator is not operator
        ):
            raise Departure(f"it ran {operator.name}, {self._expectation()}")
        action, instruction = program.recording.actions[time], program.instructions[self._position]
        tensors = operator.tensors(args, kwargs)
        if action.opaque:
            tensors = list(dense_parts(tensors))
        inputs = self._inputs(action, tensors)
        if instruction.offsets or (time in self._saved_calls and program.repeatable[time]):
            self._check_call(action, tensors, args, kwargs)
            result = self._first_run(action, instruction, args, kwargs, tensors, inputs, holders)
        else:  # it makes nothing that is planned, so its shapes and arguments do not matter
            result = operator.function(*args, **kwargs)
            if action.created or any(value.is_saved for value in inputs):
                made = [*dense_parts(tensors_in([result]))] if action.created else []
                self._table.add_results(time, action, inputs, made)
        self._unsettled = instruction
        self._position += 1
        self._time += 1
        return result

    def cares_about(self, memory: Memory) -> bool:
        return self._table.find(storage_key(memory)) is not None

    def notice(self, memory: Memory, method: str, may_write: bool) -> None:
        """The step is about to reach these bytes without an operator."""
        if (value := self._table.find(storage_key(memory))) is None:
            return
        access = self._time, value.number, may_write
        if not self._program.allows(*access):
            raise Departure(f"it called {method} on a tensor that only operators were to read")
        self._accesses.append(access)
        if may_write:  # no saved call may read it now
            value.forget()
            self._table.add_source(value.number, memory)

    def finish(self) -> bool:
        """Whether the step, which has returned, has let go of all the planned tensors."""
        if self._table.dropped():
            return False
        self._table.release_all()
        return self._program.planned.isdisjoint(self._table.alive())

    def leave(self, spiller: Spiller) -> Prefix:
        self._table.materialize(self._program.planned, spiller)
        self._arena, self._watchers = None, []
        alive = self._table.alive()
        return Prefix(
            self._program.recording.until(self._time, set(alive)), alive, self.freed_gradients
        )

    def could_be_on(
        self, other: Recording, call: tuple[Operator, list[torch.Tensor]] | None
    ) -> bool:
        """Whether it agrees with this call so far, and with the operator that comes next."""
        time = self._time
        if call is not None:
            if time >= len(other.actions) or other.actions[time].operator is not call[0]:
                return False
            action = other.actions[time]
            if not (action.opaque or all(map(TensorRef.describes, action.inputs, call[1]))):
                return False
        return other.outline[:time] == self._program.recording.outline[:time]

    def switch(self, other: Program) -> bool:
        """Go on with the program of a recording that `could_be_on` has passed, if that can be."""
        assert self._arena is None, "a step with several branches has no arena"
        has_saved_calls = all(
            at in self._table.saved_calls for at in other.needs_saving if at < self._time
        )
        if not (has_saved_calls and all(other.allows(*access) for access in self._accesses)):
            return False
        state = other.state_before(self._time)
        if not self._table.become(state, other.planned):
            return False
        self._program, self._position = other, state.position
        self._unsettled = None
        return True

    def _catch_up(self) -> None:
        """Runs the instructions that come before the next first run."""
        instructions = self._program.instructions
        while True:
            if self._unsettled:
                self._settle(self._unsettled)
                self._unsettled = None
            if self._position == len(instructions):
                return
            instruction = instructions[self._position]
            if instruction.action is not None:
                if not instruction.is_repeat:
                    return
                self._repeat(self._table.saved_calls[instruction.action], instruction)
            self._unsettled = instruction
            self._position += 1

    def _settle(self, instruction: Instruction) -> None:
        table, versions = self._table, self._table.versions
        for version in instruction.let_go:
            if versions[version].is_dropped():
                raise Departure(KEPT)
        for version in instruction.evictions:
            table.evict(versions[version], self._program.dropped_early.get(version, False))
        for version in instruction.frees:
            if not versions[version].release():
                raise Departure(KEPT)
        for number in instruction.source_frees:
            table.forget_source(number)

    def _inputs(self, action: Action, tensors: list[torch.Tensor]) -> list[Value]:
        if len(tensors) != len(action.inputs):
            raise Departure(f"it gave {action.operator.name} other arguments")
        find, values = self._table.find, []
        for tensor, use in zip(tensors, action.inputs, strict=True):
            value = find(running.key_of_tensor(tensor)) if running.has_storage(tensor) else None
            if value is None or value.number != use.storage:
                value = self._as_source(value, use.storage, tensor)
            if value.is_shared and value.is_saved and use.storage in action.written:
                self._check_nothing_is_planned()
            values.append(value)
        return values

    def _check_call(
        self, action: Action, tensors: list[torch.Tensor], args: Arguments, kwargs: Keywords
    ) -> None:
        operator = action.operator
        if not (
            all(map(running.is_plain, tensors))
            and all(map(TensorRef.describes, action.inputs, tensors))
        ):
            raise Departure(f"it ran {operator.name} on {_shapes(tensors)}, {self._expectation()}")
        if operator.is_random(args, kwargs) != action.random or (
            operator.is_batch_norm and bool(operator.written(args, kwargs)) != bool(action.written)
        ):
            raise Departure(f"it ran {operator.name} in another mode")

    def _as_source(self, known: Value | None, number: int, tensor: torch.Tensor) -> Value:
        """Any of the caller's tensors may stand for any other, as labels often do for inputs."""
        planned = self._program.planned
        if (
            number in planned
            or (known and known.number in planned)
            or not running.has_storage(tensor)
        ):
            raise Departure("it gave an operator other tensors")
        if known is None:
            return self._table.add_source(number, tensor.untyped_storage())
        known.is_shared, known.number = True, number
        return known

    def _check_nothing_is_planned(self) -> None:
        if not self._program.planned.isdisjoint(self._table.alive()):
            raise Departure("it changed a tensor that was to be another one")

    def _first_run(
        self,
        action: Action,
        instruction: Instruction,
        args: Arguments,
        kwargs: Keywords,
        tensors: list[torch.Tensor],
        inputs: list[Value],
        holders: tuple[int, ...] | None,
    ) -> Any:
        operator = action.operator
        out_variant = (
            action.probe.out_variant if self._time in self._program.written_directly else None
        )
        device = self._program.recording.storages[
            (action.outputs or action.inputs)[0].storage
        ].device
        if out_variant and constants(operator, args, kwargs) != action.constants:
            out_variant = None  # its outputs may have other shapes
        random_state = RandomState(operator, args, kwargs, device) if action.random else None
        copied = (
            instruction.offsets.keys() - instruction.takes_over.keys() if action.written else ()
        )
        aside = {v: v.set_aside() for v in set(inputs) if v.number in copied} if copied else {}

        in_arena: list[int] = []
        is_sum = bool(instruction.takes_over) and not action.written
        if (
            out_variant and is_sum and holders == action.holders
        ):  # nothing but autograd holds the first
            total = action.outputs[0].on(inputs[0].bytes(), int(tensors[0].storage_offset()))
            result = out_variant(args, kwargs, [total])
            in_arena += action.created if inputs[0].in_arena else ()
            inputs[0].forget()
        else:
            places = self._places(action, instruction) if out_variant and not is_sum else {}
            in_arena += (number for number in places if instruction.offsets.get(number) is not None)
            result = run_into(places, action, out_variant, args, kwargs)
        results = tensors_in([result])
        if not (out_variant or action.written or self._are_as_planned(results, action)):
            if random_state:
                random_state.rewind()
            raise Departure(f"{operator.name} gave {_shapes(results)}, which is not as planned")

        outputs = self._table.add_results(self._time, action, inputs, results)
        for number in in_arena:
            outputs[number].in_arena = True
        for value, (memory, was_in_arena) in aside.items():
            value.fill(memory, was_in_arena)
        if self._program.repeatable[self._time]:
            for value in inputs:
                value.is_saved = True
            statistics = action.written if operator.is_batch_norm else ()
            self._table.saved_calls[self._time] = SavedCall(
                action,
                *substitute(operator, args, kwargs, [HOLE] * len(tensors)),
                [None if value.number in statistics else value for value in inputs],
                [int(tensor.storage_offset()) for tensor in tensors],
                {number: value for number, value in outputs.items() if number not in statistics},
                device,
                out_variant,
                Settings.for_call(operator, device),
                random_state,
            )
        return result

    def _are_as_planned(self, results: list[torch.Tensor], action: Action) -> bool:
        planned, storages = self._program.planned, self._program.recording.storages
        return len(results) == len(action.outputs) and all(
            use.describes(tensor)
            and tensor.storage_offset() == use.offset
            and tensor.untyped_storage().nbytes() == storages[use.storage].size
            for tensor, use in zip(results, action.outputs, strict=True)
            if use.storage in planned
        )

    def _places(self, action: Action, instruction: Instruction) -> dict[int, Memory]:
        """For every output, if any of them is in the arena."""
        offsets, arena, places = instruction.offsets, self._arena, {}
        if arena is not None and any(offsets.get(n) is not None for n in action.created):
            for number in action.created:
                size, at = self._program.recording.storages[number].size, offsets.get(number)
                places[number] = (
                    allocate(size, arena.device) if at is None else running.part_of(arena, at, size)
                )
        return places

    def _repeat(self, saved: SavedCall, instruction: Instruction) -> None:
        written, places, in_arena = {}, dict[int, Memory](), {}
        for number in instruction.offsets:
            source = instruction.takes_over.get(number)
            if source == number or (source is not None and saved.out_variant):
                old = saved.input(source)
                written[source], in_arena[number] = old.bytes(), old.in_arena
                places |= {} if source == number else {number: old.bytes()}
                old.memory = None
            elif number in saved.action.written:
                written[number] = copy_of(saved.input(number).bytes())
        if saved.out_variant and not instruction.takes_over:
            places = self._places(saved.action, instruction)
            in_arena = {number: instruction.offsets.get(number) is not None for number in places}
        made = saved.run(written, places)
        for number in instruction.offsets:
            saved.outputs[number].fill(made[number], in_arena.get(number, False))

    def _expectation(self) -> str:
        actions = self._program.recording.actions
        if self._time == len(actions):
            return "after the plan's last operator"
        action = actions[self._time]
        shapes = ", ".join(str(list(use.shape)) for use in action.inputs) or "no tensor"
        return f"where the plan has {action.operator.name} on {shapes}"


def _shapes(tensors: list[torch.Tensor]) -> str:
    return ", ".join(str(list(tensor.shape)) for tensor in tensors)
