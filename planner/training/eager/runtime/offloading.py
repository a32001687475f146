"""Keeping bytes out of the way that only another branch of the step could need."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch

from planner.pytorch_internals import running
from planner.pytorch_internals.running import Memory
from planner.training.eager.operands import allocate


class Offloader:
    """A GPU's bytes go to the host, and the host's to a temporary file that lasts for one call."""

    def __init__(self) -> None:
        self._file: Any = None

    def offload(self, memory: Memory) -> Callable[[], Memory]:
        """Gives the function that brings back a copy."""
        size, device = memory.nbytes(), memory.device
        if device.type != "cpu":
            on_host: torch.Tensor = running.bytes_of(memory).cpu()
            return lambda: on_host.to(device).untyped_storage()
        file = self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        start = file.seek(0, 2)
        file.write(running.as_array(memory).data)

        def fetch() -> Memory:
            copy = allocate(size, device)
            file.seek(start)
            file.readinto(running.as_array(copy).data)
            return copy

        return fetch

    def close(self) -> None:
        if self._file:
            self._file.close()
