"""What bitsandbytes holds in memory. Its kernels cannot run on a fake GPU, so these stand in."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

LINEAR_LAYERS = (nn.Linear, Conv1D)
_WEIGHTS_PER_SCALE = 64
_BLOCK = 256  # of scales that are quantized again, and of an 8-bit optimizer's values
_LEAST_8_BIT_ELEMENTS = 4096


def _quantized(like: Tensor, count: int) -> list[Tensor]:
    codes = like.new_empty(count, dtype=torch.uint8)
    return [codes, like.new_empty(-(-count // _BLOCK), dtype=torch.float32)]


class _Product(torch.autograd.Function):
    """Each pass unpacks the weight for a moment, and nothing is saved between them."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: "_FourBitLinear") -> Tensor:
        context.layer = layer
        return nn.functional.linear(inputs, layer.unpack(), layer.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.layer.unpack().to(gradient.dtype), None


class _FourBitLinear(nn.Module):
    """NF4 with double quantization."""

    def __init__(self, layer: nn.Linear | Conv1D, dtype: torch.dtype) -> None:
        super().__init__()
        weight, self.bias, self._dtype = layer.weight, layer.bias, dtype
        self._shape = weight.shape if isinstance(layer, nn.Linear) else weight.T.shape
        packed = weight.new_empty((weight.numel() + 1) // 2, dtype=torch.uint8)
        self.weight = nn.Parameter(packed, requires_grad=False)
        for at, scales in enumerate(_quantized(weight, -(-weight.numel() // _WEIGHTS_PER_SCALE))):
            self.register_buffer(f"scales{at}", scales)

    def unpack(self) -> Tensor:
        return self.weight.new_zeros(self._shape, dtype=self._dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        product: Tensor = _Product.apply(inputs.to(self._dtype), self)
        return product.to(inputs.dtype)


def quantize(model: Any, dtype: torch.dtype) -> None:
    """Every frozen linear layer but the output head, as `load_in_4bit` does."""
    head = model.get_output_embeddings()
    for parent in list(model.base_model.modules()):
        for name, child in parent.named_children():
            is_linear = isinstance(child, LINEAR_LAYERS) and child is not head
            if is_linear and not child.weight.requires_grad:
                setattr(parent, name, _FourBitLinear(child, dtype))


class EightBitAdam(torch.optim.Optimizer):
    """Small parameters keep float32 moments, and so do embeddings, as `Trainer` arranges."""

    def __init__(self, parameters: Iterable[Tensor], model: nn.Module) -> None:
        super().__init__(parameters, {})
        self._embeddings = {
            m.weight.data_ptr() for m in model.modules() if isinstance(m, nn.Embedding)
        }

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for weight in (p for group in self.param_groups for p in group["params"]):
            if weight.grad is None:
                continue
            if weight.numel() < _LEAST_8_BIT_ELEMENTS or weight.data_ptr() in self._embeddings:
                moments = [torch.zeros_like(weight, dtype=torch.float32) for _ in range(2)]
            else:
                moments = [part for _ in range(2) for part in _quantized(weight, weight.numel())]
            self.state[weight]["moments"] = moments
            weight.add_(weight.grad)
