"""Tensors with a shape and no data, which the step holds in place of planned ones.

A planned value may be dropped and recomputed elsewhere, so no tensor of the step's can point at it.
"""

import mmap
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import numpy as np
import torch

from planner.recording.call_log import Storage

# They reach a tensor's bytes without running an operator.
_DIRECT_READS = (
    *("tolist", "numpy", "data_ptr", "apply_", "map_", "_typed_storage"),
    *("__repr__", "__dlpack__"),
)
_NO_DATA = "this tensor was inside planner.optimize's arena, and has no data of its own"


Notice = Callable[[torch.Tensor, str], None]

_notices: list[Notice] = []
_patches = ExitStack()
_patching = threading.Lock()


def _watch(name: str) -> None:
    original = getattr(torch.Tensor, name)

    @wraps(original)
    def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        for notice in tuple(_notices):
            notice(tensor, name)
        return original(tensor, *args, **kwargs)

    if name in vars(torch.Tensor):
        _patches.callback(setattr, torch.Tensor, name, original)
    else:
        _patches.callback(delattr, torch.Tensor, name)
    setattr(torch.Tensor, name, method)


@contextmanager
def watching_direct_reads(notice: Notice) -> Iterator[None]:
    # A TorchFunctionMode would see these too, but it turns off PyTorch's fused fast paths.
    with _patching:
        if not _notices:
            for name in _DIRECT_READS:
                _watch(name)
        _notices.append(notice)
    try:
        yield
    finally:
        with _patching:
            _notices.remove(notice)
            if not _notices:
                _patches.close()


class Void:
    """Addresses that take no memory. A debugger that prints a stand-in must not crash."""

    def __init__(self, size: int) -> None:
        self._pages = np.frombuffer(mmap.mmap(-1, max(size, 1)), np.uint8)
        self._address = self._pages.ctypes.data

    def storage(self, like: Storage) -> torch.UntypedStorage:
        memory: Any = torch._C._construct_storage_from_data_pointer(
            self._address, like.device, like.size
        )
        memory.void = self  # keeps the pages mapped
        return memory  # type: ignore[no-any-return]


def seal(tensor: torch.Tensor) -> None:
    """Have compiled code that asks for the stand-in's address get an error."""
    if tensor.is_cuda:  # only builds with CUDA can refuse a read-only address too
        torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, _NO_DATA)
    else:
        torch._C._set_throw_on_mutable_data_ptr(tensor)
