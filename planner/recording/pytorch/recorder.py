"""Writes a `CallLog` while PyTorch code runs. It holds no tensor, so frees happen as usual."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from planner.pytorch_internals import autograd, dispatch, fake
from planner.recording.pytorch import meters
from planner.recording.pytorch.call_log import Call, CallLog, Operand, Storage
from planner.recording.pytorch.interception import Interceptor
from planner.recording.pytorch.operators import (
    Arguments,
    Keywords,
    Operator,
    dense_parts,
    describe,
    tensors_in,
)
from planner.recording.pytorch.shared_context import SharedContext
from planner.recording.pytorch.sites import Site, Sites, frames

_PROFILER_NOTE = "a profiler was running, so the workspaces of operators on the CPU are left out"
_recorders: list["Recorder"] = []


def _report_resizes() -> AbstractContextManager[object]:
    """FSDP frees and regains a storage's memory this way, and no operator shows it."""
    resize = torch.UntypedStorage.resize_

    def resize_and_report(memory: torch.UntypedStorage, size: int) -> Any:
        before = memory.nbytes()
        result = resize(memory, size)
        for recorder in _recorders if size != before else ():
            recorder.renew(memory, before)
        return result

    return patch.object(torch.UntypedStorage, "resize_", resize_and_report)


_RESIZES_REPORTED = SharedContext(_report_resizes)


def _gpu_used(inputs: list[torch.Tensor], kwargs: Keywords) -> torch.device | None:
    devices = [kwargs.get("device"), *(tensor.device for tensor in inputs)]
    return next((device for device in devices if device and device.type == "cuda"), None)


def _is_working_out_shapes() -> bool:
    """DTensor first runs each operator on fake tensors of the global shape."""
    return any(frame.f_code.co_filename.endswith("_sharding_prop.py") for frame in frames())


class Recorder(Interceptor):  # type: ignore[no-untyped-call]
    def __init__(self, *, host_workspaces: bool = False) -> None:
        super().__init__()
        self._measuring = not fake.is_standing_in()
        self.log = CallLog(estimated=not self._measuring)
        self.ran_backward = False
        self._live: dict[int, tuple[Storage, weakref.ref[Any]]] = {}  # by address, which recurs
        self._host_workspaces = host_workspaces
        self._workspaces: dict[str, int] = {}
        self._charges = meters.Charges()
        self._sites = Sites()
        self.log.modules = self._sites.called
        self._awaiting_autograd: tuple[Call, list[weakref.ref[torch.Tensor]]] | None = None
        self._in_optimizer = False
        self._phase = "forward"

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._live.clear)
            _recorders.append(self)
            stack.callback(_recorders.remove, self)
            stack.enter_context(_RESIZES_REPORTED)
            stack.enter_context(self._sites.following())
            stack.enter_context(register_module_forward_hook(self.after_module))
            stack.enter_context(register_optimizer_step_pre_hook(self.before_optimizer))
            stack.enter_context(register_optimizer_step_post_hook(self.after_optimizer))
            with self.intercepting():
                yield
            self._read_autograd()
            self._charges.settle()

    def intercept(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        tensors = tensors_in([*args, *kwargs.values()])
        no_data = dispatch.faking() or any(map(dispatch.has_no_data, tensors))
        if no_data and _is_working_out_shapes():
            return operator.function(*args, **kwargs)
        if operator.name != "detach":  # autograd detaches outputs while it is still saving them
            self._read_autograd()
        known = len(self.log.storages)
        inputs = [self._input(tensor) for tensor in dense_parts(tensors)]
        if operator.name == "lift_fresh":  # torch.tensor() has just filled it, unseen
            for storage in self.log.storages[known:]:
                storage.born = len(self.log.calls)
        arguments = {k: self._describe(v) for k, v in operator.given(args, kwargs).items()}

        # An operator may drop a storage of its operand, as `set_` and sums of sparse tensors do.
        # It must not count as freed before this call is logged.
        written = operator.written(args, kwargs)
        replaceable = tensors[:1] if operator.name == "set_" else written
        _held = [part.untyped_storage() for part in dense_parts(replaceable)]
        run = partial(operator.function, *args, **kwargs)
        if no_data or operator.is_view or not self._measuring:
            reading = meters.Reading(run())
        elif gpu := _gpu_used(tensors, kwargs):
            reading = meters.on_gpu(run, gpu, len(tensors))
        else:
            reading = self._run_on_host(run, operator, inputs, arguments)

        results, node = tensors_in([reading.result]), autograd.running_node()
        site, random = self._sites.here(node), operator.is_random(args, kwargs)
        call = self._log_call(operator, inputs, written, results, node, site, arguments, random)
        self.log.estimated |= no_data or any(map(dispatch.has_no_data, results))
        self._charges.charge(call, reading)

        if isinstance(getattr(node, "variable", None), torch.nn.Parameter):
            self._label([*tensors, *results], "parameter-gradient", only="gradient")
        if torch.is_grad_enabled() and operator.name != "detach":
            call.differentiable = self.known(t for t in tensors if t.requires_grad)
            if call.differentiable:
                self._awaiting_autograd = call, list(map(weakref.ref, results))
        return reading.result

    def known(self, tensors: Iterable[torch.Tensor]) -> list[Operand]:
        """Those of the tensors whose storages are in the log."""
        parts = dense_parts(t for t in tensors if t.layout == torch.strided and not t.is_nested)
        return [
            self._operand(part, "")
            for part in parts
            if dispatch.storage_key(part.untyped_storage()) in self._live
        ]

    def count(self, tensors: Iterable[torch.Tensor]) -> None:
        """Logs tensors that hold memory whether or not an operator touches them."""
        for tensor in tensors:
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            for part in dense_parts(_unwrapped([tensor])):
                storage = self._operand(part, "unknown").storage
                storage.kind = "parameter" if is_parameter else storage.kind
            if is_parameter:
                self._count_gradient(tensor)

    def adopt(self, memory: torch.UntypedStorage, storage: Storage) -> None:
        """Watches a living storage under a record that is in the log already."""
        address = dispatch.storage_key(memory)
        self._live[address] = storage, weakref.ref(memory, lambda _: self._on_free(address))

    def renew(self, memory: torch.UntypedStorage, size_before: int) -> None:
        """From here on it is another storage, of the size that it has now."""
        old = self._storage(memory, memory, "input")
        old.size = max(old.size, size_before)
        new = Storage(memory.nbytes(), old.device, old.kind, len(self.log.calls))
        if size_before and new.size:  # its bytes are copied, so both exist for a moment
            read, made = (Operand(s, torch.uint8, (s.size,), (1,), 0) for s in (old, new))
            copy, site = describe(torch.ops.aten.resize.default), self._sites.here(None)
            self.log.calls.append(
                Call(copy, [read], [], [made], [new], False, site, self._phase, {})
            )
        self._on_free(dispatch.storage_key(memory))
        self.log.storages.append(new)
        self.adopt(memory, new)

    def after_module(self, module: torch.nn.Module, *_: Any) -> None:
        self._label(module.buffers(recurse=False), "parameter", only="input")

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

    def _log_call(
        self,
        operator: Operator,
        inputs: list[Operand],
        written: list[torch.Tensor],
        results: list[torch.Tensor],
        node: Any,
        site: Site,
        arguments: dict[str, Any],
        random: bool,
    ) -> Call:
        known, phase = len(self.log.storages), self._next_phase(node)
        self.ran_backward |= node is not None
        if phase == "optimizer" and self._in_optimizer:
            kind = "optimizer-state"
        else:  # a module that runs in the backward pass is being repeated by checkpointing
            kind = "gradient" if node and not self._sites.in_module else "activation"
        changed, outputs = (
            [self._operand(part, kind) for part in dense_parts(tensors)]
            for tensors in (written, results)
        )
        created = self.log.storages[known:]
        for storage in created:
            storage.born = len(self.log.calls)
        call = Call(operator, inputs, changed, outputs, created, random, site, phase, arguments)
        self.log.calls.append(call)
        return call

    def _run_on_host(
        self, run: partial[Any], operator: Operator, inputs: list[Operand], arguments: Keywords
    ) -> meters.Reading:
        if not self._host_workspaces:
            return meters.on_host(run)
        # Calls that look alike take the same workspace, so the profiler watches only the first.
        constants = [v for v in arguments.values() if not _has_operand(v)]
        look = repr((operator.name, [operand[1:4] for operand in inputs], constants))
        if look not in self._workspaces and not dispatch.is_profiling():
            reading = meters.on_host_with_workspace(run)
            self._workspaces[look] = reading.workspace
            return reading
        if look not in self._workspaces and _PROFILER_NOTE not in self.log.notes:
            self.log.notes.append(_PROFILER_NOTE)
        reading = meters.on_host(run)
        reading.workspace = self._workspaces.get(look, 0)
        return reading

    def _next_phase(self, node: Any) -> str:
        """An optimizer's closure runs a forward pass; clipping gradients is part of an update."""
        if node is not None:
            self._phase = "backward"
        elif self._sites.in_module or (torch.is_grad_enabled() and not self._in_optimizer):
            self._phase = "forward"
        elif self._in_optimizer:
            self._phase = "forward" if torch.is_grad_enabled() else "optimizer"
        elif self._phase == "backward":
            self._phase = "optimizer"
        return self._phase

    def _describe(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            parts = list(dense_parts([value]))
            return self._operand(parts[-1], "input") if parts else None
        if isinstance(value, list | tuple):
            return [self._describe(item) for item in value]
        if isinstance(value, torch.device):
            return fake.as_shown(value)
        return None if isinstance(value, torch.UntypedStorage) else value

    def _label(self, tensors: Iterable[torch.Tensor], kind: str, only: str | None = None) -> None:
        for operand in self.known(_unwrapped(tensors)):
            if only in (None, operand.storage.kind):
                operand.storage.kind = kind

    def _input(self, tensor: torch.Tensor) -> Operand:
        operand = self._operand(tensor, "input")
        if isinstance(tensor, torch.nn.Parameter):
            operand.storage.kind = "parameter"
            self._count_gradient(tensor)
        elif operand.storage.kind == "unknown":
            operand.storage.kind = "input"
        return operand

    def _count_gradient(self, parameter: torch.Tensor) -> None:
        """The last step's gradient takes memory even if this step only drops it."""
        if parameter.is_leaf and parameter.grad is not None:
            for part in dense_parts(_unwrapped([parameter.grad])):
                storage = self._operand(part, "parameter-gradient").storage
                storage.kind = "parameter-gradient" if storage.kind == "unknown" else storage.kind

    def _operand(self, tensor: torch.Tensor, kind_if_new: str) -> Operand:
        memory = tensor.untyped_storage()
        storage = self._storage(memory, tensor, kind_if_new)
        storage.size = max(storage.size, memory.nbytes())  # `out=` and `resize_` can grow it
        shape, offset = tuple(tensor.shape), int(tensor.storage_offset())
        return Operand(storage, tensor.dtype, shape, tensor.stride(), offset)

    def _storage(self, memory: torch.UntypedStorage, owner: Any, kind: str) -> Storage:
        """On a fake GPU, reading a device is slow, so only a new storage's owner is asked."""
        address = dispatch.storage_key(memory)
        if address not in self._live:
            self.log.storages.append(Storage(0, owner.device, kind, None))
            self.adopt(memory, self.log.storages[-1])
        return self._live[address][0]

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
        if call.written and autograd.is_view(tracked[0]):  # its node is hidden inside the base's
            call.saved = [o for o in call.inputs if o not in call.written] + call.outputs
        else:
            call.saved = self.known(autograd.saved_by(tracked[0].grad_fn))


def _has_operand(value: Any) -> bool:
    return isinstance(value, Operand) or (isinstance(value, list) and any(map(_has_operand, value)))


def _unwrapped(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    for tensor in tensors:
        if dispatch.dispatches_itself(type(tensor)):
            yield from _unwrapped(tensors_in(dispatch.wrapped_tensors(tensor)))
        else:
            yield tensor
