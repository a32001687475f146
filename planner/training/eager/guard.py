"""The conditions of a call, by which it gets the programs that are likely to serve it."""

import gc
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from planner.pytorch_internals.dispatch import dispatches_itself
from planner.pytorch_internals.running import tree_flatten, tree_leaves
from planner.recording.pytorch.operators import Arguments, Keywords, tensors_in


class Conditions(NamedTuple):
    call: tuple[Any, ...]
    state: list[Any]  # of each module, optimizer and weight
    has_gradient: list[bool]


def _gradient_of(item: Any) -> torch.Tensor | None:
    return item.grad if isinstance(item, torch.Tensor) and item.is_leaf else None


def _fingerprint(item: Any) -> Any:
    if isinstance(item, torch.Tensor) and not is_lazy(item):
        return item.is_nested or item.shape, item.dtype, item.device, item.requires_grad
    if isinstance(item, torch.nn.Module):
        return getattr(item, "training", None)
    if isinstance(item, torch.optim.Optimizer):
        return sum(map(bool, getattr(item, "state", {}).values()))
    return None


def _describe_argument(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested:
            return value.layout
        return _fingerprint(value), value.stride(), _gradient_of(value) is None
    # A number is usually a step count or a learning rate, which calls for no new plan.
    return value if isinstance(value, bool | str) else type(value)


def describe_call(args: Arguments, kwargs: Keywords) -> tuple[Any, ...]:
    leaves, structure = tree_flatten((args, kwargs))
    autocast = [
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        for device in ("cpu", "cuda")
    ]
    on_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return (
        structure,
        list(map(_describe_argument, leaves)),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        autocast,
        torch.cuda.current_stream().cuda_stream if on_gpu else 0,
    )


def _optimizers_of(touched: list[Any]) -> list[torch.optim.Optimizer]:
    """Their state takes memory, and the step may use them in a later call."""
    modules = [item for item in touched if isinstance(item, torch.nn.Module)]
    weights = {id(w) for module in modules for w in module.parameters(recurse=False)}
    weights.update(map(id, touched))
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, torch.optim.Optimizer)}
    return [
        item
        for item in everything
        if type(item) in kinds and id(item) not in weights
        if any(id(p) in weights for g in getattr(item, "param_groups", ()) for p in g["params"])
    ]


class Guard:
    """It only narrows the choice of programs. Each operator is still checked as it runs."""

    def __init__(self, touched: list[Any], arguments: Any) -> None:
        """`touched` has the modules, optimizers and weights that a call used."""
        passing = set(map(id, tree_leaves(arguments)))
        lasting = [
            item
            for item in touched
            if not isinstance(item, torch.Tensor) or (item.is_leaf and id(item) not in passing)
        ]
        self._watched = list(map(weakref.ref, [*lasting, *_optimizers_of(touched)]))

    def conditions(self, call: tuple[Any, ...]) -> Conditions:
        items = [reference() for reference in self._watched]
        has_gradient = [_gradient_of(item) is not None for item in items]
        return Conditions(call, list(map(_fingerprint, items)), has_gradient)

    def gradients(self) -> list[torch.Tensor]:
        return tensors_in(_gradient_of(reference()) for reference in self._watched)

    def persistent(self) -> Iterator[tuple[torch.Tensor, str]]:
        """What the step's modules and optimizers hold, whether or not a call touches it."""
        for item in (reference() for reference in self._watched):
            if isinstance(item, torch.nn.Module):
                tensors, kind = [*item.parameters(False), *item.buffers(False)], "parameter"
            elif isinstance(item, torch.optim.Optimizer):
                states = (list(s.values()) for s in item.state.values() if isinstance(s, dict))
                tensors, kind = tensors_in(states), "optimizer-state"
            else:
                continue
            yield from ((tensor, kind) for tensor in tensors if not dispatches_itself(type(tensor)))
