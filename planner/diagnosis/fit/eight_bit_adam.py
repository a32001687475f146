"""What bitsandbytes' Adam holds in memory. Its kernels cannot run on a fake GPU."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_BLOCK = 256  # values that share a scale
_LEAST_8_BIT_ELEMENTS = 4096


def _quantized(like: Tensor, count: int) -> list[Tensor]:
    codes = like.new_empty(count, dtype=torch.uint8)
    return [codes, like.new_empty(-(-count // _BLOCK), dtype=torch.float32)]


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
