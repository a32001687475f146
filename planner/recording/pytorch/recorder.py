"""Writes a `CallLog` while PyTorch code runs. It holds no tensor, so frees happen as usual."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import filterfalse
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from planner.recording.pytorch import costs
from planner.recording.pytorch.call_log import Call, CallLog, Operand, Storage
from planner.recording.pytorch.interception import Interceptor, faking
from planner.recording.pytorch.operators import Arguments, Keywords, Operator, tensors_in

_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


def dense_parts(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    for tensor in filterfalse(is_lazy, tensors):
        if tensor.is_nested:
            yield tensor.values()
        elif tensor.layout == torch.strided:
            yield tensor
        else:
            yield from (getattr(tensor, part)() for part in _SPARSE_PARTS.get(tensor.layout, ()))


def _has_no_data(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor) or tensor.is_meta


def _gpu_used(inputs: list[torch.Tensor], kwargs: Keywords) -> torch.device | None:
    if faking():
        return None
    devices = [kwargs.get("device"), *(t.device for t in inputs if not _has_no_data(t))]
    return next((device for device in devices if device and device.type == "cuda"), None)


@cache
def _saved_fields(node_type: type) -> list[str]:
    """Unlike `_saved_*`, reading these runs no hook, which might recompute the tensor."""
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def _saved_by(node: Any) -> list[torch.Tensor]:
    try:
        fields = [getattr(node, name) for name in _saved_fields(node.__class__)]
    except RuntimeError:  # its backward has already run
        return []
    slots = [slot for field in fields for slot in (field if isinstance(field, tuple) else [field])]
    return [slot.data for slot in slots if slot and isinstance(slot.data, torch.Tensor)]


class Recorder(Interceptor):  # type: ignore[no-untyped-call]
    def __init__(self) -> None:
        super().__init__()
        self.log = CallLog()
        self.ran_backward = False
        self._live: dict[int, tuple[Storage, weakref.ref[Any]]] = {}  # by address, which recurs
        self._stopwatch = costs.Stopwatch()
        self._awaiting_autograd: tuple[Call, list[weakref.ref[torch.Tensor]]] | None = None
        self._in_optimizer = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._live.clear)
            stack.enter_context(register_module_forward_hook(self.after_module))
            stack.enter_context(register_optimizer_step_pre_hook(self.before_optimizer))
            stack.enter_context(register_optimizer_step_post_hook(self.after_optimizer))
            with self.intercepting():
                yield
            self._read_autograd()
            self._stopwatch.settle()

    def intercept(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        if operator.name != "detach":  # autograd detaches outputs while it is still saving them
            self._read_autograd()
        tensors = tensors_in([*args, *kwargs.values()])
        known = len(self.log.storages)
        inputs = [self._input(tensor) for tensor in dense_parts(tensors)]
        if operator.name == "lift_fresh":  # torch.tensor() has just filled it, unseen
            for storage in self.log.storages[known:]:
                storage.born = len(self.log.calls)

        # `set_` drops its operand's storage, which must not be freed before this call is logged.
        _held = tensors[0].untyped_storage() if operator.name == "set_" else None
        self._stopwatch.start(_gpu_used(tensors, kwargs))
        result = operator.function(*args, **kwargs)
        self._stopwatch.stop()

        known, results = len(self.log.storages), tensors_in([result])
        node = torch._C._current_autograd_node()
        self.ran_backward |= node is not None
        kind = "optimizer-state" if self._in_optimizer else "gradient" if node else "activation"
        written = [self._operand(t, kind) for t in dense_parts(operator.written(args, kwargs))]
        outputs = [self._operand(tensor, kind) for tensor in dense_parts(results)]
        created = self.log.storages[known:]
        for storage in created:
            storage.born = len(self.log.calls)
        call = Call(operator, inputs, written, outputs, created, operator.is_random(args, kwargs))
        self.log.calls.append(call)

        if any(map(_has_no_data, (*tensors, *results))):
            self.log.estimated = True
            call.cost = costs.estimate(call, args, kwargs, result)
        else:
            self._stopwatch.charge(call)
        if isinstance(getattr(node, "variable", None), torch.nn.Parameter):
            self._label([*tensors, *results], "parameter-gradient", only="gradient")
        if torch.is_grad_enabled() and operator.name != "detach":
            call.differentiable = self.known(t for t in tensors if t.requires_grad)
            if call.differentiable:
                self._awaiting_autograd = call, list(map(weakref.ref, results))
        return result

    def known(self, tensors: Iterable[torch.Tensor]) -> list[Operand]:
        """Those of the tensors whose storages are in the log."""
        parts = dense_parts(t for t in tensors if t.layout == torch.strided and not t.is_nested)
        return [self._operand(t, "") for t in parts if t.untyped_storage()._cdata in self._live]

    def after_module(self, module: torch.nn.Module, *_: Any) -> None:
        self._label(tensors_in(module._buffers.values()), "parameter", only="input")

    def before_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._in_optimizer = True

    def after_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._in_optimizer = False
        for group in optimizer.param_groups:
            self._label(group["params"], "parameter")
            self._label(tensors_in(p.grad for p in group["params"]), "parameter-gradient")
        for state in optimizer.state.values():
            if isinstance(state, dict):
                self._label(tensors_in(state.values()), "optimizer-state")

    def _label(self, tensors: Iterable[torch.Tensor], kind: str, only: str | None = None) -> None:
        for operand in self.known(tensors):
            if only in (None, operand.storage.kind):
                operand.storage.kind = kind

    def _input(self, tensor: torch.Tensor) -> Operand:
        operand = self._operand(tensor, "input")
        if isinstance(tensor, torch.nn.Parameter):
            operand.storage.kind = "parameter"
            # The last step's gradient takes memory even if this step only drops it.
            for part in dense_parts(tensors_in([tensor.grad if tensor.is_leaf else None])):
                self._operand(part, "parameter-gradient")
        return operand

    def _operand(self, tensor: torch.Tensor, kind_if_new: str) -> Operand:
        memory = tensor.untyped_storage()
        address = memory._cdata
        if address not in self._live:
            self.log.storages.append(Storage(0, tensor.device, kind_if_new, None))
            watch = weakref.ref(memory, lambda _: self._on_free(address))
            self._live[address] = self.log.storages[-1], watch
        storage = self._live[address][0]
        operand = Operand(
            storage,
            tensor.dtype,
            tuple(tensor.shape),
            tensor.stride(),
            int(tensor.storage_offset()),
        )
        storage.size = max(storage.size, memory.nbytes())  # `out=` and `resize_` can grow it
        return operand

    def _on_free(self, address: int) -> None:
        storage, _ = self._live.pop(address)
        storage.freed = len(self.log.calls)

    def _read_autograd(self) -> None:
        """Autograd marks an operator's outputs only after the interceptor has returned them."""
        if self._awaiting_autograd is None:
            return
        (call, references), self._awaiting_autograd = self._awaiting_autograd, None
        tracked = [t for t in tensors_in(ref() for ref in references) if t.requires_grad]
        call.differentiable += self.known(tracked)
        if not tracked or call.is_view:
            return
        if call.written and tracked[0]._is_view():  # its node is hidden inside the base's
            call.saved = [o for o in call.inputs if o not in call.written] + call.outputs
        else:
            call.saved = self.known(_saved_by(tracked[0].grad_fn))
