"""Stand-ins for quantized layers, whose kernels cannot run on a fake GPU."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import get_keys_to_not_convert

from planner.diagnosis.fit.quantization import Quantization

LINEAR_LAYERS = (nn.Linear, Conv1D)


class _Product(torch.autograd.Function):
    """Each pass unpacks the weight for a moment, and nothing is saved between them."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: "_PackedLinear") -> Tensor:
        context.layer = layer
        bias = None if layer.bias is None else layer.bias.to(inputs.dtype)
        return nn.functional.linear(inputs, layer.unpack(), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.layer.unpack().to(gradient.dtype), None


class _PackedLinear(nn.Module):
    def __init__(self, layer: Any, quantization: Quantization, dtype: torch.dtype) -> None:
        super().__init__()
        weight, self.bias, self._dtype = layer.weight, layer.bias, dtype
        self._shape = weight.shape if isinstance(layer, nn.Linear) else weight.T.shape
        self.out_features, self.in_features = self._shape
        packed = weight.new_empty(quantization.matrix_bytes(*self._shape), dtype=torch.uint8)
        self.weight = nn.Parameter(packed, requires_grad=False)

    def unpack(self) -> Tensor:
        return self.weight.new_zeros(self._shape, dtype=self._dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        product: Tensor = _Product.apply(inputs.to(self._dtype), self)
        return product.to(inputs.dtype)


def stacked_experts(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return ((n, p) for n, p in model.named_parameters() if p.dim() == 3 and "expert" in n)


def pack(
    model: Any, quantization: Quantization, dtype: torch.dtype, in_float32: Collection[str]
) -> None:
    """The frozen layers that the format covers. They compute in `dtype`."""
    heads = set(get_keys_to_not_convert(model))
    # GPTQ is calibrated on texts, so it reaches only the language model's blocks.
    covered = set((model.get_decoder() if quantization.method == "gptq" else model).modules())
    for name, layer in list(model.named_modules()):
        name_as_saved = name.removesuffix(".base_layer")
        if (
            quantization.packs_linear_layers
            and isinstance(layer, LINEAR_LAYERS)
            and layer in covered
            and not (layer.weight.requires_grad or "lora_" in name)
            and name_as_saved not in heads
            and name_as_saved.rpartition(".")[2] not in in_float32
            and not quantization.skips(name_as_saved)
        ):
            model.set_submodule(name, _PackedLinear(layer, quantization, dtype))
    for name, experts in stacked_experts(model) if quantization.packs_experts else ():
        if not (experts.requires_grad or quantization.skips(name)):
            # Their kernels read the packed bytes directly, so only the size on paper changes.
            count, rows, columns = experts.shape
            experts.data = experts.new_empty(experts.shape, dtype=dtype)
            experts.untyped_storage().resize_(count * quantization.matrix_bytes(rows, columns))
