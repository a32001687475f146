"""Standing between PyTorch's autograd and its kernels."""

import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from planner.core.errors import InputError
from planner.pytorch_internals import dispatch
from planner.recording.pytorch.operators import Arguments, Keywords, Operator, describe, tensors_in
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
        self._probes: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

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
        if (self._probes or operator.is_composite) and self._is_probe(operator, args, kwargs):
            result = func(*args, **kwargs)
            self._probes.update(tensor.untyped_storage() for tensor in tensors_in([result]))
            return result
        if operator.is_composite:
            with self:  # autograd would have taken it apart, but inference mode skips autograd
                return dispatch.decompose(func, *args, **kwargs)
        with self._turn:
            if operator.is_view or operator.is_elementwise:  # these make no lazy values inside
                return self.intercept(operator, args, kwargs)
            with dispatch.lazy_values_honoured():
                return self.intercept(operator, args, kwargs)

    def _is_probe(self, operator: Operator, args: Arguments, kwargs: Keywords) -> bool:
        """PyTorch works out the shape of a product with an all-zero tensor on the meta device.

        It does so below autograd, which is why that `to` alone arrives whole.
        """
        if operator.name == "to" and kwargs.get("device") == torch.device("meta"):
            return not torch.is_inference_mode_enabled()
        tensors = operator.tensors(args, kwargs) if self._probes else ()
        return bool(tensors) and all(
            t.is_meta and t.untyped_storage() in self._probes for t in tensors
        )


# A compiler that the intercepted code loads later must not trace the interceptor itself.
dispatch.never_compile(Interceptor.__torch_dispatch__)
