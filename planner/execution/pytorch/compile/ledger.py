"""The account of one call: its graphs in order, and the tensors that pass between them.

A call has *stages*. The even ones are eager code, which may be empty, and the odd ones are graphs.
"""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import torch

from planner.core import aten
from planner.execution.pytorch.compile.program import Program
from planner.execution.pytorch.compile.tensors import allocated_bytes
from planner.pytorch_internals.compiler import EagerMode, is_tracing, tree_leaves
from planner.pytorch_internals.dispatch import (
    OpOverload,
    dispatches_itself,
    never_compile,
    storage_key,
)
from planner.recording.pytorch.operators import dense_parts, describe, tensors_in

_ONE_KERNEL_BACKWARD = aten.MATRIX_PRODUCTS.union(
    ["add", "clone", "_to_copy", "relu", "gelu", "silu", "tanh", "sigmoid", "native_dropout"]
)


@dataclass(frozen=True)
class Shared:
    """A storage that was made during the call, and that the user's code can hold."""

    size: int
    born: int
    freed: int | None = None
    first_eager_use: int | None = None  # autograd may have saved it there
    returned: bool = False


class Eager(NamedTuple):
    peak: int = 0  # of the shared storages
    largest_operands: int = 0  # of one operator, whose gradients are as large
    backward_bytes: int = 0  # those gradients, with room for temporaries
    weights: int = 0  # bytes of the leaves that get a gradient from this stage


class Entry(NamedTuple):
    program: Program
    shared: tuple[tuple[str, int], ...]  # which of its inputs and outputs are which storages


@dataclass(frozen=True)
class Account:
    entries: tuple[Entry, ...]
    eager: tuple[Eager, ...]  # before each graph, and after the last
    shared: tuple[Shared, ...]
    loss_inputs: int  # bytes of the results from which the caller has yet to compute a loss

    @property
    def trains(self) -> bool:
        in_eager = any(eager.largest_operands for eager in self.eager)
        return in_eager or any(entry.program.backward for entry in self.entries)

    def covers(self, other: "Account", tolerance: int) -> bool:
        """Whether a plan for this call serves the other too."""
        if [entry.program for entry in self.entries] != [entry.program for entry in other.entries]:
            return False
        pairs = zip(self._amounts(), other._amounts(), strict=True)
        return all(theirs <= ours + tolerance for ours, theirs in pairs)

    def _amounts(self) -> list[int]:
        left = sum(shared.size for shared in self.shared if shared.freed is None)
        return [left, self.loss_inputs, *(amount for eager in self.eager for amount in eager)]


def plain_tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    """Those that have a storage of their own."""
    return list(dense_parts(t for t in tensors_in(values) if not dispatches_itself(type(t))))


class Ledger(EagerMode):  # type: ignore[no-untyped-call]
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.open(device)

    def open(self, device: torch.device) -> None:
        self.device, self.closed = device, False
        self.has_written = False  # to a tensor from before the call, or to another process
        self._older: dict[int, torch.Tensor] = {}  # the tensors from before the call that it read
        self.readers: list[weakref.ref[Any]] = []  # each is told before a storage is written
        self._shared: list[Shared] = []
        self._entries: list[Entry] = []
        self._eager = [Eager()]
        self._weights: set[int] = set()
        self._live: dict[int, int] = {}  # from a storage's key to its place in `_shared`
        self._watches: dict[weakref.ref[Any], int] = {}
        self._dead: list[weakref.ref[Any]] = []
        self._live_bytes = 0

    @property
    def live_bytes(self) -> int:
        self._bury()
        return self._live_bytes

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.closed or is_tracing():  # Dynamo leaves modes on when it compiles for DDP
            return function(*args, **kwargs)
        operator = describe(function) if isinstance(function, OpOverload) else None
        if operator:
            self.has_written |= operator.is_collective
            self.before_writing(plain_tensors(operator.written(args, kwargs)))
        result = function(*args, **kwargs)
        inputs = plain_tensors([*args, *kwargs.values()])
        if operator and operator.name == "lift_fresh":  # torch.tensor() has just made it, unseen
            inputs = []
        elif operator and (operator.is_view or operator.is_bookkeeping):
            return result
        self._note_eager(operator.name if operator else "", inputs, plain_tensors([result]))
        return result

    def before_writing(self, tensors: Sequence[torch.Tensor]) -> None:
        if keys := set(map(key_of, tensors)):
            self.has_written |= not keys <= self._live.keys()
            for reference in self.readers:
                if reader := reference():
                    reader.keep_contents(keys)

    def take_older(self) -> list[torch.Tensor]:
        older, self._older = self._older, {}
        return list(older.values())

    def preview(self, program: Program, args: Sequence[Any]) -> Account:
        """The account if this graph ran next, and the call then returned all its results."""
        self._bury()
        stage = self._stage + 1
        shared = [replace(storage, returned=storage.freed is None) for storage in self._shared]
        names = self._shared_inputs(program, args)
        for name in _new_outputs(program):
            names.append((name, len(shared)))
            shared.append(Shared(program.values[name].size, stage, returned=True))
        after = Eager(sum(storage.size for storage in shared if storage.freed is None))
        entries = (*self._entries, Entry(program, tuple(names)))
        trained = [program.values[name] for name in program.tangents]
        has_loss = any(value.shape is not None and prod(value.shape) == 1 for value in trained)
        loss_inputs = 0 if has_loss else max((value.size for value in trained), default=0)
        return Account(entries, (*self._eager, after), tuple(shared), loss_inputs)

    def before_graph(self, program: Program, args: Sequence[Any]) -> None:
        self._bury()
        inputs = zip(program.inputs, args, strict=True) if program.written else ()
        self.before_writing([arg for name, arg in inputs if name in program.written])
        self._entries.append(Entry(program, tuple(self._shared_inputs(program, args))))
        self._eager.append(Eager())
        self._weights.clear()

    def after_graph(self, results: Sequence[Any]) -> None:
        program, names = self._entries[-1]
        made = dict(zip(program.outputs, results, strict=False))
        self._bury()
        for name in _new_outputs(program):
            names += ((name, self._add(made[name], program.values[name].size, self._stage - 1)),)
        self._entries[-1] = Entry(program, names)
        self._eager[-1] = Eager(self._live_bytes)

    def close(self, result: Any) -> Account:
        self._bury()
        self.closed = True
        returned = plain_tensors(tree_leaves(result))
        for at in (self._live[key] for key in map(key_of, returned) if key in self._live):
            self._shared[at] = replace(self._shared[at], returned=True)
        trained = [t for t in returned if t.requires_grad and t.device == self.device]
        has_loss = any(tensor.numel() == 1 for tensor in trained)
        loss_inputs = 0 if has_loss else max((tensor.nbytes for tensor in trained), default=0)
        return Account(tuple(self._entries), tuple(self._eager), tuple(self._shared), loss_inputs)

    @property
    def _stage(self) -> int:
        return 2 * len(self._entries)

    def _shared_inputs(self, program: Program, args: Sequence[Any]) -> list[tuple[str, int]]:
        names = []
        for name, arg in zip(program.inputs, args, strict=True):
            if isinstance(arg, torch.Tensor):
                if (key := key_of(arg)) in self._live:
                    names.append((name, self._live[key]))
                else:
                    self._older[key] = arg
        return names

    def _note_eager(
        self, name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
    ) -> None:
        self._bury()
        peak, largest, backward, weights = self._eager[-1]
        trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        for tensor in inputs:
            if (key := key_of(tensor)) in self._live:
                continue
            self._older.setdefault(key, tensor)
            if trains and tensor.requires_grad and key not in self._weights:
                self._weights.add(key)
                weights += allocated_bytes(tensor, self.device)
        for tensor in outputs:
            if (key := key_of(tensor)) not in self._live and key not in self._older:
                self._add(tensor, allocated_bytes(tensor, self.device), self._stage)
        # A custom autograd function runs its operators with gradients off, and may save them too.
        for key in map(key_of, inputs + outputs):
            if key in self._live and self._shared[self._live[key]].first_eager_use is None:
                at = self._live[key]
                self._shared[at] = replace(self._shared[at], first_eager_use=self._stage)
        if trains:
            operands = [t for t in inputs if t.requires_grad] + outputs
            size = sum(t.nbytes for t in operands if t.device == self.device)
            largest, backward = max(largest, size), max(backward, _backward_factor(name) * size)
        self._eager[-1] = Eager(max(peak, self._live_bytes), largest, backward, weights)

    def _add(self, tensor: torch.Tensor, size: int, stage: int) -> int:
        storage = tensor.untyped_storage()
        self._live[storage_key(storage)] = len(self._shared)
        # The callback has no Python frame, which Dynamo would try to compile.
        self._watches[weakref.ref(storage, self._dead.append)] = storage_key(storage)
        self._shared.append(Shared(size, stage))
        self._live_bytes += size
        return len(self._shared) - 1

    def _bury(self) -> None:
        while self._dead:
            at = self._live.pop(self._watches.pop(self._dead.pop()))
            self._shared[at] = replace(self._shared[at], freed=self._stage)
            self._live_bytes -= self._shared[at].size


never_compile(Ledger.__torch_dispatch__)


def _backward_factor(name: str) -> int:
    """Eager code is not seen in the backward pass. A gradient that is one kernel needs the bytes
    of the operator's operands, and a formula of several is taken to need twice that."""
    return 1 if name in _ONE_KERNEL_BACKWARD else 2


def key_of(tensor: torch.Tensor) -> int:
    return storage_key(tensor.untyped_storage())


def _new_outputs(program: Program) -> list[str]:
    return [
        name
        for name in dict.fromkeys(program.outputs)
        if name and name not in program.inputs and program.values[name].shape is not None
    ]


def with_programs(account: Account, programs: Iterable[Program]) -> Account:
    entries = zip(account.entries, programs, strict=True)
    return replace(account, entries=tuple(Entry(new, entry.shared) for entry, new in entries))
