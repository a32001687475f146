"""What is in memory before a call starts, or will be once the optimizer has made its state."""

import copy
import functools
import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from planner.core.errors import InputError
from planner.execution.pytorch.compile.ledger import plain_tensors
from planner.execution.pytorch.compile.tensors import allocated_bytes
from planner.pytorch_internals.dispatch import storage_key

_USABLE_SHARE = 0.95  # of a device's memory; the allocator loses the rest between its blocks
_SEQUENCES = (list, tuple, set)

OptimizerLike = torch.optim.Optimizer | type[torch.optim.Optimizer]


def reachable(*roots: Any) -> list[Any]:
    """The tensors and modules in containers, modules, and what functions close over or name."""
    found, seen, pending = [], {}, list(roots)
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, torch.Tensor | torch.nn.Module):
                found.append(value)
            pending += _contents(value)
    return found


def warns_before_loss(module: Any) -> bool:
    """A transformers model with no `loss_type`, such as GPT-2, does so, which breaks its graph."""
    return getattr(module, "loss_type", "") is None and hasattr(type(module), "loss_function")


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, torch.nn.Module):
        _refuse_sharded(value)
        return [*value.parameters(False), *value.buffers(False), *value.children()]
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, _SEQUENCES):
        return value
    if isinstance(value, torch.optim.Optimizer):
        return value.state.values()
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return [value.__self__]
    if inspect.isfunction(value):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return [*_closed_over(value), *filter(_holds_weights, named)]
    return ()


def _closed_over(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue


def _holds_weights(value: Any) -> bool:
    return isinstance(value, torch.Tensor | torch.nn.Module | torch.optim.Optimizer)


def _refuse_sharded(module: torch.nn.Module) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel):
        raise InputError(
            "planner.compile does not support FSDP2 (fully_shard) or FSDP: they gather and free "
            "weights in hooks, which a plan cannot see. DistributedDataParallel works"
        )


def main_device(tensors: Iterable[torch.Tensor]) -> torch.device:
    """The accelerator that holds most, or else the CPU."""
    totals: dict[torch.device, int] = defaultdict(int)
    for tensor in tensors:
        if not (tensor.is_cpu or tensor.is_meta):
            totals[tensor.device] += tensor.nbytes
    device = max(totals, key=totals.__getitem__, default=torch.device("cpu"))
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"planner.compile supports CUDA and the CPU, not {device.type}")
    return device


def bytes_with_gradients(tensors: Iterable[torch.Tensor], device: torch.device) -> int:
    parts = [part for t in tensors for part in (t, t.grad if t.is_leaf else None)]
    sizes = {
        storage_key(tensor.untyped_storage()): allocated_bytes(tensor, device)
        for tensor in plain_tensors(parts)
    }
    return sum(sizes.values())


def held_on_gpu(device: torch.device) -> int:
    _start_libraries(device)
    return torch.cuda.memory_allocated(device)


@functools.cache
def _start_libraries(device: torch.device) -> None:
    """cuBLAS takes a workspace for each thread that first multiplies, and keeps it."""
    with torch.enable_grad():
        square = torch.ones(16, 16, device=device, requires_grad=True)
        torch.autograd.grad(torch.addmm(square[0], square, square).sum(), square)


def capacity(device: torch.device) -> int:
    """What this process can have of the device."""
    if device.type == "cpu":
        return int(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * _USABLE_SHARE)
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return int(min(free + torch.cuda.memory_reserved(device), allowed) * _USABLE_SHARE)


def state_bytes(optimizer: OptimizerLike, weights: list[torch.Tensor], device: torch.device) -> int:
    """The state that the optimizer has once it has stepped, from a step on tensors with no data."""
    if isinstance(optimizer, type):
        optimizer = optimizer(weights)  # type: ignore[call-arg]
    dry = copy.copy(optimizer)  # this takes its settings and leaves its hooks
    dry.state, dry.param_groups = defaultdict(dict), []
    for group in optimizer.param_groups:
        trained = [p for p in group["params"] if p.requires_grad and p.device == device]
        empty = [torch.empty_like(p, device="meta", requires_grad=True) for p in trained]
        for weight in empty:
            weight.grad = torch.empty_like(weight)
        plain = dict.fromkeys(group.keys() & {"fused", "foreach", "capturable"}, False)
        dry.param_groups.append({**group, **plain, "params": empty})
    try:
        dry.step()
    except Exception as error:
        # One that reads its data has, as a rule, made the state of its first weight by then.
        first = next(iter(dry.state.items()), None)
        if not (first and first[1]):
            raise InputError(
                f"cannot tell how much state {type(optimizer).__name__} keeps ({error}); "
                "leave out optimizer=, and take its state off the budget"
            ) from error
        total = sum(p.numel() for group in dry.param_groups for p in group["params"])
        return sum(t.nbytes for t in reachable(first[1]) if t.dim()) * total // first[0].numel()
    return sum(tensor.nbytes for tensor in reachable(dry.state))
