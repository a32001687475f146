"""A tensor whose values are an expression, and what happens to it under each operator.

Rowwise work on it is deferred too, until its result is small. Then the whole expression runs as one
graph, from its operands, with their gradients. Anything else computes the tensor whole. For that
case autograd also records every operator as usual, so gradients are right by either route.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from planner.pytorch_internals import eager
from planner.pytorch_internals.compiler import never_trace, tree_leaves, tree_map
from planner.pytorch_internals.dispatch import never_compile
from planner.recording.pytorch.operators import describe, tensors_in
from planner.training.deferred.expressions import Call, Fetch, Leaf, Operand, leaves_of
from planner.training.deferred.matrices import Evaluator, Head, Matrix
from planner.training.deferred.recording import (
    NotRowwiseError,
    Recorder,
    Wide,
    narrow_value,
    without_data,
)

aten = torch.ops.aten
# These go to a tensor's memory without the dispatcher.
_NEED_DATA = frozenset(
    {"data_ptr", "untyped_storage", "storage", "numpy", "__array__", "__dlpack__", "apply_"}
    | {"__cuda_array_interface__", "share_memory_"}
)
_COPY_DATA = frozenset({"tolist", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__"})
_WANT_GRADIENT = frozenset({"register_hook", "retain_grad", "requires_grad_", "__set__"})


class _Reduced(Tensor):
    """A small result inside a composite operator, where autograd would replace its history."""

    value: Tensor

    @classmethod
    def of(cls, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        wrapper = eager.tensor_without_data(cls, value, value.device)
        wrapper.value = value
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})


class Deferred(Tensor):
    matrix: Matrix

    @classmethod
    def of(cls, matrix: Matrix, like: Tensor, device: torch.device) -> "Deferred":
        tensor: Deferred = eager.tensor_without_data(cls, like, device)
        tensor.matrix = matrix
        return tensor

    def computed(self, is_shared: bool) -> Tensor:
        """Without `is_shared`, a view of a few rows computes only those."""
        matrix = self.matrix
        view = matrix.view_of(self) if matrix.value is None and not is_shared else None
        if view and view.axis is not None and 2 * self.numel() <= matrix.rows * matrix.width:
            axes = [axis for axis in range(self.dim()) if axis != view.axis]
            rows = matrix.head.evaluator.whole(matrix.shown(self, view, axes))
            return rows.reshape(*(self.shape[a] for a in axes), -1).movedim(-1, view.axis)
        return matrix.computed().as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with eager.without_subclass_function():
            if name == "__get__":
                name = getattr(func.__self__, "__name__", name)
            if name in _NEED_DATA or name in _COPY_DATA:
                values = args[0].computed(name in _NEED_DATA)
                return func(values.requires_grad_(args[0].requires_grad), *args[1:], **kwargs)
            if name in _WANT_GRADIENT and isinstance(args[0], cls):
                args[0].matrix.is_hooked |= not (name == "register_hook" and _hook_rows(*args))
            if func is functional.cross_entropy or func is functional.nll_loss:
                return _with_classes_last(func, *args, **kwargs)
            return tree_map(_value, func(*args, **kwargs))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})


never_trace(Deferred)
never_compile(Deferred.__torch_function__.__func__)  # type: ignore[attr-defined]
never_compile(Deferred.__torch_dispatch__.__func__)  # type: ignore[attr-defined]


def held_by(tensors: Sequence[Tensor]) -> list[Tensor]:
    """What the deferred ones among them keep in memory, apart from weights."""
    matrices = {tensor.matrix for tensor in tensors if isinstance(tensor, Deferred)}
    leaves = (leaf for m in matrices if m.value is None for leaf in leaves_of([m.expression]))
    values = [matrix.value for matrix in matrices if matrix.value is not None]
    return values + [leaf.operand.tensor for leaf in leaves if leaf.has_rows]


def _hook_rows(tensor: Deferred, hook: Any = None) -> bool:
    """FSDP's hook needs no gradient of the logits, so that of the hidden states can call it too."""
    if tensor.matrix.value is not None or not eager.is_fsdp_hook(hook):
        return False
    rows = [held for held in held_by([tensor]) if held.requires_grad]
    for held in rows:
        held.register_hook(hook)  # type: ignore[no-untyped-call]
    return bool(rows)


def _with_classes_last(func: Any, input: Tensor, target: Tensor, *rest: Any, **more: Any) -> Any:
    """These take the classes as the second of many axes, and would copy them there."""
    if input.dim() <= 2:
        return _value(func(input, target, *rest, **more))
    rows = input.movedim(1, -1).flatten(0, -2)
    flat = target.movedim(1, -1).flatten(0, -2) if target.shape == input.shape else target.flatten()
    loss = _value(func(rows, flat, *rest, **more))
    return loss.view(len(input), *input.shape[2:]) if loss.dim() else loss


def _value(value: Any) -> Any:
    return value.value if isinstance(value, _Reduced) else value


def _matrix_of(value: Any) -> Matrix | None:
    return value.matrix if isinstance(value, Deferred) and value.matrix.value is None else None


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    known = describe(func)
    is_recordable = not (
        eager.in_custom_function()
        or (eager.backward_pass() is not None and not torch.is_grad_enabled())
    )
    with eager.without_subclass_function():
        if known.is_view and isinstance(args[0], Deferred) and not known.name.endswith("_"):
            if eager.in_custom_function():  # whose backward pass may do anything to the gradient
                args[0].matrix.is_hooked = True
            with eager.unwatched():
                likes = func(*tree_map(without_data, args), **kwargs)
            if all(like.dtype == args[0].dtype for like in tensors_in([likes])):
                return tree_map(
                    lambda like: Deferred.of(args[0].matrix, like, args[0].device), likes
                )
        elif is_recordable:
            with suppress(NotRowwiseError), eager.dispatcher_restored():
                return _recorded(func, args, kwargs)
        return _computed(func, args, kwargs)


def _recorded(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    known = describe(func)
    written = known.written(args, kwargs)
    lazy = [t for t in known.tensors(args, kwargs) if isinstance(t, Deferred)]
    needs_whole = (
        t.matrix.value is not None or t.matrix.is_hooked for t in lazy if t.requires_grad
    )
    if (torch.is_grad_enabled() and any(needs_whole)) or not known.is_builtin:
        raise NotRowwiseError
    if len(written) > 1 or not all(
        t is args[0] and isinstance(t, Deferred | _Reduced) for t in written
    ):
        raise NotRowwiseError

    def settled(value: Any) -> Any:
        if not isinstance(value, Deferred) or any(value is t for t in written):
            return _value(value)
        if value.matrix.value is not None:
            return value.computed(True)
        narrow = narrow_value(value, value.matrix)
        return value if narrow is None else narrow

    target, (args, kwargs) = args[0], tree_map(settled, (args, kwargs))
    if not any(isinstance(t, Deferred) for t in tree_leaves((args, kwargs))):
        result = func(*args, **kwargs)
        return target if written else tree_map(_Reduced.of, result)
    if written and not _matrix_of(args[0]):
        raise NotRowwiseError
    recorder = Recorder(func, args, kwargs, _matrix_of)
    if written:
        target.matrix.replace(recorder.in_place())
        target.matrix.trains |= recorder.trains
        return target
    device, result = lazy[0].device, recorder.result()
    wrapped = [
        Deferred.of(*part, device) if isinstance(part, Wide) else _Reduced.of(part)
        for part in (result if type(result) is tuple else [result])
    ]
    return tuple(wrapped) if type(result) is tuple else wrapped[0]


def _computed(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    known = describe(func)
    written = known.written(args, kwargs)

    def values(value: Any) -> Any:
        if isinstance(value, Deferred):
            return value.computed(known.is_view or any(value is t for t in written))
        return value.value.detach() if isinstance(value, _Reduced) else value

    given = tree_map(values, (args, kwargs))
    originals = dict(zip(map(id, tree_leaves(given)), tree_leaves((args, kwargs)), strict=True))
    result = func(*given[0], **given[1])
    return tree_map(lambda part: originals.get(id(part), part), result) if written else result


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, wide: Wide, operands: list[Operand], fetch: Fetch, *tensors: Tensor
    ) -> Any:
        ctx.operands, ctx.fetch, ctx.evaluator = operands, fetch, wide.matrix.head.evaluator
        ctx.likes = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        return Deferred.of(*wide, tensors[0].device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        """Only a loss that needed the logits whole comes this way."""
        ctx.evaluator.on_whole_gradient()
        gradient = gradient.flatten(0, -2)
        rows, weight = (o.value(ctx.fetch, False).to(gradient.dtype) for o in ctx.operands[:2])
        makers = lambda: gradient @ weight, lambda: gradient.T @ rows, lambda: gradient.sum(0)
        wanted = zip(makers, ctx.needs_input_grad[3:], ctx.likes, strict=False)
        return (
            None,
            None,
            None,
            *(
                make().view(shape).to(device, dtype) if needed else None  # type: ignore[no-untyped-call]
                for make, needed, (shape, dtype, device) in wanted
            ),
        )


def product(
    evaluator: Evaluator,
    fetch: Fetch,
    rows: Tensor,
    weights: list[tuple[Tensor, Tensor]],
    dtype: torch.dtype,
) -> Tensor:
    """`linear(rows, *weights)` in `dtype`. Each weight comes as it is stored, and as it is here."""
    with eager.dispatcher_restored():
        operands = [Operand(rows.reshape(-1, rows.shape[-1]), True)]
        operands += [Operand(stored, False, here) for stored, here in weights]
    first, weight, *bias = (
        Call(aten.to.dtype, (Leaf(operand, operand is operands[0]), dtype)) for operand in operands
    )
    factors = first, Call(aten.t.default, (weight,))
    expression = Call(aten.addmm.default if bias else aten.mm.default, (*bias, *factors))
    width = len(weights[0][0])
    tensors = [rows, *(stored for stored, _ in weights)]
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    matrix = Matrix(
        expression, len(operands[0].tensor), width, Head(evaluator, width, dtype), trains
    )
    like = torch.empty(*rows.shape[:-1], width, dtype=dtype, device="meta")
    return _Product.apply(Wide(matrix, like), operands, fetch, *tensors)  # type: ignore[no-any-return]
