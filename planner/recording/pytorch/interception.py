"""Standing between PyTorch's autograd and its kernels."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from planner.core.errors import InputError
from planner.recording.pytorch.operators import Arguments, Keywords, Operator, describe
from planner.recording.pytorch.shared_context import SharedContext


def _dispatches_itself(kind: Any) -> bool:
    return kind is not FakeTensor and kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _run_eagerly() -> AbstractContextManager[object]:
    """Compiled code would hide its operators, so it runs as it was written."""
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else nullcontext()


_UNCOMPILED = SharedContext(_run_eagerly)


class Interceptor(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Hands `intercept` each operator that reaches a kernel, on any of autograd's threads."""

    supports_higher_order_operators = True  # so that they get our message

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._turn = threading.RLock()

    def intercept(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        raise NotImplementedError

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        with _UNCOMPILED, self:
            yield

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper would import the compiler, and slow every operator

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        if not isinstance(func, OpOverload):
            raise InputError(
                f"{func.__name__} runs operators out of sight, so it cannot be recorded"
            )
        operator, kwargs = describe(func), kwargs or {}
        if operator.is_bookkeeping:
            return func(*args, **kwargs)
        if types and any(map(_dispatches_itself, types)):
            return NotImplemented  # the subclass comes back with operators on plain tensors
        if operator.is_composite:
            with self:  # autograd would have taken it apart, but inference mode skips autograd
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        with self._turn:
            return self.intercept(operator, args, kwargs)


# A compiler that the intercepted code loads later must not trace the interceptor itself.
eval_frame.set_code_exec_strategy(
    Interceptor.__torch_dispatch__.__code__,
    eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP),
)
