"""What TRL's `SFTTrainer` holds for its head and loss. Its Triton kernels cannot run here."""

from typing import Any

import torch
from torch import Tensor

_TILE_ROWS, _TILE_WORDS = 4096, 32768


def _logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """All of them share one tile's memory, so one product costs what those of all tiles do."""
    rows, words = len(hidden), len(weight)
    tile = hidden.new_empty(min(rows, _TILE_ROWS), _TILE_WORDS)
    logits = tile.as_strided((rows, words), (0, 0))
    return torch.mm(hidden, weight.t(), out=logits)


class _LogProbabilities(torch.autograd.Function):
    """The backward pass computes each tile again, and sums both gradients in float32."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(hidden, weight)
        _logits(hidden, weight)
        return hidden.new_empty(len(hidden), dtype=torch.float32)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        operands = hidden, weight = context.saved_tensors
        sums = [
            torch.zeros_like(operand, dtype=torch.float32) if is_needed else None
            for operand, is_needed in zip(operands, context.needs_input_grad, strict=True)
        ]
        # Each sum takes one more product of this size.
        tiles = _logits(hidden, weight)
        for _ in range(sum(context.needs_input_grad)):
            torch.mm(hidden, weight.t(), out=tiles)
        return tuple(
            None if total is None else total.to(operand.dtype)
            for total, operand in zip(sums, operands, strict=True)
        )


def chunked_loss(model: Any, inputs: dict[str, Any]) -> Tensor:
    inputs = {name: value for name, value in inputs.items() if name != "labels"}
    hidden = model.base_model(**inputs, use_cache=False).last_hidden_state
    rows = hidden[:, :-1].clone(memory_format=torch.contiguous_format).flatten(0, 1)
    weight = model.get_output_embeddings().weight
    loss: Tensor = _LogProbabilities.apply(rows, weight)
    return loss.sum()
