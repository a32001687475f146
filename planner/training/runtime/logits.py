"""Where eager code makes logits that are too large, and how deferred ones are evaluated."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from planner.pytorch_internals import compiler, eager
from planner.pytorch_internals.dispatch import dispatches_itself
from planner.training.deferred.expressions import Expression, function_of, leaves_of, values_of
from planner.training.deferred.matrices import Head
from planner.training.deferred.tensors import product
from planner.training.policy import COMPILED_LOSS_COPIES, EAGER_LOSS_COPIES
from planner.training.rewrites.heads import WIDENING
from planner.training.runtime.calls import Call, Caller, active_call
from planner.training.runtime.graphs import Backend
from planner.training.tensors import plain_tensors

_MATRIX_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)
_FEWEST_ROWS = 16


class Heads(TorchFunctionMode):
    """Defers the widening products of a call's eager code, where the policy says so."""

    def __init__(self, call: Call, backend: compiler.Backend) -> None:
        super().__init__()
        self._call, self._backend = call, backend

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            func is functional.linear or func in _MATRIX_PRODUCTS
        ) and not torch.compiler.is_compiling():
            operands = _operands(func, *args, **kwargs)
            if operands and self._is_too_large(*operands):
                return self._deferred(*operands)
        return func(*args, **kwargs)

    def _is_too_large(self, rows: Tensor, weight: Tensor, *bias: Tensor) -> bool:
        call, count = self._call, prod(rows.shape[:-1])
        if (
            len(weight) < WIDENING * weight.shape[1]
            or count < _FEWEST_ROWS
            or eager.in_custom_function()
        ):
            return False
        if len(weight) <= call.session.widest_input and not call.is_cut:
            return False
        if rows.device != call.session.device or call.session.is_resharded(weight):
            return False
        size = 4 * count * len(weight)
        step, policy = call.current_step([rows]), call.session.policy
        outlook = step.outlook(beside=self._plain_bytes(count * len(weight), rows))
        return call.is_cut or policy.defers_logits(outlook, EAGER_LOSS_COPIES * size)

    def _plain_bytes(self, elements: int, rows: Tensor) -> int:
        return loss_bytes(self._backend, elements, _computing_type(rows))

    def _deferred(self, rows: Tensor, *weights: Tensor) -> Tensor:
        call = self._call
        streamer, pairs = call.session.streamer, []
        for weight in weights:
            stored = streamer.weight_behind(weight)
            # The copy is let go, and the weight is fetched again when it is needed.
            is_same = stored is not None and streamer.is_copy_of(weight, stored)
            pairs.append((stored if is_same else weight, weight))
        evaluator = Evaluator(call.caller, self._backend, call)
        call.step.is_split = True
        return product(evaluator, streamer.fetched, rows, pairs, _computing_type(rows))  # type: ignore[arg-type]


def loss_bytes(backend: compiler.Backend, elements: int, dtype: torch.dtype) -> int:
    """What `torch.compile` holds for a loss: Inductor keeps the logits and makes their gradient."""
    return elements * (
        2 * dtype.itemsize if compiler.is_inductor(backend) else 4 * COMPILED_LOSS_COPIES
    )


def _operands(
    func: Any, input: Any, weight: Any = None, bias: Any = None, **others: Any
) -> list[Tensor]:
    """As `linear` takes them, if they are plain tensors of one type."""
    found = [input, weight, *([] if bias is None else [bias])]
    if others or not all(isinstance(t, Tensor) and not dispatches_itself(type(t)) for t in found):
        return []
    if input.dim() < 2 or weight.dim() != 2 or (bias is not None and bias.dim() != 1):
        return []
    if func is not functional.linear:
        found[1] = weight.T
    is_valid = found[1].shape[1] == input.shape[-1] and input.is_floating_point()
    return found if is_valid and len({_computing_type(t) for t in found}) == 1 else []


def _computing_type(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    is_cast = (
        torch.is_autocast_enabled(kind)
        and tensor.is_floating_point()
        and tensor.dtype != torch.float64
    )
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


class _Scaled(torch.autograd.Function):
    """A number whose gradients came with it. They need only scaling, so no product is repeated."""

    @staticmethod
    def forward(ctx: Any, made: list[Tensor], *operands: Tensor) -> Tensor:
        value, *ctx.gradients = made
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        if not ctx.gradients:
            raise RuntimeError("Trying to backward through the graph a second time")
        gradients, scale = ctx.gradients, upstream.reshape(())
        if eager.graph_is_retained():
            return None, *(gradient * scale for gradient in gradients)
        ctx.gradients = []
        return None, *(gradient.mul_(scale) for gradient in gradients)


@cache
def _compiled(module: GraphModule, backend: Backend, trained: tuple[int, ...] | None) -> Any:
    """With `trained`, it gives the gradients of those operands too."""
    forward = module.forward

    def with_gradients(*operands: Tensor) -> list[Tensor]:
        def of_trained(*values: Tensor) -> Tensor:
            given = dict(zip(trained or (), values, strict=True))
            return forward(*[given.get(at, operand) for at, operand in enumerate(operands)])[0]  # type: ignore[no-any-return]

        value, pull_back = torch.func.vjp(of_trained, *[operands[at] for at in trained or ()])[:2]
        return [value, *pull_back(torch.ones(value.shape, dtype=value.dtype, device=value.device))]

    def plainly(*operands: Tensor) -> Any:
        return forward(*operands)

    function = compiler.with_own_cache(plainly if trained is None else with_gradients)
    return torch.compile(function, backend=backend)


class Evaluator:
    def __init__(self, caller: Caller, backend: compiler.Backend, call: Call) -> None:
        self._caller, self._backend, self._call = caller, backend, weakref.ref(call)
        self._step = weakref.ref(call.step)

    def reduced(self, expressions: Sequence[Expression], head: Head, is_sum: bool) -> list[Tensor]:
        is_watched = self._is_watched

        def work(call: Call) -> list[Tensor]:
            module, leaves = function_of(expressions)
            with (
                eager.without_function_mode(Heads),
                call.inside_block(0, 0, False),
                call.watching(),
            ):
                operands = values_of(leaves, self._caller.session.streamer.fetched, is_watched)
                results = self._run(call, module, operands, head, is_sum)
            if not any(result.requires_grad for result in results):
                of_rows = (t for t, leaf in zip(operands, leaves, strict=True) if leaf.has_rows)
                call.step.holds_whole_logits |= any(t.shape[-1:] == (head.width,) for t in of_rows)
            return results

        with eager.with_subclass_function():
            return self._caller.call(work, (), is_whole=False)  # type: ignore[no-any-return]

    def _run(
        self, call: Call, module: GraphModule, operands: list[Tensor], head: Head, is_sum: bool
    ) -> list[Tensor]:
        step, size = (
            call.current_step(operands),
            loss_bytes(self._backend, head.rows * head.width, head.dtype),
        )
        trained = tuple(at for at, operand in enumerate(operands) if operand.requires_grad)
        outlook = step.outlook(beside=size)
        if not (trained and torch.is_grad_enabled()):
            form = "loops" if size > outlook.free or call.session.policy.split else "plain"
            return list(_compiled(module, Backend(self._backend, form), None)(*operands))  # type: ignore[arg-type]
        widened = (operands[at] for at in trained if operands[at].shape[:1] == (head.width,))
        sums = sum(4 * weight.numel() for weight in widened if weight.itemsize < 4)
        # In float16 a gradient vanishes until the loss has been scaled.
        if (
            is_sum
            and head.dtype != torch.float16
            and call.session.policy.splits_loss(outlook, size // 2, sums)
        ):
            step.log.plain_logits_bytes = max(step.log.plain_logits_bytes, size)
            with torch.no_grad(), eager.without_saving_hooks():
                function = _compiled(module, Backend(self._backend, "loops"), trained)
                made = function(*(operand.detach() for operand in operands))
            step.log.note_gradients(plain_tensors(operands[at] for at in trained))
            return [_Scaled.apply(made, *(operands[at] for at in trained))]
        is_hopeless = size // 2 > outlook.free or bool(call.session.policy.split)
        if is_hopeless:
            step.log.plain_logits_bytes += size
        return list(
            _compiled(module, Backend(self._backend, "loops" if is_hopeless else "plain"), None)(
                *operands
            )
        )

    def whole(self, expression: Expression) -> Tensor:
        module, leaves = function_of([expression])
        if step := self._caller.latest:
            step.holds_whole_logits = True
        with eager.dispatcher_restored(), eager.without_function_mode(Heads), torch.no_grad():
            operands = values_of(leaves, self._caller.session.streamer.fetched, self._is_watched)
            value: Tensor = module.forward(*operands)[0]
        if call := active_call():
            call.step.log.note_eager("", [], [value])
        else:
            self._caller.session.streamer.release()
        return value

    def check(self, expression: Expression) -> None:
        """Before the backward pass a check can wait until the values are needed."""
        if (step := self._step()) is None or step.is_over:
            values_of(leaves_of([expression]), self._caller.session.streamer.fetched, False)

    def on_whole_gradient(self) -> None:
        if step := self._caller.latest:
            step.holds_whole_logits = False

    @property
    def _is_watched(self) -> bool:
        return self._call() is not None and self._call() is active_call()


def eager_mode(backend: compiler.Backend) -> Callable[[Call], Any]:
    return lambda call: Heads(call, backend) if call.session.policy.may_split else nullcontext()
