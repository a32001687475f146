"""Running code that was written for real tensors on fake ones."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode

from planner.recording.pytorch.interception import Interceptor
from planner.recording.pytorch.operators import Arguments, Keywords, Operator, tensors_in


class _MadeUpScalars(Interceptor):  # type: ignore[no-untyped-call]
    """Nearly every script reads its loss, which a fake tensor does not have."""

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__()
        self._note = note

    def intercept(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        if operator.name == "_local_scalar_dense" and getattr(args[0], "constant", 0) is None:
            self._note("the script read values from fake tensors, and was given 1 or False")
            return (
                False if args[0].dtype == torch.bool else 1.0 if args[0].is_floating_point() else 1
            )
        return operator.function(*args, **kwargs)


class _CpuForCuda(TorchFunctionMode):
    """Without a GPU, autograd on a fake CUDA tensor aborts the process."""

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            func, args, kwargs = torch.Tensor.to, (args[0], "cuda"), {}
        if func is torch.Tensor.to:
            args = [self._moved(value) for value in args]
        if "device" in kwargs:
            kwargs["device"] = self._moved(kwargs["device"])
        return func(*args, **kwargs)

    def _moved(self, value: Any) -> Any:
        if isinstance(value, str | torch.device) and str(value).startswith("cuda"):
            self._note("there is no GPU, so the script's CUDA tensors are fake CPU tensors")
            return "cpu"
        return value


def _convert_in_place(module: torch.nn.Module, convert: Any, recurse: bool = True) -> Any:
    """`Module._apply` swaps fake parameters, which the weak references to them forbid."""
    for child in module.children() if recurse else ():
        child._apply(convert)  # type: ignore[no-untyped-call]
    tensors: list[Any] = tensors_in([*module._parameters.values(), *module._buffers.values()])
    for tensor in tensors:
        with torch.no_grad():
            converted = convert(tensor)
        if converted is not tensor:
            tensor.data = converted
            tensor.fake_device = converted.device
    return module


def _format(tensor: torch.Tensor, specification: str) -> str:
    return format(tensor.item(), specification) if tensor.dim() == 0 else str(tensor)


def _numpy(tensor: torch.Tensor, **_: Any) -> Any:
    return np.broadcast_to(tensor.new_empty(()).item(), tuple(tensor.shape))


@contextmanager
def on_fake_tensors(note: Callable[[str], None]) -> Iterator[None]:
    """`note` is told, perhaps often, of each way in which the run differs from a real one."""
    with ExitStack() as stack:
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(_MadeUpScalars(note))
        stack.enter_context(patch.multiple(FakeTensor, __format__=_format, numpy=_numpy))
        stack.enter_context(patch.object(torch.nn.Module, "_apply", _convert_in_place))
        if not torch.cuda.is_available():
            stack.enter_context(_CpuForCuda(note))
        yield
