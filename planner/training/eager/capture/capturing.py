"""Making a `Recording` of a call, or of the rest of one, while it runs plainly."""

import gc
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from planner.pytorch_internals import running
from planner.pytorch_internals.dispatch import has_no_data, storage_key
from planner.pytorch_internals.running import Memory
from planner.recording.pytorch.call_log import Call, Operand, Storage
from planner.recording.pytorch.operators import (
    Arguments,
    Keywords,
    Operator,
    dense_parts,
    tensors_in,
)
from planner.recording.pytorch.recorder import Recorder
from planner.training.eager.capture.marks import Marks
from planner.training.eager.capture.probing import probe_operator
from planner.training.eager.capture.recording import (
    Action,
    Prefix,
    Probe,
    Recording,
    StorageFacts,
)
from planner.training.eager.capture.spilling import Spiller
from planner.training.eager.operands import TensorRef, constants


def memories_of(tensors: Iterable[torch.Tensor]) -> list[Memory]:
    return [tensor.untyped_storage() for tensor in dense_parts(tensors)]


def _is_index_list(operand: Operand) -> bool:
    """Compiled code reads lengths and split points from these without running an operator."""
    on_host = operand.storage.device.type == "cpu"
    return on_host and len(operand.shape) <= 1 and operand.dtype in (torch.int32, torch.int64)


def _is_opaque(call: Call, plain: bool, reshaped: bool) -> bool:
    """Whether running it again on copies of its operands might not do the same."""
    own = {*call.created, *(operand.storage for operand in call.written)}
    return (
        reshaped
        or not (call.operator.is_builtin and plain and (call.inputs or call.outputs))
        or any(operand.storage not in own for operand in call.outputs)
    )


class Capture(Recorder):  # type: ignore[no-untyped-call]
    """It is not a dispatch mode of its own: a runner hands it the operators, from any point on."""

    def __init__(self, probes: dict[Any, Probe], spiller: Spiller) -> None:
        super().__init__(host_workspaces=True)
        self.touched = weakref.WeakValueDictionary[int, Any]()  # modules, optimizers and weights
        self._streams: set[Any] = set()
        self._survivors: dict[int, Storage] = {}  # by the storage's key
        self._known_probes, self._spiller, self._marks = probes, spiller, Marks()
        self._spiller.before_moving = self._check_before_spilling
        self._prefix = Recording([], [])
        self._unread: list[StorageFacts] = []
        self._numbers: dict[Storage, int] = {}
        self._actions: list[Callable[..., Action]] = []  # each awaits its storages' numbers
        self._times: list[int] = []  # the index of each in the log
        self._immovable: set[Storage] = set()
        self._unstable: set[Storage] = set()
        self._exposures: set[tuple[int, Storage]] = set()

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        collecting = gc.isenabled()
        gc.disable()  # it would free tensors at times that no later call repeats
        try:
            yield
        finally:
            if collecting:
                gc.enable()
            with running.kernels_only():
                self._check_marks(self._marks.all())
                self._spiller.bring_back_all()
            self._survivors = {key: storage for key, (storage, _) in self._live.items()}

    @property
    def uses_several_streams(self) -> bool:
        return len({stream.device for stream in self._streams}) < len(self._streams)

    def cares_about(self, memory: Memory) -> bool:
        return self.storage_of(memory) is not None

    def continue_from(self, prefix: Prefix) -> None:
        self._prefix, self._unread = prefix.recording, prefix.unread
        for number, memory in prefix.alive.items():
            if number < len(self._prefix.storages):  # or no action has read it yet
                facts = self._prefix.storages[number]
                self.log.storages.append(Storage(memory.nbytes(), facts.device, facts.kind, None))
                self.adopt(memory, self.log.storages[-1])
                self._numbers[self.log.storages[-1]] = number

    def run(
        self, operator: Operator, args: Arguments, kwargs: Keywords, holders: tuple[int, ...] | None
    ) -> Any:
        tensors = tensors_in([*args, *kwargs.values()])
        self.touched.update((id(tensor), tensor) for tensor in tensors if tensor.requires_grad)
        memories, written = memories_of(tensors), operator.written(args, kwargs)
        shapes, ran_backward = [tensor.shape for tensor in written], self.ran_backward
        is_resize = operator.name.startswith("resize")
        marked = [] if operator.is_view and not is_resize else self._check_marks(memories)
        calls = len(self.log.calls)
        result = self._spiller.with_room(memories, partial(self.intercept, operator, args, kwargs))
        if len(self.log.calls) == calls:  # DTensor was only working out shapes
            return result
        if self.log.estimated:
            return result

        call, results = self.log.calls[-1], tensors_in([result])
        plain = all(map(running.is_plain, (*tensors, *results)))
        if operator.is_view and plain and not is_resize:
            return result
        foreign = [t for t in tensors if plain and not t.untyped_storage().resizable()]
        newly_foreign = {operand.storage for operand in self.known(foreign)} - self._unstable
        self._unstable |= newly_foreign
        if newly_foreign or self.ran_backward != ran_backward:
            self._marks.put(self._check_marks(self._marks.all()))  # some may never be read again

        opaque = operator.is_view or _is_opaque(call, plain, shapes != [t.shape for t in written])
        self._immovable.update(o.storage for o in call.outputs if _is_index_list(o))
        if not operator.is_view:
            self._add_action(call, args, kwargs, result, opaque, holders)
        if opaque:
            self._immovable.update(operand.storage for operand in (*call.inputs, *call.outputs))
            self._spiller.withdraw(memories)
        else:
            made = [m for m in memories_of(results) if self.storage_of(m) in call.created]
            self._spiller.offer(made)
            self._marks.put([*marked, *made])
        self._streams.update(torch.cuda.current_stream(t.device) for t in tensors[:1] if t.is_cuda)
        return result

    def notice(self, memory: Memory, may_write: bool) -> None:
        """The step is about to reach these bytes without an operator."""
        self._spiller.withdraw([memory])
        self._marks.take([memory])
        if storage := self.storage_of(memory):
            self._immovable.add(storage)
            if may_write and storage.kind == "parameter":
                self._exposures.add((len(self._actions), storage))
            elif may_write:
                self._unstable.add(storage)

    def after_module(self, module: torch.nn.Module, *_: Any) -> None:
        super().after_module(module)
        self.touched[id(module)] = module

    def before_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        super().before_optimizer(optimizer)
        self.touched[id(optimizer)] = optimizer

    def finished(self, persistent: Iterable[tuple[torch.Tensor, str]] = ()) -> Recording:
        """`persistent`, each with its kind, take memory even if the call did not touch them."""
        storages = [replace(facts) for facts in self._prefix.storages]
        numbers, done = dict(self._numbers), len(self._prefix.actions)

        def number(storage: Storage) -> int:
            if storage not in numbers:
                numbers[storage] = len(storages)
                born = None if storage.born is None else time(storage.born)
                storages.append(StorageFacts(0, storage.device, storage.kind, born, None))
            return numbers[storage]

        def time(calls: int) -> int:
            return done + bisect_left(self._times, calls)

        actions = [*self._prefix.actions, *(make(number) for make in self._actions)]
        for storage in self.log.storages:
            facts = storages[number(storage)]
            facts.size, facts.kind = max(facts.size, storage.size), storage.kind
            facts.freed = None if storage.freed is None else time(storage.freed)
            facts.immovable |= storage in self._immovable
            # Weights are often mapped from a file, and nothing writes to them that way.
            facts.unstable |= storage in self._unstable and storage.kind != "parameter"
        storages += self._unread
        counted = set(self._survivors)
        for tensor, kind in persistent:
            for memory in memories_of([tensor]):
                if storage_key(memory) not in counted and not has_no_data(tensor):
                    counted.add(storage_key(memory))
                    storages.append(StorageFacts(memory.nbytes(), memory.device, kind, None, None))
        exposures = {(done + at, numbers[storage]) for at, storage in self._exposures}
        return Recording(actions, storages, self._prefix.exposures | exposures)

    def survivors(self, device: torch.device) -> dict[int, int]:
        """The size of each storage that outlived the call, by its key."""
        return {key: s.size for key, s in self._survivors.items() if s.device == device}

    def storage_of(self, memory: Memory) -> Storage | None:
        known = self._live.get(storage_key(memory))
        return known[0] if known else None

    def _check_marks(self, memories: list[Memory]) -> list[Memory]:
        """Takes the marks off, and gives the storages that should have them again."""
        intact, accessed = self._marks.take(memories)
        for memory in accessed:
            self.notice(memory, may_write=True)
        return intact

    def _check_before_spilling(self, memory: Memory) -> None:
        """PyTorch cannot resize a marked storage."""
        if self._marks.take([memory])[1] and (storage := self.storage_of(memory)):
            self._immovable.add(storage)
            self._unstable.add(storage)

    def _add_action(
        self,
        call: Call,
        args: Arguments,
        kwargs: Keywords,
        result: Any,
        opaque: bool,
        holders: tuple[int, ...] | None,
    ) -> None:
        fixed = constants(call.operator, args, kwargs)
        shapes = tuple((o.storage.device, *o[1:4]) for o in call.inputs)
        key = call.operator, fixed, shapes, torch.is_grad_enabled(), opaque
        if key not in self._known_probes and opaque:
            self._known_probes[key] = Probe(call.workspace)
        elif key not in self._known_probes:
            needed = memories_of(tensors_in([args, list(kwargs.values()), result]))
            work = partial(probe_operator, call, args, kwargs, result)
            self._known_probes[key] = self._spiller.with_room(needed, work)
        self._times.append(len(self.log.calls) - 1)
        self._actions.append(
            partial(_action, call, opaque, fixed, self._known_probes[key], holders)
        )


def _action(
    call: Call,
    opaque: bool,
    fixed: tuple[Any, ...],
    probe: Probe,
    holders: tuple[int, ...] | None,
    number: Callable[[Storage], int],
) -> Action:
    probe.cost = call.cost if probe.cost is None else min(probe.cost, call.cost)
    return Action(
        call.operator,
        inputs=tuple(TensorRef(number(o.storage), *o[1:]) for o in call.inputs),
        outputs=tuple(TensorRef(number(o.storage), *o[1:]) for o in call.outputs),
        written=tuple(dict.fromkeys(number(o.storage) for o in call.written)),
        created=tuple(map(number, call.created)),
        random=call.random,
        opaque=opaque,
        constants=fixed,
        probe=probe,
        holders=holders,
        module=call.site.scope.name if call.site.scope else None,
        line=call.site.line,
        phase=call.phase,
    )
