"""Tensors with a shape and no data, which the step holds in place of planned ones.

A planned value may be dropped and recomputed elsewhere, so no tensor of the step's can point at it.
"""

import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from planner.recording.pytorch.call_log import Storage
from planner.recording.pytorch.shared_context import SharedContext

# They reach a tensor's bytes without running an operator.
WRITABLE_ACCESS = ("numpy", "data_ptr", "apply_", "map_", "_typed_storage", "__dlpack__")
_DIRECT_READS = (*WRITABLE_ACCESS, "tolist", "__repr__")
# These run one, except inside `torch.tensor([x, y])`, which hides operators from us.
_CONVERSIONS = ("__float__", "__int__", "__index__", "__complex__", "__bool__")
_PYTHON = torch._C.DispatchKey.Python
_NO_DATA = "this tensor was inside planner.optimize's arena, and has no data of its own"


Notice = Callable[[torch.Tensor, str], None]

_notices: list[Notice] = []


def _watched(name: str) -> Callable[..., Any]:
    original = getattr(torch.Tensor, name)

    @wraps(original)
    def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if name in _DIRECT_READS or torch._C._dispatch_tls_is_dispatch_key_excluded(_PYTHON):
            for notice in tuple(_notices):
                notice(tensor, name)
        return original(tensor, *args, **kwargs)

    return method


def _patch_tensor() -> AbstractContextManager[object]:
    """A TorchFunctionMode would see these too, but it turns off PyTorch's fused fast paths."""
    methods: dict[str, Any] = {name: _watched(name) for name in (*_DIRECT_READS, *_CONVERSIONS)}
    patches: AbstractContextManager[object] = patch.multiple(torch.Tensor, **methods)
    return patches


_WATCHING = SharedContext(_patch_tensor)


@contextmanager
def watching_direct_reads(notice: Notice) -> Iterator[None]:
    _notices.append(notice)
    try:
        with _WATCHING:
            yield
    finally:
        _notices.remove(notice)


class Void:
    """Addresses that take no memory. A debugger that prints a stand-in must not crash."""

    def __init__(self, size: int) -> None:
        self._file = -1
        if sys.platform == "linux":
            self._file = os.memfd_create("planner-void")
            weakref.finalize(self, os.close, self._file)
            os.ftruncate(self._file, max(size, 1))
        self._pages = np.frombuffer(mmap.mmap(self._file, max(size, 1)), np.uint8)
        self._address = self._pages.ctypes.data

    @property
    def was_read(self) -> bool:
        """The file gains a block when a page is first touched, by whatever code or thread."""
        return self._file >= 0 and os.fstat(self._file).st_blocks > 0

    def storage(self, like: Storage) -> torch.UntypedStorage:
        memory: Any = torch._C._construct_storage_from_data_pointer(
            self._address, like.device, like.size
        )
        memory.void = self  # keeps the pages mapped
        return memory  # type: ignore[no-any-return]


def is_refusal(error: RuntimeError) -> bool:
    """Whether `seal` is its cause."""
    return _NO_DATA in str(error) or "Cannot access data pointer" in str(error)


def seal(tensor: torch.Tensor) -> None:
    """Have compiled code that asks for the stand-in's address get an error."""
    if tensor.is_cuda:  # only builds with CUDA can refuse a read-only address too
        torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, _NO_DATA)
    else:
        torch._C._set_throw_on_mutable_data_ptr(tensor)
