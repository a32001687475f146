"""Copies between the device and the host, which run beside the kernels."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from planner.training.runtime.pinned import PinnedPool
from planner.training.tensors import span_of


@cache
def _stream(device: torch.device, direction: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class Copy:
    """From each source to its target, on that direction's stream. It holds them until `wait`."""

    def __init__(self, pairs: Sequence[tuple[Tensor, Tensor]], device: torch.device) -> None:
        # Further tensors on a storage would hide that the user's code has let go of it.
        self._held = [tensor.untyped_storage() for pair in pairs for tensor in pair]
        self._device = device
        self.done: Any = None
        if device.type != "cuda" or not pairs:
            for source, target in pairs:
                target.copy_(source)
            return
        stream = _stream(device, pairs[0][1].device.type)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            for source, target in pairs:
                target.copy_(source, non_blocking=True)
        self.done = stream.record_event()

    def wait(self) -> None:
        """Later kernels queue behind the copy, so its source is free for them to reuse."""
        if self._held and self.done is not None:
            torch.cuda.current_stream(self._device).wait_event(self.done)
        self._held = []

    def __del__(self) -> None:
        self.wait()  # an exception, or a forward pass with no backward, may abandon it in flight


class Fetch:
    """A tensor on its way to the device."""

    def __init__(self, copy: Copy | None, tensor: Tensor) -> None:
        self._copy, self._tensor = copy, tensor

    def fetch(self) -> "Fetch":
        return self

    def finish_sending(self) -> None:
        pass

    def wait(self) -> Tensor:
        if self._copy:
            self._copy.wait()
        return self._tensor


class HostCopy:
    """A tensor's bytes on their way to the host, or there. They can be fetched any number of times.

    On a CPU the "host" is memory outside PyTorch's allocator, which serves to rehearse a plan.
    """

    def __init__(self, tensor: Tensor, pool: PinnedPool | None) -> None:
        self._device, self._dtype = tensor.device, tensor.dtype
        self._layout = tensor.shape, tensor.stride()
        data = span_of(tensor).view(torch.uint8)
        if pool and tensor.is_cuda:
            self._pieces = pool.pieces(len(data))
        else:
            self._pieces = [torch.from_numpy(np.empty(len(data), np.uint8))]
        self._sizes = [len(piece) for piece in self._pieces]
        self._copy = Copy(
            list(zip(data.split(self._sizes), self._pieces, strict=True)),  # type: ignore[no-untyped-call]
            self._device,
        )

    def finish_sending(self) -> None:
        self._copy.wait()

    def fetch(self) -> Fetch:
        self.finish_sending()
        target = torch.empty(sum(self._sizes), dtype=torch.uint8, device=self._device)
        copy = Copy(list(zip(self._pieces, target.split(self._sizes), strict=True)), self._device)  # type: ignore[no-untyped-call]
        return Fetch(copy, target.view(self._dtype).as_strided(*self._layout))


def send(tensor: Tensor, pool: PinnedPool) -> HostCopy | Fetch:
    """Where the host has no room for it, the tensor stays where it is."""
    has_room = tensor.is_cpu or pool.has_room(tensor.nbytes)
    return HostCopy(tensor, pool) if has_room and tensor.numel() else Fetch(None, tensor)
