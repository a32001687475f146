"""Ways to have an operator write its outputs straight into memory of our choosing."""

from functools import cache
from typing import Any

import torch

from planner.pytorch_internals.dispatch import schema_of
from planner.recording.pytorch.operators import Arguments, Keywords, Operator
from planner.training.eager.capture.recording import OutVariant

UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}

# Listed, because a rarely used `out=` form cannot even be tried safely: cudnn_batch_norm's
# corrupts reference counts in PyTorch 2.11.
_TRUSTED = {
    *("addmm", "baddbmm", "bmm", "mm", "cat", "stack", "gather", "index_select", "mean", "sum"),
    *("_log_softmax", "_log_softmax_backward_data", "_softmax", "_softmax_backward_data"),
    *("avg_pool2d", "avg_pool2d_backward", "max_unpool2d", "native_batch_norm"),
    *("max_pool2d_with_indices", "max_pool2d_with_indices_backward", "nll_loss_backward"),
}


def _copy(args: Arguments, kwargs: Keywords, outs: list[torch.Tensor]) -> torch.Tensor:
    return outs[0].copy_(args[0])


# PyTorch's own `out=` forms of these make a temporary and copy it.
_BY_HAND: dict[str, OutVariant] = {
    "relu": lambda args, _, outs: torch.clamp_min(args[0], 0, out=outs[0]),
    "clone": _copy,
    "_to_copy": _copy,
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), lambda _, __, outs: outs[0].zero_()),
    **dict.fromkeys(UNINITIALISED, lambda _, __, outs: outs[0]),
}


def _inputs(overload: Any) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in schema_of(overload).arguments if not a.is_out]


@cache
def out_variant_of(operator: Operator) -> OutVariant | None:
    """A candidate, to be used only once a probe has shown the same results from it."""
    if not operator.is_builtin:
        return None
    if operator.name in _BY_HAND:
        return _BY_HAND[operator.name]
    if not (operator.is_elementwise or operator.name in _TRUSTED):
        return None
    packet = operator.function.overloadpacket
    for overload in (getattr(packet, name) for name in packet.overloads()):
        names = [argument.name for argument in schema_of(overload).arguments if argument.is_out]
        same_inputs = _inputs(overload) == _inputs(operator.function)
        if names and same_inputs and torch.Tag.generated not in overload.tags:
            return _with_outs(overload, names)
    return None


def _with_outs(overload: Any, names: list[str]) -> OutVariant:
    return lambda args, kwargs, outs: overload(
        *args, **kwargs, **dict(zip(names, outs, strict=True))
    )
