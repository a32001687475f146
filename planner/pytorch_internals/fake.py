"""What it takes to run a CUDA program on a build of PyTorch that has no CUDA.

Autograd aborts on a CUDA tensor there, so GPU `n` is stood in for by the device `cpu:(64 + n)`.
PyTorch's C++ takes that for one more CPU, and carries it from each tensor to the next.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch._ops import OpOverload
from torch.utils import _device

_FIRST_GPU_INDEX = 64
_AUTOCAST = torch._C.DispatchKey.AutocastCUDA
_TENSOR_DEVICE = torch._C.TensorBase.__dict__["device"].__get__
_STORAGE_DEVICE = torch._C.StorageBase.__dict__["device"].__get__

HOST = torch.device("cpu")
Kernel = Callable[..., Any]


@cache
def stand_in_for(device: torch.device | str | int) -> torch.device:
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda":
        return torch.device("cpu", _FIRST_GPU_INDEX + (device.index or 0))
    return HOST if device.type == "cpu" and not is_stand_in(device) else device


def is_stand_in(device: torch.device) -> bool:
    return (device.index or 0) >= _FIRST_GPU_INDEX


@cache
def as_shown(device: torch.device) -> torch.device:
    return torch.device("cuda", device.index - _FIRST_GPU_INDEX) if is_stand_in(device) else device


def is_standing_in() -> bool:
    return "device" in vars(torch.Tensor)


def true_device(tensor: torch.Tensor) -> torch.device:
    return stand_in_for(_TENSOR_DEVICE(tensor))


def on_gpu(tensor: torch.Tensor) -> bool:
    return is_stand_in(true_device(tensor))


class _Wrapper(torch.Tensor):
    """Only a subclass can be made on a device of one's choice."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError


@cache
def _seed(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False), without_dispatch_modes(), without_function_modes():
        seed = torch.empty(0, dtype=dtype, device=HOST)
        if device != HOST:
            seed.data = torch.Tensor._make_wrapper_subclass(
                _Wrapper, (0,), dtype=dtype, device=device
            )
    return seed


def storage_at(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    return torch._C._construct_storage_from_data_pointer(address, device, size)  # type: ignore[return-value]


def tensor_on(
    storage: torch.UntypedStorage, dtype: torch.dtype, shape: Any, strides: Any, offset: int = 0
) -> torch.Tensor:
    with torch._C._AutoDispatchBelowADInplaceOrView():  # or all would share one version counter
        seed = _seed(stand_in_for(_STORAGE_DEVICE(storage)), dtype)
        return seed.detach().set_(storage, offset, shape, strides)


# Inside both, no dispatch mode and no default device sees what runs.
without_dispatch_modes: Any = torch._C._DisableTorchDispatch
without_function_modes: Any = torch._C.DisableTorchFunction


@contextmanager
def stand_ins_shown_as_cuda() -> Iterator[None]:
    """Python code sees `cuda:n`, and may ask for it wherever no operator would translate it."""
    make_wrapper: Any = torch.Tensor._make_wrapper_subclass
    set_default = _device.DeviceContext.__init__

    def make_on_stand_in(*args: Any, device: Any = None, **kwargs: Any) -> Any:
        return make_wrapper(*args, device=device and stand_in_for(device), **kwargs)

    def set_default_gpu(context: Any, device: Any) -> None:
        set_default(context, as_shown(stand_in_for(device)))

    with ExitStack() as stack:
        tensor_attributes: Any = {
            "device": property(lambda tensor: as_shown(_TENSOR_DEVICE(tensor))),
            "is_cuda": property(on_gpu),
            "is_cpu": property(lambda tensor: true_device(tensor) == HOST),
            "get_device": lambda tensor: tensor.device.index if on_gpu(tensor) else -1,
            "_make_wrapper_subclass": staticmethod(make_on_stand_in),
        }
        stack.enter_context(patch.multiple(torch.Tensor, **tensor_attributes))
        shown = property(lambda storage: as_shown(_STORAGE_DEVICE(storage)))
        stack.enter_context(patch.object(torch.UntypedStorage, "device", shown))
        stack.enter_context(patch.object(_device.DeviceContext, "__init__", set_default_gpu))
        stack.enter_context(
            patch.object(torch._C, "_get_accelerator", lambda *_: torch.device("cuda"))
        )
        if not torch.cuda.is_available():
            stack.enter_context(patch.object(torch.cuda, "_lazy_init", lambda: None))
        # So that `torch.tensor(data, device="cuda")` moves its result with an operator.
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        yield


def operator(name: str) -> OpOverload:
    """As `softmax.int` or `dropout`."""
    packet, _, overload = name.partition(".")
    found: OpOverload = getattr(getattr(torch.ops.aten, packet), overload or "default")
    return found


def operators_with_cuda_autocast() -> list[str]:
    return [
        name.removeprefix("aten::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutocastCUDA")
    ]


def own_kernel(name: str) -> Kernel:
    """What PyTorch runs for an operator on the CPU, still callable once it is replaced."""
    kernel: Any = torch.library.get_kernel(operator(name), "CPU")
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return lambda *args, **kwargs: kernel.call_boxed(keys, *args, **kwargs)


@contextmanager
def kernels_replaced(key: str, kernels: Mapping[str, Kernel]) -> Iterator[None]:
    """The dispatcher calls these in place of its own, from C++ too."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            for name, kernel in kernels.items():
                library.impl(name, kernel, key, allow_override=True)
        yield


def views_unwatched() -> AbstractContextManager[object]:
    """The commonest views skip dispatch modes, and tensor subclasses too."""
    names = ["view", "_unsafe_view", "t", "transpose.int", "permute", "expand", "unsqueeze"]
    names += ["slice.Tensor", "select.int", "detach", "alias", "as_strided"]
    return kernels_replaced("Python", dict.fromkeys(names, torch.library.fallthrough_kernel))


def cuda_autocast_reached() -> AbstractContextManager[object]:
    """Only a CUDA tensor would lead the dispatcher to these kernels."""
    return torch._C._IncludeDispatchKeyGuard(_AUTOCAST)


def below_autocast() -> AbstractContextManager[object]:
    keys = torch._C.DispatchKeySet(_AUTOCAST)
    return torch._C._ExcludeDispatchKeyGuard(keys)


def finished_work(result: Any) -> Any:
    """What a collective returns."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def register_fake_process_group() -> None:
    import torch.testing._internal.distributed.fake_pg  # noqa: F401


def load_compiler() -> None:
    """These ask about GPUs when they are imported, and remember."""
    import torch._dynamo
    import torch.utils.flop_counter  # noqa: F401


def loading_in_process() -> AbstractContextManager[object]:
    """A loader's workers and its pinning thread could not share tensors that have no data."""
    loader = torch.utils.data.dataloader
    in_process = loader._SingleProcessDataLoaderIter

    def iterate(self: Any) -> Any:
        vars(self).update(num_workers=0, timeout=0, persistent_workers=False, pin_memory=False)
        return in_process(self)

    return patch.object(loader.DataLoader, "_get_iterator", iterate)
