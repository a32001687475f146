"""One call of a step, in enough detail to plan it and to recognise it again. It holds no tensor."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from planner.recording.pytorch.operators import Arguments, Keywords, Operator
from planner.training.eager.operands import TensorRef

OutVariant = Callable[[Arguments, Keywords, list[torch.Tensor]], Any]


@dataclass
class Probe:
    """What is known of an operator. One serves all its calls with the same shapes and constants."""

    workspace: int = 0  # the most bytes that it holds besides its operands
    out_variant: OutVariant | None = None  # a way to have it write into memory of our choosing
    cost: int | None = None  # the least that was measured


@dataclass(frozen=True, slots=True, eq=False)
class Action:
    """A call of an operator that is not a view. An opaque one is never repeated."""

    operator: Operator
    inputs: tuple[TensorRef, ...]
    outputs: tuple[TensorRef, ...]
    written: tuple[int, ...]
    created: tuple[int, ...]
    random: bool
    opaque: bool
    constants: tuple[Any, ...]
    probe: Probe
    holders: tuple[int, ...] | None  # of its first operand, where it sums two gradients
    module: str | None
    line: str | None
    phase: str


@dataclass(slots=True)
class StorageFacts:
    """Times count the actions made so far."""

    size: int
    device: torch.device
    kind: str
    born: int | None  # None if it was there before the call
    freed: int | None  # None if it outlived the call
    immovable: bool = False  # the step needs its bytes to stay where they are
    unstable: bool = False  # it may be written without an operator, at any time


@dataclass(eq=False)
class Recording:
    actions: list[Action]
    storages: list[StorageFacts]
    # The times at which the step took the address of a weight, and so may have changed it.
    exposures: set[tuple[int, int]] = field(default_factory=set)

    @cached_property
    def device(self) -> torch.device:
        """The accelerator that holds the most, or else the CPU."""
        totals: dict[torch.device, int] = {}
        for storage in self.storages:
            totals[storage.device] = totals.get(storage.device, 0) + storage.size
        return max(totals, key=lambda device: (device.type != "cpu", totals[device]))

    @cached_property
    def largest_bytes(self) -> int:
        return max(storage.size for storage in self.storages)

    @cached_property
    def outline(self) -> list[tuple[Any, ...]]:
        """Two calls took the same path as far as their outlines agree."""
        return [
            (a.operator, a.written, a.random, [use[:-1] for use in (*a.inputs, *a.outputs)])
            for a in self.actions
        ]

    def until(self, time: int, alive: set[int]) -> "Recording":
        """Its first actions, in a call that still held these storages after them."""
        actions = self.actions[:time]
        count = max((u.storage + 1 for a in actions for u in (*a.inputs, *a.outputs)), default=0)
        storages = [
            replace(facts, freed=None if number in alive else min(facts.freed or time, time))
            for number, facts in enumerate(self.storages[:count])
        ]
        exposures = {(at, number) for at, number in self.exposures if at <= time and number < count}
        return Recording(actions, storages, exposures)

    def merge_constraints_of(self, other: "Recording") -> None:
        """Of another call on the same path, which may have kept or read other tensors."""
        self.exposures |= other.exposures
        for number in {use.storage for a in self.actions for use in (*a.inputs, *a.outputs)}:
            ours, theirs = self.storages[number], other.storages[number]
            ours.immovable |= theirs.immovable
            ours.unstable |= theirs.unstable
            if ours.born is not None and ours.freed is not None:
                ours.freed = theirs.freed and max(ours.freed, theirs.freed)


@dataclass
class Prefix:
    """The part of a call that followed a program, and the storages that are left of it."""

    recording: Recording
    alive: dict[int, torch.UntypedStorage]
    unread: list[StorageFacts]  # there before the call, and freed without any action using them
