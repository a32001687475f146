"""The circumstances of a call, by which it gets the programs that are likely to serve it."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from planner.pytorch_internals.dispatch import dispatches_itself
from planner.pytorch_internals.running import tree_flatten
from planner.recording.pytorch.operators import Arguments, Keywords, tensors_in


def fingerprint(item: Any) -> Any:
    if isinstance(item, torch.Tensor) and not is_lazy(item):
        unset = item.is_leaf and item.grad is None
        return item.is_nested or item.shape, item.dtype, item.device, item.requires_grad, unset
    if isinstance(item, torch.nn.Module):
        return getattr(item, "training", None)
    if isinstance(item, torch.optim.Optimizer):
        return sum(map(bool, getattr(item, "state", {}).values()))
    return None


def _describe_argument(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        strided = value.layout == torch.strided and not value.is_nested
        return (fingerprint(value), value.stride()) if strided else value.layout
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


def in_use(candidates: list[Any], touched: set[int]) -> list[Any]:
    """Those that the step touched, and the optimizers of its weights, which it may yet use."""
    used = [item for item in candidates if id(item) in touched]
    weights = touched | {
        id(weight)
        for item in used
        if isinstance(item, torch.nn.Module)
        for weight in item.parameters(recurse=False)
    }
    return used + [
        item
        for item in candidates
        if isinstance(item, torch.optim.Optimizer) and id(item) not in touched
        if any(id(p) in weights for g in getattr(item, "param_groups", ()) for p in g["params"])
    ]


class Guard:
    """It only narrows the choice of programs. Each operator is still checked as it runs."""

    def __init__(self, watched: Iterable[Any]) -> None:
        self._watched = list(map(weakref.ref, watched))

    def circumstances(self, args: Arguments, kwargs: Keywords) -> tuple[Any, ...]:
        return describe_call(args, kwargs), [fingerprint(item()) for item in self._watched]

    def residents(self) -> Iterator[tuple[torch.Tensor, str]]:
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
