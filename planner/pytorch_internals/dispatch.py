"""PyTorch's dispatcher: operators, their schemas, and the place between autograd and kernels."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

__all__ = ["DispatchMode", "OpOverload"]

Result = TypeVar("Result")

_KEY = torch._C.DispatchKey
_LAZY_VALUES = torch._C.DispatchKeySet(_KEY.Conjugate).add(_KEY.Negative).add(_KEY.ZeroTensor)
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


class DispatchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    supports_higher_order_operators = True  # so that a subclass can refuse them in its own words

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper would import the compiler, and slow every operator


def never_compile(function: Callable[..., Any]) -> None:
    """Keeps `torch.compile` out of a function and all that it calls, without importing it."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def next_mode() -> object:
    """Inside a mode's handler, the one below it."""
    return _get_current_dispatch_mode()


def schema_of(function: OpOverload) -> Any:
    return function._schema


def has_kernel(function: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel(function._name) and (
        torch._C._dispatch_has_kernel_for_dispatch_key(function._name, key)
    )


def decompose(function: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Runs an operator that is written in terms of others."""
    return function._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def lazy_values_honoured() -> Any:
    """A mode runs below the keys that resolve conjugated, negated and all-zero tensors.

    Kernels that make such tensors inside themselves, as `linalg.pinv` does, need those keys.
    """
    excluded = torch._C._dispatch_tls_local_exclude_set() - _LAZY_VALUES
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def dispatches_itself(kind: Any) -> bool:
    """Whether a tensor subclass wraps other tensors, as DTensor does."""
    return kind is not FakeTensor and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def has_no_data(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor) or tensor.is_meta


def storage_key(storage: torch.UntypedStorage) -> int:
    """Unique among living storages, even those that have no data."""
    return int(storage._cdata)


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [getattr(tensor, part)() for part in _SPARSE_PARTS.get(tensor.layout, ())]


def wrapped_tensors(tensor: Any) -> list[Any]:
    """What a subclass that dispatches itself holds, if it says."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [getattr(tensor, name) for name in names]


def is_profiling() -> bool:
    return torch._C._autograd._profiler_enabled()


def with_temporary_bytes(run: Callable[[], Result], on_gpu: bool = False) -> tuple[Result, int]:
    """Also gives the most that `run` held besides what it leaves. No profiler may be running."""
    # Of PyTorch's two profilers, this one starts in microseconds and prints nothing.
    config = ProfilerConfig(
        ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig()
    )
    torch._C._autograd._enable_profiler_legacy(config)
    try:
        result = run()
    finally:
        threads: Any = torch._C._autograd._disable_profiler_legacy()
    changes = [
        event.cuda_memory_usage() if on_gpu else event.cpu_memory_usage()
        for thread in threads
        for event in thread
        if event.kind() == "memory_alloc"
    ]
    return result, max(accumulate(changes, initial=0)) - max(sum(changes), 0)


def spin_gpu(cycles: int) -> None:
    """Keeps the current stream busy."""
    torch.cuda._sleep(cycles)  # type: ignore[no-untyped-call]
