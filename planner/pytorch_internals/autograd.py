"""What autograd is doing, and what its nodes hold."""

from functools import cache
from typing import Any

import torch


def running_node() -> Any:
    """The node whose backward is running on this thread, or None."""
    return torch._C._current_autograd_node()


def nodes_made() -> int:
    """This thread's count, which is the number that its next node will get."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


@cache
def _saved_fields(node_type: type) -> list[str]:
    """Unlike `_saved_*`, reading these runs no hook, which might recompute the tensor."""
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def saved_by(node: Any) -> list[torch.Tensor]:
    try:
        fields = [getattr(node, name) for name in _saved_fields(node.__class__)]
    except RuntimeError:  # its backward has already run
        return []
    slots = [slot for field in fields for slot in (field if isinstance(field, tuple) else [field])]
    return [slot.data for slot in slots if slot and isinstance(slot.data, torch.Tensor)]
