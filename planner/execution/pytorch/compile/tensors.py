"""What planned code does to tensors besides running the compiled kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from planner.core.units import round_up

GPU_ALIGNMENT = 512  # PyTorch's allocator counts in these


def allocated_bytes(tensor: torch.Tensor, device: torch.device) -> int:
    """What the tensor's storage adds to the memory of `device`."""
    if tensor.device != device:
        return 0
    size = tensor.untyped_storage().nbytes()
    return size if device.type == "cpu" else round_up(size, GPU_ALIGNMENT)


def span_length(tensor: torch.Tensor) -> int:
    """The elements from its first to its last, with any gaps between."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 if tensor.numel() else 0


def _span_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((span_length(tensor),), (1,))


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, on which compiled kernels rely."""
    return _span_of(tensor).clone().as_strided(tensor.shape, tensor.stride())


def random_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)  # type: ignore[no-any-return]


def set_random_state(state: torch.Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def drawing_from(state: torch.Tensor, device: torch.device) -> Iterator[None]:
    """Draws the same numbers again, and leaves the generator as it was."""
    present = random_state(device)
    set_random_state(state, device)
    try:
        yield
    finally:
        set_random_state(present, device)


_copy_streams: dict[tuple[torch.device, str], torch.cuda.Stream] = {}


class _Copy:
    """A copy that runs beside the kernels. It holds both its ends until `wait`."""

    def __init__(self, source: torch.Tensor, target: torch.Tensor, device: torch.device) -> None:
        self._ends, self._device, self._done = (source, target), device, None
        if device.type != "cuda":
            target.copy_(source)
            return
        key = device, target.device.type
        if key not in _copy_streams:
            _copy_streams[key] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        stream = _copy_streams[key]
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        self._done = stream.record_event()

    def wait(self) -> torch.Tensor:
        """Later kernels queue behind the copy, so the memory of its source is free for them."""
        if self._done is not None:
            torch.cuda.current_stream(self._device).wait_event(self._done)
        return self._ends[1]

    def __del__(self) -> None:
        self.wait()  # an exception, or a forward pass with no backward, may abandon it in flight


class OnHost:
    """A tensor's bytes on their way to the host, or there. They can be fetched any number of times.

    On a CPU the "host" is memory outside PyTorch's allocator, which serves to rehearse a plan.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._device, self._dtype = tensor.device, tensor.dtype
        self._layout = tensor.shape, tensor.stride()
        data = _span_of(tensor).view(torch.uint8)
        if tensor.is_cuda:
            self._bytes = torch.empty(len(data), dtype=torch.uint8, device="cpu", pin_memory=True)
        else:
            self._bytes = torch.from_numpy(np.empty(len(data), np.uint8))
        self._copy: _Copy | None = _Copy(data, self._bytes, self._device)

    def finish_sending(self) -> None:
        self._copy = None

    def fetch(self) -> "Fetch":
        self.finish_sending()
        target = torch.empty(len(self._bytes), dtype=torch.uint8, device=self._device)
        tensor = target.view(self._dtype).as_strided(*self._layout)
        return Fetch(_Copy(self._bytes, target, self._device), tensor)


class Fetch:
    def __init__(self, copy: _Copy, tensor: torch.Tensor) -> None:
        self._copy, self._tensor = copy, tensor

    def wait(self) -> torch.Tensor:
        self._copy.wait()
        return self._tensor


# The names that planned code may use.
HELPERS = {
    "OnHost": OnHost,
    "copy_of": copy_of,
    "drawing_from": drawing_from,
    "random_state": random_state,
    "device": torch.device,
}
