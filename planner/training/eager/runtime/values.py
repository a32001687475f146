"""The values that one call has computed: where each is now, and how to make it again.

The step holds real tensors. Dropping a value takes the bytes from under them, and recomputing it
puts new bytes in their place, so the step's own operators never need other operands.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from planner.pytorch_internals import running
from planner.pytorch_internals.running import Memory
from planner.recording.pytorch.operators import Arguments, Keywords, tensors_in
from planner.training.eager.capture.recording import Action, OutVariant
from planner.training.eager.capture.spilling import Spiller
from planner.training.eager.operands import allocate, substitute
from planner.training.eager.settings import RandomState, Settings

HOLE = torch.empty(0, device="meta")  # where `substitute` will put an operand


class Value:
    """What a storage holds between two writes."""

    __slots__ = (
        "in_arena",
        "is_saved",
        "is_shared",
        "maker",
        "memory",
        "number",
        "offloaded",
        "owner",
    )

    def __init__(
        self, number: int, maker: int | None, memory: Memory, in_arena: bool = False
    ) -> None:
        self.number, self.maker = number, maker
        self.memory: Memory | None = memory
        self.owner: weakref.ref[Memory] | None = weakref.ref(memory)  # until it is written again
        self.offloaded: Callable[[], Memory] | None = None  # brings back its bytes
        self.in_arena = in_arena
        self.is_saved = False
        self.is_shared = False  # the recording had several storages where this call has one

    def held_by_step(self) -> Memory | None:
        return self.owner() if self.owner else None

    def is_dropped(self) -> bool:
        return self.memory is None and self.held_by_step() is not None

    def bytes(self) -> Memory:
        assert self.memory is not None, "a plan reads only what it holds"
        return self.memory

    def release(self) -> bool:
        """Lets go of its bytes, unless the step still holds them. Says whether they are gone."""
        if self.memory is not None:
            self.memory = None
            self.memory = self.held_by_step()
        return self.memory is None

    def forget(self) -> None:
        """Its storage holds another value now, or is of no more concern."""
        self.memory = self.owner = None

    def set_aside(self) -> tuple[Memory, bool]:
        """Gives the step's storage a copy to change, and returns the old bytes where they are."""
        aside, was_in_arena, self.in_arena = copy_of(self.bytes()), self.in_arena, False
        running.swap_contents(self.bytes(), aside)
        return aside, was_in_arena

    def fill(self, memory: Memory, in_arena: bool = False) -> None:
        if (owner := self.held_by_step()) is not None:
            running.swap_contents(owner, memory)
            memory = owner
        self.memory, self.in_arena = memory, in_arena

    def leave_arena(self) -> None:
        self.fill(copy_of(self.bytes()))


def copy_of(memory: Memory, into: Memory | None = None) -> Memory:
    copy = allocate(memory.nbytes(), memory.device) if into is None else into
    running.bytes_of(copy).copy_(running.bytes_of(memory))
    return copy


@dataclass(slots=True)
class SavedCall:
    """What it takes to run an action again. It holds no tensor."""

    action: Action
    args: Arguments
    kwargs: Keywords
    inputs: list[Value | None]  # None for running statistics, which a repeat must not move
    offsets: list[int]
    outputs: dict[int, Value]
    device: torch.device
    out_variant: OutVariant | None
    settings: Settings
    random_state: RandomState | None

    def input(self, number: int) -> Value:
        pairs = zip(self.action.inputs, self.inputs, strict=True)
        return next(value for use, value in pairs if value and use.storage == number)

    def run(self, written: dict[int, Memory], places: dict[int, Memory]) -> dict[int, Memory]:
        """`written` has the memory to change in place, and `places` that for an out variant."""
        action, operands = self.action, []
        for use, value, offset in zip(action.inputs, self.inputs, self.offsets, strict=True):
            if value is None:
                operands.append(torch.zeros(use.shape, dtype=use.dtype, device=self.device))
                continue
            memory = written[use.storage] if use.storage in written else value.bytes()
            operands.append(use.on(memory, offset))
        args, kwargs = substitute(action.operator, self.args, self.kwargs, operands)
        drawing = self.random_state.replayed() if self.random_state else nullcontext()
        with drawing:
            result = self.settings.during(
                lambda: run_into(places, action, self.out_variant, args, kwargs)
            )
        outputs = zip(action.outputs, tensors_in([result]), strict=True)
        return written | {use.storage: tensor.untyped_storage() for use, tensor in outputs}

    def run_apart(self) -> dict[int, Memory]:
        """Leaves its inputs as they are."""
        changed = (number for number in self.action.written if number in self.outputs)
        return self.run({number: copy_of(self.input(number).bytes()) for number in changed}, {})


def run_into(
    places: dict[int, Memory],
    action: Action,
    out_variant: OutVariant | None,
    args: Arguments,
    kwargs: Keywords,
) -> Any:
    """`places` is empty, or has the memory of every output."""
    if not places:
        return action.operator.function(*args, **kwargs)
    assert out_variant
    return out_variant(
        args, kwargs, [use.on(places[use.storage], use.offset) for use in action.outputs]
    )


def _saved_calls_for(
    wanted: Iterable[Value], saved_calls: dict[int, SavedCall]
) -> list[SavedCall] | None:
    """In the order to run them, or None if a value cannot be recomputed."""
    makers: set[int] = set()
    pending = list(wanted)
    while pending:
        value = pending.pop()
        if value.memory is None and not value.offloaded and value.maker not in makers:
            if value.maker is None or value.maker not in saved_calls:
                return None
            makers.add(value.maker)
            pending += filter(None, saved_calls[value.maker].inputs)
    return [saved_calls[maker] for maker in sorted(makers)]


def can_recompute(wanted: Iterable[Value], saved_calls: dict[int, SavedCall]) -> bool:
    return _saved_calls_for(wanted, saved_calls) is not None


def dependencies(wanted: Iterable[Value], saved_calls: dict[int, SavedCall]) -> set[Value]:
    needed = _saved_calls_for(wanted, saved_calls) or []
    return {value for saved in needed for value in saved.inputs if value}


def recompute(
    wanted: set[Value],
    saved_calls: dict[int, SavedCall],
    spiller: Spiller | None,
    done_with: Callable[[Value], object],
) -> None:
    """Outside any plan. `done_with` gets each other value that it reads, after the last read."""
    needed = _saved_calls_for(wanted, saved_calls)
    assert needed is not None, "a plan drops only what it can recompute"
    reads = Counter(value for saved in needed for value in saved.inputs if value)
    with_room = (spiller or Spiller()).with_room
    for value in (*wanted, *reads):
        if value.memory is None and value.offloaded:
            value.fill(with_room([], value.offloaded))
    for saved in needed:
        inputs = [value for value in saved.inputs if value]
        made = with_room([value.bytes() for value in inputs], saved.run_apart)
        for number, value in saved.outputs.items():
            if value.memory is None and (value in wanted or value in reads):
                value.fill(made[number])
                if spiller:
                    spiller.offer([value.bytes()])
        del made
        for value in inputs:
            reads[value] -= 1
            if not reads[value] and value not in wanted:
                done_with(value)
