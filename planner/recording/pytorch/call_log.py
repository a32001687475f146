"""What a PyTorch program did, before it is restated as a trace. It refers to no tensor."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from planner.recording.pytorch.operators import Operator
from planner.recording.pytorch.sites import Scope, Site


@dataclass(eq=False, slots=True)
class Storage:
    """Times count the calls made so far."""

    size: int
    device: torch.device
    kind: str
    born: int | None  # None if it was there before the recording
    freed: int | None = None  # None if it outlived the recording


class Operand(NamedTuple):
    """A tensor, as a window on a storage."""

    storage: Storage
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def span(self) -> tuple[int, int]:
        """The first byte that it touches, and the bytes from there to its last."""
        if 0 in self.shape:
            return 0, 0
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.offset * self.dtype.itemsize, (last + 1) * self.dtype.itemsize


@dataclass(eq=False, slots=True)
class Call:
    operator: Operator
    inputs: list[Operand]
    written: list[Operand]  # the inputs that it changes
    outputs: list[Operand]
    created: list[Storage]
    random: bool
    site: Site
    phase: str
    arguments: dict[str, Any]  # by name, with an `Operand` for each tensor
    cost: int = 0
    workspace: int = 0  # the most bytes that it took and freed inside itself
    allocated: int = 0  # what a GPU's allocator held just after it
    differentiable: list[Operand] = field(default_factory=list)
    saved: list[Operand] = field(default_factory=list)  # for its backward

    @property
    def is_view(self) -> bool:
        return bool(self.outputs) and not self.created and not self.written


@dataclass
class CallLog:
    calls: list[Call] = field(default_factory=list)
    storages: list[Storage] = field(default_factory=list)
    estimated: bool = False  # whether the tensors had no data, so that nothing could be timed
    modules: list[Scope] = field(default_factory=list)  # those that the forward pass called
    notes: list[str] = field(default_factory=list)

    def bytes_by_device(self) -> dict[torch.device, int]:
        totals: dict[torch.device, int] = {}
        for storage in self.storages:
            totals[storage.device] = totals.get(storage.device, 0) + storage.size
        return totals

    def busiest_device(self) -> torch.device:
        """Weights are often made on the CPU and moved, so any other device comes first."""
        totals = self.bytes_by_device()
        return max(totals, key=lambda d: (d.type not in ("cpu", "meta"), totals[d]))
