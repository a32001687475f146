"""Standing between PyTorch's autograd and its kernels."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from planner.recording.operators import Arguments, Keywords, Operator, describe


class Interceptor(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Hands `intercept` each operator that reaches a kernel, on any of autograd's threads."""

    def intercept(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper would import the compiler, and slow every operator

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        operator, kwargs = describe(func), kwargs or {}
        if operator.is_bookkeeping:
            return func(*args, **kwargs)
        if any(kind not in (torch.Tensor, FakeTensor) for kind in types):
            return NotImplemented  # the subclass comes back with operators on plain tensors
        if operator.is_composite and torch.is_inference_mode_enabled():
            with self:  # autograd, which would have taken it apart, is switched off
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        return self.intercept(operator, args, kwargs)
