"""What running a step inside a plan needs from PyTorch: storages and settings."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as active_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

__all__ = ["active_modes", "tree_flatten", "tree_leaves", "tree_map_only"]

_C: Any = torch._C
Memory = torch.UntypedStorage
Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # how to read it and to write it

# Methods that hand out a tensor's or a storage's memory, so that it can be written unseen.
TENSOR_EXPORTS = (
    "numpy",
    "data_ptr",
    "const_data_ptr",
    "apply_",
    "map_",
    "_typed_storage",
    "__dlpack__",
)
STORAGE_EXPORTS = ("data_ptr", "resize_")

has_storage: Callable[[torch.Tensor], bool] = _C._has_storage
key_of_tensor: Callable[[torch.Tensor], int] = _C._storage_id  # its storage's key
address_of: Callable[[Memory], int] = _C.StorageBase.data_ptr
resize: Callable[[Memory, int], object] = _C.StorageBase.resize_  # unseen by any recorder

# Of a StorageImpl: its data pointer, its size and its flags, which follow the reference counts.
_CONTENTS_OFFSET, _CONTENTS_BYTES = 16, 48
_NO_DATA = "planner.optimize has dropped this tensor's data, to recompute it later"


def _swap_fields(one: Memory, other: Memory) -> None:
    first, second = (memory._cdata + _CONTENTS_OFFSET for memory in (one, other))
    contents = ctypes.string_at(first, _CONTENTS_BYTES)
    ctypes.memmove(first, second, _CONTENTS_BYTES)
    ctypes.memmove(second, contents, _CONTENTS_BYTES)


# Exchanges the bytes of two storages, under all the tensors on them. PyTorch 2.11 lacks the method.
swap_contents: Callable[[Memory, Memory], object] = getattr(Memory, "_swap_data_ptr_", _swap_fields)


def sealed_storage(address: int, device: torch.device, size: int) -> Memory:
    """It owns no memory, and compiled code that asks for its address gets an error."""
    memory: Memory = _C._construct_storage_from_data_pointer(address, device, size)
    if device.type == "cuda":  # only builds with CUDA can refuse a read-only address too
        _C._set_storage_data_ptr_access_error_msg(memory._cdata, _NO_DATA)
    else:
        _C._set_throw_on_mutable_data_ptr(bytes_of(memory))
    return memory


def is_from_seal(error: RuntimeError) -> bool:
    return _NO_DATA in str(error) or "Cannot access data pointer" in str(error)


def part_of(memory: Memory, offset: int, size: int) -> Memory:
    """A storage of its own, which keeps the whole alive."""
    part: Memory = _C.StorageBase.__getitem__(memory, slice(offset, offset + size))
    return part


def bytes_of(memory: Memory) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)


def as_array(memory: Memory) -> NDArray[Any]:
    """`Tensor.numpy` would forbid resizing the storage from then on."""
    window: Any = (ctypes.c_uint8 * memory.nbytes()).from_address(address_of(memory))
    return np.frombuffer(window, np.uint8)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its storage, type, shape and strides say all that there is to say about it."""
    return tensor.layout == torch.strided and not (
        tensor.is_nested
        or tensor.is_quantized
        or tensor.is_conj()
        or tensor.is_neg()
        or tensor._is_zerotensor()
    )


def mark(memory: Memory) -> None:
    """The mark stays until any code asks for a writable address. It is the copy-on-write flag."""
    torch._lazy_clone(bytes_of(memory))


def unmark(memory: Memory) -> bool:
    """Whether the mark was still there."""
    was_marked: bool = _C._is_cow_tensor(bytes_of(memory))
    address_of(memory)
    return was_marked


def holders(tensor: Any) -> tuple[int, int, int]:
    """How many refer to the tensor in Python and in C++, and how many to its storage."""
    memory = tensor.untyped_storage()
    return sys.getrefcount(tensor), tensor._use_count(), _C._storage_Use_Count(memory._cdata)


def in_builtin_backward() -> bool:
    node = _C._current_autograd_node()
    return node is not None and not isinstance(node, BackwardCFunction)


def operators_are_hidden() -> bool:
    """As they are inside `torch.tensor([x, y])`."""
    return bool(_C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.Python))


@contextmanager
def kernels_only() -> Iterator[None]:
    """Operators go straight to their kernels, as those called by a dispatch mode do."""
    with (
        unobserved(),
        _C._DisableAutocast(),
        _C._DisableFuncTorch(),
        _C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


@contextmanager
def unobserved() -> Iterator[None]:
    """No mode and no subclass sees what is done to tensors."""
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        yield


def noticing_compiled_calls(notice: Callable[[], None]) -> AbstractContextManager[object]:
    """Every entry into a function that `torch.compile` has wrapped asks for the stance."""
    frames: Any = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None:
        return nullcontext()
    ask = frames._callback_from_stance

    def noticed(callback: Any) -> Any:
        if callback:
            notice()
        return ask(callback)

    return patch.object(frames, "_callback_from_stance", noticed)


def _flag(name: str) -> Setting:
    def write(value: Any) -> object:
        return getattr(_C, f"_set_{name}")(*value if isinstance(value, tuple) else [value])

    return getattr(_C, f"_get_{name}"), write


def _older_flag(name: str) -> Setting:
    """It cannot be read once a program has used the newer flags for precision."""
    read, write = _flag(name)

    def read_if_possible() -> Any:
        try:
            return read()
        except RuntimeError:
            return None

    return read_if_possible, lambda value: value is None or write(value)


def _precisions(backend: str, *operations: str) -> list[Setting]:
    read, write = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
    return [(partial(read, backend, of), partial(write, backend, of)) for of in operations]


# The global settings that can change what a kernel computes. General ones come first.
DEFAULT_DTYPE: list[Setting] = [(torch.get_default_dtype, torch.set_default_dtype)]
_ANY_DEVICE: list[Setting] = [
    *DEFAULT_DTYPE,
    (torch.is_grad_enabled, _C._set_grad_enabled),  # some kernels save more when it is on
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    _older_flag("float32_matmul_precision"),
    *_precisions("generic", "all"),
]
CPU_SETTINGS: list[Setting] = [
    *_ANY_DEVICE,
    (torch.get_num_threads, torch.set_num_threads),
    *map(_flag, ("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled")),
    *_precisions("mkldnn", "all", "matmul", "conv", "rnn"),
]
GPU_SETTINGS: list[Setting] = [
    *_ANY_DEVICE,
    *map(_flag, ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")),
    *(_flag(f"cublas_allow_{kind}_reduced_precision_reduction") for kind in ("fp16", "bf16")),
    *map(_flag, ("cublas_allow_fp16_accumulation", "blas_preferred_backend")),
    _older_flag("cudnn_allow_tf32"),
    *_precisions("cuda", "all", "matmul", "conv", "rnn"),
]
