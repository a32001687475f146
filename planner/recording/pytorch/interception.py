"""Standing between PyTorch's autograd and its kernels."""

import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from planner.core.errors import InputError
from planner.pytorch_internals import dispatch
from planner.recording.pytorch.operators import Arguments, Keywords, Operator, describe
from planner.recording.pytorch.shared_context import SharedContext


def _run_eagerly() -> AbstractContextManager[object]:
    """Compiled code would hide its operators, so it runs as it was written."""
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else nullcontext()


_UNCOMPILED = SharedContext(_run_eagerly)


class Interceptor(dispatch.DispatchMode):  # type: ignore[no-untyped-call]
    """Hands `intercept` each operator that reaches a kernel, on any of autograd's threads."""

    def __init__(self) -> None:
        super().__init__()
        self._turn = threading.RLock()

    def intercept(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        raise NotImplementedError

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        with _UNCOMPILED, self:
            yield

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        if not isinstance(func, dispatch.OpOverload):
            raise InputError(
                f"{func.__name__} runs operators out of sight, so it cannot be recorded"
            )
        operator, kwargs = describe(func), kwargs or {}
        if operator.is_bookkeeping:
            return func(*args, **kwargs)
        if types and any(map(dispatch.dispatches_itself, types)):
            return NotImplemented  # the subclass comes back with operators on plain tensors
        if operator.is_composite:
            with self:  # autograd would have taken it apart, but inference mode skips autograd
                return dispatch.decompose(func, *args, **kwargs)
        with self._turn:
            return self.intercept(operator, args, kwargs)


# A compiler that the intercepted code loads later must not trace the interceptor itself.
dispatch.never_compile(Interceptor.__torch_dispatch__)
