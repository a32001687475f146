"""An output projection and its cross entropy, a few rows at a time, as one operator."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import functional

from planner.pytorch_internals.compiler import dispatcher_restored

_FEWEST_PARTS = 4


@dataclass(frozen=True)
class Tail:
    """What follows the projection. `chain` takes rows of logits, and then its constants."""

    chain: GraphModule
    dtype: torch.dtype  # of the projection
    ignore_index: int
    label_smoothing: float
    compiles: bool

    @cached_property
    def functions(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """One gives each row's loss. The other also gives the gradient of their weighted sum."""
        chain, ignored, smoothing = self.chain.forward, self.ignore_index, self.label_smoothing

        def losses(logits: Tensor, labels: Tensor, constants: list[Tensor]) -> Tensor:
            logits = chain(logits, *constants)
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            return functional.cross_entropy(
                logits, labels, ignore_index=ignored, reduction="none", label_smoothing=smoothing
            )

        def with_gradient(
            logits: Tensor, labels: Tensor, constants: list[Tensor], weights: Tensor
        ) -> tuple[Tensor, Tensor]:
            values, pull_back = torch.func.vjp(lambda x: losses(x, labels, constants), logits)[:2]
            return values, pull_back(weights.to(values.dtype), retain_graph=False)[0]

        if not self.compiles:
            return losses, with_gradient
        return torch.compile(losses, dynamic=True), torch.compile(with_gradient, dynamic=True)


_tails: dict[str, Tail] = {}


def register(tail: Tail) -> str:
    """A name for the tail that is the same in every process, as Inductor's cache needs."""
    facts = tail.chain.code, tail.dtype, tail.ignore_index, tail.label_smoothing, tail.compiles
    key = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    _tails.setdefault(key, tail)
    return key


def parts_for(rows: int, width: int) -> int:
    """A part's logits are no larger than the weight, which each part has to read anyway."""
    return max(min(max(-(-rows // width), _FEWEST_PARTS), rows), 1)


def _results(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, wanted: list[bool]
) -> list[Tensor]:
    """The losses, and the gradients of the three operands; empty where one is not wanted."""
    losses = hidden.new_empty(len(hidden), dtype=torch.promote_types(hidden.dtype, torch.float32))
    operands = zip((hidden, weight, bias), wanted, strict=True)
    return [
        losses,
        *(
            t.new_empty(t.shape) if t is not None and w else hidden.new_empty(0)
            for t, w in operands
        ),
    ]


@torch.library.custom_op("planner::split_head", mutates_args=())
def _split_head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    constants: list[Tensor],
    row_weights: Tensor,
    key: str,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tail, parts = _tails[key], parts_for(*hidden.shape)
    only_losses, with_gradient = tail.functions
    losses, hidden_gradient, _, _ = _results(hidden, weight, bias, [wanted[0], False, False])
    # Many sums in half precision would lose the small terms.
    exact = torch.promote_types(weight.dtype, torch.float32)
    summing = weight.dtype if parts <= _FEWEST_PARTS else exact
    weight_gradient = weight.new_zeros(weight.shape if wanted[1] else 0, dtype=summing)
    bias_gradient = weight.new_zeros(len(weight) if wanted[2] else 0, dtype=exact)
    matrix = weight.detach().to(tail.dtype)
    offsets = None if bias is None else bias.detach().to(tail.dtype)

    for part in range(parts):
        rows = slice(len(hidden) * part // parts, len(hidden) * (part + 1) // parts)
        inputs = hidden[rows].detach().to(tail.dtype)
        arguments = [functional.linear(inputs, matrix, offsets), labels[rows].clone(), constants]
        with dispatcher_restored():
            if not any(wanted):
                losses[rows] = only_losses(*arguments)
                continue
            values, gradient = with_gradient(*arguments, row_weights[rows].clone())
        del arguments
        losses[rows] = values
        if wanted[0]:
            hidden_gradient[rows] = gradient @ matrix
        if wanted[1] and summing == tail.dtype:
            weight_gradient.addmm_(gradient.T, inputs)
        elif wanted[1]:
            weight_gradient.add_(gradient.T @ inputs)
        if wanted[2]:
            bias_gradient.add_(gradient.sum(0, dtype=exact))
        del gradient
    del matrix
    bias_dtype = bias.dtype if bias is not None and wanted[2] else hidden.dtype
    weight_dtype = weight.dtype if wanted[1] else hidden.dtype
    return losses, hidden_gradient, weight_gradient.to(weight_dtype), bias_gradient.to(bias_dtype)


@_split_head.register_fake
def _(hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Any:
    return tuple(_results(hidden, weight, bias, rest[-1]))


class _GradientsAtOnce(torch.autograd.Function):
    """For a loss that is one number. Its gradients need only scaling, so no product is repeated."""

    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Tensor:
        losses, *gradients = _split_head(*operands, list(ctx.needs_input_grad[:3]))
        ctx.save_for_backward(*gradients)
        return losses.sum()  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        return *(gradient * upstream if needed else None for gradient, needed in pairs), *[None] * 4


class _GradientsLater(torch.autograd.Function):
    """For a loss on each row, and for float16, whose gradients vanish until the loss is scaled."""

    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Tensor:
        hidden, weight, bias, labels, ctx.constants, _, ctx.key = operands
        ctx.save_for_backward(hidden, weight, bias, labels)
        return _split_head(*operands, [False] * 3)[0]  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        wanted = list(ctx.needs_input_grad[:3])
        gradients = _split_head(*ctx.saved_tensors, ctx.constants, upstream, ctx.key, wanted)[1:]
        return *(g if w else None for g, w in zip(gradients, wanted, strict=True)), *[None] * 4


def split_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    constants: list[Any],
    key: str,
    reduction: str,
    dtype: torch.dtype,
) -> Tensor:
    """`cross_entropy(chain(linear(hidden, weight, bias)), labels)`, without the whole logits."""
    tail = _tails[key]
    constants = [
        value.reshape(-1)
        if isinstance(value, Tensor)
        else hidden.new_full((1,), value, dtype=torch.float32)
        for value in constants
    ]
    ones = torch.ones_like(labels, dtype=torch.float32)
    operands = hidden.reshape(-1, hidden.shape[-1]), weight, bias, labels, constants, ones, key
    if reduction == "none":
        return _GradientsLater.apply(*operands).to(dtype)  # type: ignore[no-untyped-call, no-any-return]
    function = _GradientsLater if tail.dtype == torch.float16 else _GradientsAtOnce
    total = function.apply(*operands).sum()  # type: ignore[no-untyped-call]
    if reduction == "mean":
        # Over all the rows, never part by part. With no label left it is NaN, as PyTorch's is.
        count = (labels != tail.ignore_index).sum()
        total = torch.where(count > 0, total / count.clamp(min=1), torch.nan)
    return total.to(dtype)  # type: ignore[no-any-return]
