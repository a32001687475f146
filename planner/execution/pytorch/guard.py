"""What must be as it was in a rehearsal, for a call to be expected to run the same operators."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from planner.recording.pytorch.operators import Arguments, Keywords


def fingerprint(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        unset = item.is_leaf and item.grad is None
        return item.shape, item.dtype, item.device, item.requires_grad, unset
    if isinstance(item, torch.nn.Module):
        return getattr(item, "training", None)
    if isinstance(item, torch.optim.Optimizer):
        return sum(map(bool, getattr(item, "state", {}).values()))
    return None


def _describe_argument(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        strided = value.layout == torch.strided
        return fingerprint(value), value.stride() if strided else value.layout
    # A number is usually a step count or a learning rate, which calls for no new plan.
    return value if isinstance(value, bool | str) else type(value)


def circumstances(args: Arguments, kwargs: Keywords) -> tuple[Any, ...]:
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


class Guard:
    """It only chooses among plans. Each operator is still checked as it runs."""

    def __init__(self, call: tuple[Any, ...], watched: Iterable[tuple[Any, Any]]) -> None:
        self._call = call
        self._watched = [(weakref.ref(item), expected) for item, expected in watched]

    def holds(self, call: tuple[Any, ...]) -> bool:
        return call == self._call and all(
            (item := reference()) is None or fingerprint(item) == expected
            for reference, expected in self._watched
        )
