"""What is in memory when a step starts, or will be once the optimizer has made its state."""

import functools
import inspect
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from planner.core.errors import InputError
from planner.training.runtime.optimizer_needs import OptimizerLike, Optimizers, needs_of, update_of
from planner.training.step.record import Hosted, Residents
from planner.training.tensors import block_bytes, bytes_on, plain_tensors

_USABLE_SHARE = 0.95  # of a device's memory; the allocator loses the rest between its blocks


def reachable(*roots: Any) -> list[Any]:
    """The tensors and modules in containers, modules, and what functions close over or name."""
    found, seen, pending = [], {}, list(roots)[::-1]
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, Tensor | nn.Module):
                found.append(value)
            pending += list(_contents(value))[::-1]
    return found


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, nn.Module):
        return [*value.parameters(False), *value.buffers(False), *value.children()]
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | set):
        return value
    if isinstance(value, Optimizer):
        return value.state.values()
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return [value.__self__]
    if inspect.isfunction(value):
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        return [
            *_closed_over(value),
            *(v for v in named if isinstance(v, Tensor | nn.Module | Optimizer)),
        ]
    return ()


def _closed_over(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue


def is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and isinstance(module, fsdp.FullyShardedDataParallel):
        raise InputError(
            "planner.compile supports FSDP2 (fully_shard), not FullyShardedDataParallel"
        )
    return bool(fsdp) and isinstance(module, fsdp.FSDPModule)  # type: ignore[union-attr]


def main_device(tensors: Iterable[Tensor]) -> torch.device:
    """The accelerator that holds most, or else the CPU."""
    totals: dict[torch.device, int] = defaultdict(int)
    for tensor in tensors:
        if not (tensor.is_cpu or tensor.is_meta):
            totals[tensor.device] += tensor.numel()
    device = max(totals, key=totals.__getitem__, default=torch.device("cpu"))
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"planner.compile supports CUDA and the CPU, not {device.type}")
    return device


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def capacity(device: torch.device) -> int:
    """What this process can have of the device."""
    if device.type == "cpu":
        return int(host_bytes() * _USABLE_SHARE)
    return int(allowed_bytes(device) * _USABLE_SHARE)


def allowed_bytes(device: torch.device) -> int:
    """The most that the allocator can reserve."""
    free, total = torch.cuda.mem_get_info(device)
    cap = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), cap)


@functools.cache
def start_libraries(device: torch.device, stream: Any) -> None:
    """cuBLAS takes a workspace for each thread and stream that first multiplies, and keeps it."""
    with torch.inference_mode(False), torch.enable_grad():
        square = torch.ones(16, 16, device=device, requires_grad=True)
        torch.autograd.grad(torch.addmm(square[0], square, square).sum(), square)


class Inventory:
    """The tensors that outlast a step. It holds them weakly."""

    def __init__(self, optimizers: Sequence[OptimizerLike]) -> None:
        self.optimizers = Optimizers(optimizers)
        self.names: dict[int, str] = {}
        self._taken: set[str] = set()
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._inputs: list[weakref.ref[Tensor]] = []  # of the latest step
        self._cached: tuple[Any, Residents] | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return list(self._tensors.values())

    @property
    def trained(self) -> list[Tensor]:
        return [t for t in self._tensors.values() if t.requires_grad and t.is_leaf]

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors

    def add(self, found: Iterable[Any]) -> None:
        for value in found:
            if isinstance(value, Tensor):
                self._tensors[id(value)] = value
            else:
                for name, weight in value.named_parameters() if id(value) not in self.names else ():
                    if id(weight) not in self.names:  # two models may use the same names
                        self.names[id(weight)] = name + f"#{len(self.names)}" * (
                            name in self._taken
                        )
                        self._taken.add(name)
                self.names |= dict.fromkeys(map(id, value.modules()), "")

    def note_inputs(self, tensors: Iterable[Tensor]) -> None:
        self._inputs += map(weakref.ref, tensors)

    def drop_inputs(self) -> None:
        """Batches that are kept in a list would otherwise add up from step to step."""
        while self._inputs:
            self._tensors.pop(id(self._inputs.pop()()), None)

    def everything(self) -> list[Any]:
        return self.tensors + [t for w in self.trained for t in (w.grad, *self.state_of(w))]

    def state_of(self, weight: Tensor) -> list[Tensor]:
        states = [optimizer.state.get(weight) for optimizer in self.optimizers.instances]
        return [value for value in reachable(states) if isinstance(value, Tensor)]

    def move_state(self, weight: Tensor, move: Callable[[Tensor], Tensor]) -> None:
        """A count of steps goes with the rest only where the optimizer keeps it on the device."""
        for optimizer in self.optimizers.instances:
            groups, state = optimizer.param_groups, optimizer.state.get(weight, {})
            is_fused = any(group.get("fused") or group.get("capturable") for group in groups)
            for name, value in state.items():
                if isinstance(value, Tensor) and (name != "step" or is_fused):
                    state[name] = move(value)

    def local_bytes(self, weight: Tensor, device: torch.device) -> int:
        return sum(block_bytes(part.nbytes, device) for part in plain_tensors([weight]))

    def training_bytes(self, weight: Tensor, device: torch.device) -> int:
        """With its gradient and its state, once they exist."""
        size = self.local_bytes(weight, device)
        if not weight.requires_grad:
            return size
        return 2 * size + needs_of(self.optimizers.of(weight), weight, device).state

    def residents(
        self, device: torch.device, allocated: int, hosted: Mapping[int, Tensor]
    ) -> Residents:
        """The total is the allocator's own figure on a GPU, and what can be reached on a CPU."""
        trained = self.trained
        accumulating = frozenset(id(weight) for weight in trained if weight.grad is not None)
        states = [(id(o), len(o.state), len(o.param_groups)) for o in self.optimizers.instances]
        key = device, accumulating, len(trained), states, len(hosted)
        if device.type == "cpu" or not self._cached or self._cached[0] != key:
            self._cached = key, self._counted(device, trained, accumulating, hosted)
        found = self._cached[1]
        return replace(found, total=found.total + allocated)

    def _counted(
        self,
        device: torch.device,
        trained: list[Tensor],
        accumulating: frozenset[int],
        hosted: Mapping[int, Tensor],
    ) -> Residents:
        weights, gradients, state, to_come, seen = {}, {}, {}, 0, set()
        for at, tensor in enumerate(self._tensors.values()):
            if id(tensor) in hosted or not isinstance(tensor, nn.Parameter):
                continue
            name = self.names.get(id(tensor), f"weight{at}")
            storages = frozenset(
                part.untyped_storage().data_ptr() for part in plain_tensors([tensor])
            )
            weights[name] = bytes_on(device, [tensor]) * (storages not in seen)
            seen.add(storages)
            if tensor.requires_grad and tensor.device == device:
                gradients[name] = bytes_on(device, [tensor.grad])
                state[name] = bytes_on(device, self.state_of(tensor))
                if not self.state_of(tensor):
                    state[name] = needs_of(self.optimizers.of(tensor), tensor, device).state
                    to_come += state[name]
        total = to_come
        if device.type == "cpu":
            others = [t.grad for t in trained] + reachable(self.optimizers.instances)
            total += bytes_on(device, self.tensors + others)
        here = [w for w in trained if w.device == device or id(w) in hosted]
        update = update_of(self.optimizers, here, device, hosted)
        moved = tuple(self._hosted(at, weight, device) for at, weight in enumerate(hosted.values()))
        return Residents(
            total, weights, gradients, state, accumulating, self.names, to_come, update, moved
        )

    def _hosted(self, at: int, weight: Tensor, device: torch.device) -> Hosted:
        size, trains = self.local_bytes(weight, device), weight.requires_grad
        state = self.training_bytes(weight, device) - size * (1 + trains)
        return Hosted(id(weight), self.names.get(id(weight), f"hosted{at}"), size, trains, state)
