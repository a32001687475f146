"""One plain run of a step, recorded in enough detail to check and to redirect a later run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from planner.core.errors import InputError
from planner.execution.pytorch.guard import Guard, circumstances, fingerprint
from planner.execution.pytorch.operands import constants, is_plain
from planner.execution.pytorch.snapshot import Snapshot
from planner.execution.pytorch.spilling import Spiller
from planner.execution.pytorch.stand_ins import WRITABLE_ACCESS, watching_direct_reads
from planner.execution.pytorch.trial import Trial, try_out
from planner.recording.pytorch.call_log import Call, Operand, Storage
from planner.recording.pytorch.operators import (
    Arguments,
    Keywords,
    Operator,
    dense_parts,
    tensors_in,
)
from planner.recording.pytorch.recorder import Recorder

NEEDS_DATA = "optimize runs real operators; plan fake or meta tensors with a Tape"


@dataclass(frozen=True, slots=True)
class Action:
    """A call that is not a view. An opaque one runs once, on the step's own tensors."""

    call: Call
    time: int  # its index in the log
    constants: tuple[Any, ...]
    trial: Trial
    grad_mode: bool  # some kernels save more for backward when it is on
    opaque: bool


def _is_index_list(operand: Operand) -> bool:
    """Compiled code reads lengths and split points from these without running an operator."""
    on_host = operand.storage.device.type == "cpu"
    return on_host and len(operand.shape) <= 1 and operand.dtype in (torch.int32, torch.int64)


def _memories(tensors: list[torch.Tensor]) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in dense_parts(tensors)]


def _is_foreign(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and not tensor.untyped_storage().resizable()


class Rehearsal(Recorder):  # type: ignore[no-untyped-call]
    def __init__(self, snapshot: Snapshot, trials: dict[Any, Trial]) -> None:
        super().__init__()
        self.actions: list[Action] = []
        self.returned_graph = False
        self.shared: set[Storage] = set()  # with NumPy or the like, which may write to them unseen
        self._snapshot, self._trials = snapshot, trials
        self._pinned: set[Storage] = set()  # the step needs real tensors for these
        self._touched: set[int] = set()
        self._streams: set[Any] = set()
        self._spiller = Spiller()

    def perform(self, step: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Guard:
        call = circumstances(args, kwargs)
        before = [(item, fingerprint(item)) for item in self._snapshot.training_state]
        with self.recording(), watching_direct_reads(self._pin):
            result = step(*args, **kwargs)
        self._spiller.bring_back_all()
        self.returned_graph = any(t.grad_fn is not None for t in tensors_in(tree_leaves(result)))
        if self.log.estimated:
            raise InputError(NEEDS_DATA)
        if not self.actions:
            raise InputError("the step ran no PyTorch operator")
        if len({stream.device for stream in self._streams}) < len(self._streams):
            raise InputError("the step uses several CUDA streams, and an arena can serve only one")
        for action in self.actions:
            trial, cost = action.trial, action.call.cost
            trial.cost = cost if trial.cost is None else min(trial.cost, cost)
        return Guard(call, (pair for pair in before if id(pair[0]) in self._touched))

    def plannable(self, device: torch.device) -> set[Storage]:
        """What the step makes and drops again, and only ever touches through operators."""
        return {
            storage
            for action in self.actions
            for storage in action.call.created
            if storage.device == device
            and storage.freed is not None
            and storage not in self._pinned
        }

    def intercept(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        tensors = tensors_in([*args, *kwargs.values()])
        if any(map(is_lazy, tensors)):
            raise InputError("a lazy module has no parameters yet: call it once before optimize")
        self._touched.update(
            id(t) for t in tensors if t.requires_grad or type(t) is not torch.Tensor
        )
        written = operator.written(args, kwargs)
        shapes = [tensor.shape for tensor in written]
        self._snapshot.save_contents(t for t in dense_parts(written) if self._is_source(t))
        if (generator := operator.argument("generator", args, kwargs)) is not None:
            self._snapshot.save_generator(generator)

        memories = _memories(tensors)
        record = partial(super().intercept, operator, args, kwargs)
        result = self._spiller.with_room(memories, record)
        call = self.log.calls[-1]
        plain = all(map(is_plain, (*tensors, *tensors_in([result]))))
        if operator.is_view and plain and not operator.name.startswith("resize"):
            return result
        self.shared.update(o.storage for o in self.known(t for t in tensors if _is_foreign(t)))
        own = {*call.created, *(operand.storage for operand in call.written)}
        opaque = (
            operator.is_view
            or not (operator.is_builtin and plain and (call.inputs or call.outputs))
            or shapes != [tensor.shape for tensor in written]
            or any(operand.storage not in own for operand in call.outputs)
        )
        if opaque:
            self._pinned.update(operand.storage for operand in (*call.inputs, *call.outputs))
            self._spiller.withdraw(memories)
        elif len(call.created) == len(call.outputs):
            self._spiller.offer(_memories(tensors_in([result])))
        self._pinned.update(o.storage for o in call.outputs if _is_index_list(o))
        if operator.is_view:
            return result

        fixed = constants(operator, args, kwargs)
        trial = (
            Trial() if opaque or self.log.estimated else self._trial(fixed, args, kwargs, result)
        )
        time = len(self.log.calls) - 1
        self.actions.append(Action(call, time, fixed, trial, torch.is_grad_enabled(), opaque))
        self._streams.update(torch.cuda.current_stream(t.device) for t in tensors[:1] if t.is_cuda)
        return result

    def after_module(self, module: torch.nn.Module, *_: Any) -> None:
        super().after_module(module)
        self._touched.add(id(module))

    def before_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        super().before_optimizer(optimizer)
        self._touched.add(id(optimizer))

    def _trial(self, fixed: Any, args: Arguments, kwargs: Keywords, result: Any) -> Trial:
        call = self.log.calls[-1]
        shapes = tuple((o.storage.device, o.dtype, o.shape, o.strides) for o in call.inputs)
        key = call.operator, fixed, shapes, torch.is_grad_enabled()
        if key not in self._trials:
            needed = _memories(tensors_in([args, list(kwargs.values()), result]))
            trial = partial(try_out, call, args, kwargs, result)
            self._trials[key] = self._spiller.with_room(needed, trial)
        return self._trials[key]

    def _is_source(self, tensor: torch.Tensor) -> bool:
        return all(operand.storage.born is None for operand in self.known([tensor]))

    def _pin(self, tensor: torch.Tensor, method: str) -> None:
        if operands := self.known([tensor]):
            self._pinned.add(operands[0].storage)
            if method in WRITABLE_ACCESS:
                self.shared.add(operands[0].storage)
            self._spiller.withdraw([tensor.untyped_storage()])
