"""One call of a step, with each operator checked against the rehearsal and run in the arena.

The step's Python code runs afresh, so learning rates, counters and branches are always current.
"""

import gc
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch

from planner.core.errors import InputError
from planner.execution.pytorch.arena import Arena, Copies
from planner.execution.pytorch.direct import DirectForm
from planner.execution.pytorch.layout import Step
from planner.execution.pytorch.operands import (
    allocate,
    borrowed,
    constants,
    generator_of,
    is_plain,
    is_shaped_like,
    substitute,
    substitute_results,
    window,
)
from planner.execution.pytorch.rehearsal import Action
from planner.execution.pytorch.stand_ins import is_refusal, seal, watching_direct_reads
from planner.recording.pytorch.call_log import Call, Storage
from planner.recording.pytorch.interception import Interceptor
from planner.recording.pytorch.operators import (
    Arguments,
    Keywords,
    Operator,
    dense_parts,
    tensors_in,
)

_FAILED = "failed, and the plan cannot go on without it"
_NEEDS_ADDRESS = (
    "compiled code asked for the address of a planned tensor: call data_ptr() on that tensor in "
    "the step, and it will be left out of the plan"
)
_HOLE = torch.empty(0, device="meta")  # where `substitute` will put an operand
_has_storage = torch._C._has_storage
_storage_id: Callable[[torch.Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]


class _Invocation(NamedTuple):
    """What it takes to run an action again. It holds the caller's tensors, and no stand-in."""

    args: Arguments
    kwargs: Keywords
    sources: list[torch.Tensor | int]  # for a planned operand, its offset in its storage
    direct: DirectForm | None
    generator: torch.Generator | None = None
    random_state: torch.Tensor | None = None


def _address(tensor: torch.Tensor) -> int | None:
    return _storage_id(tensor) if _has_storage(tensor) else None


class Runner(Interceptor):  # type: ignore[no-untyped-call]
    def __init__(self, arena: Arena) -> None:
        super().__init__()
        self.unplanned_operators = 0
        self._arena, self._layout = arena, arena.layout
        self._actions = arena.layout.flow.actions
        self._next_action = self._next_step = 0
        self._failure: str | None = None
        self._copies = Copies(arena)
        self._stand_ins: dict[int | None, Storage] = {}  # by address, while the step holds them
        self._watches: list[weakref.ref[Any]] = []
        self._repeatable: dict[int, _Invocation] = {}
        self._written_after: dict[int | None, int] = {}  # how many actions had run by then

    @property
    def finished(self) -> bool:
        return self._next_action == len(self._actions)

    def run(self, step: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        try:
            with self.intercepting(), watching_direct_reads(self._refuse_direct_read):
                result = step(*args, **kwargs)
            if self._failure:
                raise InputError(self._failure)  # the step caught it
            if self._arena.void.was_read:
                self._depart("another thread or compiled code read a tensor without an operator")
            if self._stand_ins:
                gc.collect()
            if self._stand_ins:
                self._depart("it kept a tensor that it dropped when it was planned")
            return result
        except RuntimeError as error:
            if is_refusal(error):
                raise InputError(_NEEDS_ADDRESS) from error
            raise
        finally:  # a traceback may hold on to this object
            del self._arena
            self._copies.close()
            self._repeatable.clear()

    def intercept(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        if operator.is_view:
            return operator.function(*args, **kwargs)
        if self._failure:
            raise InputError(self._failure)
        tensors = operator.tensors(args, kwargs)
        address = _storage_id if all(map(_has_storage, tensors)) else _address
        storages = list(map(self._stand_ins.get, map(address, tensors)))
        index = self._next_action
        next_up = index < len(self._actions) and self._actions[index].call.operator is operator
        planned = next_up and self._arena.uses_plan[index]
        if (
            planned
            and storages == self._arena.stood_for[index]
            and _matches(self._actions[index].call, args, kwargs, tensors)
        ):
            self._catch_up()
            self._failure = f"{operator.name} {_FAILED}"
            result = self._first_run(args, kwargs, tensors, storages)
            self._failure = None
        elif any(storages):
            self._depart(f"it ran {operator.name} on {_shapes(tensors)}, {self._expectation()}")
        elif next_up and not planned:
            self._catch_up()
            result = operator.function(*args, **kwargs)
            self._next_action += 1
            self._next_step += 1
        else:
            self.unplanned_operators += 1
            result = operator.function(*args, **kwargs)
        if self._repeatable and (written := operator.written(args, kwargs)):
            for tensor in dense_parts(written):
                self._written_after[_address(tensor)] = self._next_action
        return result

    def _catch_up(self) -> None:
        """Run the repeats that come before the next first run."""
        while self._layout.steps[self._next_step].is_repeat:
            self._failure = f"a recomputation {_FAILED}"
            self._repeat()
            self._failure = None

    def _first_run(
        self,
        args: Arguments,
        kwargs: Keywords,
        tensors: list[torch.Tensor],
        storages: list[Storage | None],
    ) -> Any:
        index, step = self._next_action, self._layout.steps[self._next_step]
        action = self._actions[index]
        operator = action.call.operator
        self._next_action += 1
        sources: list[torch.Tensor | int] = [
            int(tensor.storage_offset()) if storage else tensor
            for tensor, storage in zip(tensors, storages, strict=True)
        ]
        direct = action.trial.direct
        if direct and constants(operator, args, kwargs) != action.constants:
            direct = None  # its outputs may have other shapes
        invocation = _Invocation(args, kwargs, sources, direct)
        if step.makes and index in self._arena.last_repeat:
            self._repeatable[index] = self._for_later(action, invocation)
        operands, result = self._execute(action, step, invocation)
        if action.call.written and result is operands[0]:  # in place
            return tensors[0]
        returns_inputs = len(action.call.created) < len(action.call.outputs)
        originals = dict(zip(map(id, operands), tensors, strict=True)) if returns_inputs else {}
        return self._disguise(result, action, step, originals)

    def _for_later(self, action: Action, now: _Invocation) -> _Invocation:
        # The step may give its own tensor another shape or other data in the meantime.
        sources = [s if isinstance(s, int) else s.detach() for s in now.sources]
        args, kwargs = substitute(
            action.call.operator, now.args, now.kwargs, [_HOLE] * len(sources)
        )
        later = _Invocation(args, kwargs, sources, now.direct)
        if not action.call.random:
            return later
        device = self._layout.flow.device
        generator = generator_of(action.call.operator, now.args, now.kwargs, device)
        return later._replace(generator=generator, random_state=generator.get_state())

    def _repeat(self) -> None:
        step = self._layout.steps[self._next_step]
        if not step.makes:
            self._advance(step)
            return
        action, invocation = self._actions[step.action], self._repeatable[step.action]
        if self._arena.last_repeat[step.action] == self._next_step:
            del self._repeatable[step.action]
        sources = list(invocation.sources)
        for at, (source, operand) in enumerate(zip(sources, action.call.inputs, strict=True)):
            if isinstance(source, int):
                continue
            if operand in action.call.written:  # running statistics, which must move only once
                sources[at] = source.clone()
            elif self._written_after.get(_address(source), 0) > step.action:
                self._depart(
                    f"it changed an input of {action.call.operator.name}, which is repeated"
                )
        with (
            borrowed(invocation.generator, invocation.random_state),
            torch.set_grad_enabled(action.grad_mode),
        ):
            self._execute(action, step, invocation._replace(sources=sources))

    def _execute(
        self, action: Action, step: Step, invocation: _Invocation
    ) -> tuple[list[torch.Tensor], Any]:
        call, copies = action.call, self._copies
        copies.make_room(step, writes_directly=action.trial.direct is not None)
        operands = [
            copies.window(step.makes.get(o.storage, step.reads[o.storage]), o, source)
            if isinstance(source, int)
            else source
            for source, o in zip(invocation.sources, call.inputs, strict=True)
        ]
        args, kwargs = substitute(call.operator, invocation.args, invocation.kwargs, operands)
        if invocation.direct:
            outs = [
                copies.window(step.makes[o.storage], o, o.offset)
                if o.storage in step.makes
                else window(allocate(o.storage.size, o.storage.device), o, o.offset)
                for o in call.outputs
            ]
            result = invocation.direct(args, kwargs, outs)
        else:
            result = call.operator.function(*args, **kwargs)
            if not (call.written and result is operands[0]):
                self._collect(tensors_in([result]), action, step)
        self._advance(step)
        return operands, result

    def _advance(self, step: Step) -> None:
        self._copies.release(step)
        self._next_step += 1

    def _collect(self, results: list[torch.Tensor], action: Action, step: Step) -> None:
        """Check and take the outputs that a kernel allocated for itself."""
        call = action.call
        if len(results) != len(call.outputs):
            self._depart(f"{call.operator.name} gave another number of tensors than planned")
        for tensor, operand in zip(results, call.outputs, strict=True):
            copy = step.makes.get(operand.storage)
            if copy is None or operand.storage in step.reads:
                continue
            place = tensor.untyped_storage().nbytes(), tensor.storage_offset()
            same_place = place == (operand.storage.size, operand.offset)
            if not (same_place and is_shaped_like(tensor, operand)):
                planned = list(operand.shape)
                self._depart(
                    f"{call.operator.name} gave {_shapes([tensor])}, not the {planned} planned"
                )
            self._copies.take(copy, operand, tensor)

    def _disguise(
        self, result: Any, action: Action, step: Step, originals: dict[int, torch.Tensor]
    ) -> Any:
        """The result as the step will hold it."""
        tensors, made = tensors_in([result]), {}
        for at, operand in enumerate(action.call.outputs):
            if id(tensors[at]) in originals:
                tensors[at] = originals[id(tensors[at])]
            elif operand.storage in step.makes:
                if operand.storage not in made:
                    made[operand.storage] = self._new_stand_in(operand.storage), at
                tensors[at] = window(made[operand.storage][0], operand, operand.offset)
        for _, at in made.values():
            seal(tensors[at])
        return tensors[0] if type(result) is torch.Tensor else substitute_results(result, tensors)

    def _new_stand_in(self, storage: Storage) -> torch.UntypedStorage:
        memory, known = self._arena.void.storage(storage), self._stand_ins
        address = memory._cdata
        known[address] = storage
        self._watches.append(weakref.ref(memory, partial(known.pop, address)))
        return memory

    def _refuse_direct_read(self, tensor: torch.Tensor, method: str) -> None:
        if _address(tensor) in self._stand_ins:
            self._depart(f"it called {method} on a tensor that only operators read when planned")

    def _expectation(self) -> str:
        if self.finished:
            return "after the plan's last operator"
        call = self._actions[self._next_action].call
        shapes = ", ".join(str(list(operand.shape)) for operand in call.inputs) or "no tensor"
        return f"where the plan has {call.operator.name} on {shapes}"

    def _depart(self, how: str) -> NoReturn:
        self._failure = (
            f"the step departed from its plan after {self._next_action} of {len(self._actions)} "
            f"operators: {how}. Its control flow or its shapes depend on data or on state. The "
            "operators so far have had their effects, and the next call will be planned afresh"
        )
        raise InputError(self._failure)


def _matches(call: Call, args: Arguments, kwargs: Keywords, tensors: list[torch.Tensor]) -> bool:
    for tensor, operand in zip(tensors, call.inputs, strict=True):
        if not (
            is_plain(tensor)
            and is_shaped_like(tensor, operand)
            and tensor.device == operand.storage.device
        ):
            return False
    return (
        len(call.operator.written(args, kwargs)) == len(call.written)
        and call.operator.is_random(args, kwargs) == call.random
    )


def _shapes(tensors: list[torch.Tensor]) -> str:
    return ", ".join(str(list(tensor.shape)) for tensor in tensors)
