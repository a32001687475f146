"""CUDA's autocast, whose rules differ from the CPU's: norms and softmax run in float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from planner.pytorch_internals import dispatch, fake
from planner.recording.pytorch.fake.layouts import mapped
from planner.recording.pytorch.operators import describe, tensors_in

# PyTorch says which operators have a rule. Those that are not named here run in float32.
_NARROWED = ("conv", "mm", "mv", "matmul", "linear", "einsum", "_cell", "attention")
_ALSO_NARROWED = ("addr", "prelu", "linalg_vecdot", "linalg_multi_dot")
_ASKED_FOR_FLOAT32 = ("softmax", "log_softmax", "sum", "prod", "cumsum", "cumprod", "norm")
_ALSO_ASKED = ("linalg_vector_norm", "linalg_matrix_norm")
_WIDENED = ("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "tensordot")
_ALSO_WIDENED = ("grid_sampler", "index_put", "scatter_add")


def rule_of(name: str) -> str:
    name = name.partition(".")[0]
    if name in _WIDENED + _ALSO_WIDENED:
        return "widest"
    if name in _ASKED_FOR_FLOAT32 + _ALSO_ASKED:
        return "result in float32"
    is_narrowed = name in _ALSO_NARROWED or any(word in name for word in _NARROWED)
    return "narrow" if is_narrowed and "upsample" not in name else "float32"


def _is_eligible(tensor: Tensor) -> bool:
    return fake.on_gpu(tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64


class _Autocast:
    def __init__(self) -> None:
        self.weights: dict[int, tuple[Tensor, Tensor]] = {}  # each is cast once in a region

    def run(self, function: dispatch.OpOverload, rule: str, /, *args: Any, **kwargs: Any) -> Any:
        with fake.below_autocast():
            if rule == "result in float32":
                return self._ask_for_float32(function, args, kwargs)
            dtype = torch.get_autocast_dtype("cuda")
            eligible = filter(_is_eligible, tensors_in(args))
            if rule == "float32" or (rule == "widest" and any(t.dtype != dtype for t in eligible)):
                dtype = torch.float32
            return function(*mapped(partial(self._cast, dtype), args), **kwargs)

    def _ask_for_float32(self, function: dispatch.OpOverload, args: Any, kwargs: Any) -> Any:
        operator = describe(function)
        if not _is_eligible(args[0]) or operator.argument("dtype", args, kwargs):
            return function(*args, **kwargs)
        if not operator.takes("dtype"):
            return function(args[0].float(), *args[1:], **kwargs)
        return function(*args, **kwargs | {"dtype": torch.float32})

    def _cast(self, dtype: torch.dtype, tensor: Tensor) -> Tensor:
        if not _is_eligible(tensor) or tensor.dtype == dtype:
            return tensor
        is_weight = tensor.dtype == torch.float32 and tensor.requires_grad and tensor.is_leaf
        if (
            not (is_weight and torch.is_autocast_cache_enabled())
            or torch.is_inference_mode_enabled()
        ):
            return tensor.to(dtype)
        if id(tensor) not in self.weights:
            with torch.enable_grad():
                self.weights[id(tensor)] = tensor, tensor.to(dtype)
        return self.weights[id(tensor)][1]


@contextmanager
def casting_as_cuda() -> Iterator[None]:
    autocast, clear = _Autocast(), torch.clear_autocast_cache
    kernels = {
        name: partial(autocast.run, fake.operator(name), rule_of(name))
        for name in fake.operators_with_cuda_autocast()
    }

    def clear_both() -> None:
        autocast.weights.clear()
        clear()

    with (
        fake.kernels_replaced("AutocastCUDA", kernels),
        fake.cuda_autocast_reached(),
        patch.object(torch, "clear_autocast_cache", clear_both),
    ):
        yield
