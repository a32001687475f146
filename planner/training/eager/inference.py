"""Steps that keep nothing for a backward pass, and say so if one is tried."""

from collections.abc import Callable
from typing import Any

import torch

from planner.core.errors import InputError
from planner.pytorch_internals.running import tree_leaves, tree_map_only
from planner.recording.pytorch.operators import tensors_in

_NO_BACKWARD = (
    "an inference plan keeps nothing for a backward pass: optimize the step with "
    "mode='training', and call backward inside it so that its activations can be planned"
)


class _RefuseBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, hidden: list[torch.Tensor]) -> torch.Tensor:
        return hidden[0].detach()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise InputError(_NO_BACKWARD)


def has_graph(result: Any) -> bool:
    return any(tensor.grad_fn is not None for tensor in tensors_in(tree_leaves(result)))


def detached(result: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda t: t if t.grad_fn is None else t.detach(), result)


def without_gradients(step: Callable[..., Any]) -> Callable[..., Any]:
    def forward_only(*args: Any, **kwargs: Any) -> Any:
        try:
            with torch.no_grad():
                return step(*args, **kwargs)
        except RuntimeError as error:
            if "does not require grad" in str(error):
                raise InputError(_NO_BACKWARD) from error
            raise

    return forward_only


def refusing_backward(result: Any) -> Any:
    """Merely detached, a result would drop out of a larger loss's gradient without a word."""
    if not torch.is_grad_enabled():
        return result
    anchor = torch.empty(0, requires_grad=True)

    def guarded(tensor: torch.Tensor) -> Any:
        if tensor.requires_grad or not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        return _RefuseBackward.apply(anchor, [tensor])

    return tree_map_only(torch.Tensor, guarded, result)
