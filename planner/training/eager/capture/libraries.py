"""The memory that libraries keep on a GPU between operators, such as cuBLAS's workspaces."""

import gc

import torch
from torch.nn.parameter import is_lazy

from planner.core.units import round_up
from planner.pytorch_internals import dispatch, running
from planner.recording.pytorch.restating import ALIGNMENT


def allocated_bytes(device: torch.device) -> int:
    """By the allocator's own count, which only that of a GPU keeps."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def library_bytes(device: torch.device, known: dict[int, int] | None = None) -> int:
    """What the allocator has handed out and no tensor accounts for.

    `known` has storages' sizes by their keys. Python cannot find those that only autograd holds.
    """
    if not allocated_bytes(device):
        return 0
    gc.collect()
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    plain = [t for t in tensors if not (dispatch.dispatches_itself(type(t)) or is_lazy(t))]
    plain += [t.grad for t in plain if t.is_leaf and t.grad is not None]
    sizes = (known or {}) | {
        running.key_of_tensor(tensor): tensor.untyped_storage().nbytes()
        for tensor in plain
        if tensor.device == device and running.has_storage(tensor)
        if not dispatch.has_no_data(tensor)
    }
    return max(allocated_bytes(device) - sum(round_up(s, ALIGNMENT) for s in sizes.values()), 0)
