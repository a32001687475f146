"""Adding one operator to the expressions of deferred tensors, if it works row by row."""

import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from planner.core import rowwise
from planner.pytorch_internals.eager import unwatched
from planner.recording.pytorch.fake.layouts import call_key
from planner.recording.pytorch.operators import Operator, describe, tensors_in
from planner.training.deferred.expressions import Call, Expression, Leaf, Operand, with_rows
from planner.training.deferred.matrices import Matrix
from planner.training.rewrites.heads import WIDENING
from planner.training.rewrites.rows import table_arguments

aten = torch.ops.aten
# Over a whole tensor, each is that of the rows' own.
_EXTREMES = {"max": "amax", "min": "amin", "any": "any", "all": "all", "_is_all_true": "all"}
MatrixOf = Callable[[Any], Matrix | None]
_MOST_REMEMBERED = 1024
_known_shapes: dict[Any, Any] = {}


class Wide(NamedTuple):
    """A result that stays deferred."""

    matrix: Matrix
    like: Tensor  # with no data


class NotRowwiseError(Exception):
    """The operator needs its operands whole."""


def without_data(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("meta")
    if not isinstance(value, Tensor):
        return value
    end = sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    memory = torch.empty(
        max(end + 1, 0) + int(value.storage_offset()), dtype=value.dtype, device="meta"
    )
    return memory.as_strided(value.shape, value.stride(), value.storage_offset())


def is_narrow(columns: int, matrix: Matrix) -> bool:
    return columns * WIDENING <= matrix.head.width


def narrow_value(tensor: Tensor, matrix: Matrix) -> Tensor | None:
    """The values of a view of a few columns."""
    view = matrix.view_of(tensor)
    if view is None or not is_narrow(view.columns, matrix):
        return None
    axes = [axis for axis in range(tensor.dim()) if axis != view.axis]
    shown = Call(aten.clone.default, (_edge(matrix.shown(tensor, view, axes), tensor, matrix),))
    head = matrix.head._replace(rows=tensor.numel() // view.columns)
    [value] = head.evaluator.reduced([shown], head, False)
    return _unflattened(value, tensor.shape, view.axis)


def _edge(expression: Expression, tensor: Tensor, matrix: Matrix) -> Expression:
    is_cut = matrix.trains and not (tensor.requires_grad and torch.is_grad_enabled())
    return Call(aten.detach.default, (expression,)) if is_cut else expression


def _unflattened(value: Tensor, shape: Sequence[int], axis: int | None) -> Tensor:
    if axis is None:
        return value.reshape(shape)
    rows = [size for at, size in enumerate(shape) if at != axis]
    return value.reshape(*rows, shape[axis]).movedim(-1, axis).contiguous()


class Recorder:
    """One call, of which at least one operand is deferred. It raises NotRowwiseError."""

    def __init__(self, function: Any, args: Any, kwargs: Any, matrix_of: MatrixOf) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self._known: Operator = describe(function)
        self._matrix_of, self._tensors = matrix_of, self._known.tensors(args, kwargs)
        self._anchor = next(t for t in self._tensors if matrix_of(t))
        self._matrix: Matrix = matrix_of(self._anchor)  # type: ignore[assignment]
        view = self._matrix.view_of(self._anchor)
        if view is None or view.axis is None:
            raise NotRowwiseError
        self._matrix.head.evaluator.check(self._matrix.expression)
        self._axis = view.axis
        self._axes = [axis for axis in range(self._anchor.dim()) if axis != view.axis]
        self._head = self._matrix.head._replace(rows=self._anchor.numel() // view.columns)
        self.trains = torch.is_grad_enabled() and any(t.requires_grad for t in self._tensors)

    def result(self) -> Any:
        """Tensors where the results are small, and a `Wide` for each that is not."""
        name = self._known.name
        if name in ("index", "index_select"):
            return self._indexed()
        given = self._known.given(self._args, self._kwargs)
        if given.get("device", self._anchor.device) != self._anchor.device:
            raise NotRowwiseError
        if self._known.takes("reduction"):
            return self._loss(given)
        if name in ("sum", "mean") and len(self._reduced_axes(given)) > 1:
            return self._total(given)
        if name in _EXTREMES and not given.keys() & {"dim", "other"}:
            each_row = getattr(aten, _EXTREMES[name])
            shown = self._operand(self._anchor, [(axis,) for axis in self._axes], False)
            return self._function(
                *self._head.evaluator.reduced([Call(each_row, (shown, 1))], self._head, False)
            )
        return self._each_row(given)

    def in_place(self) -> Expression:
        """What the storage of the first operand becomes."""
        target, matrix = self._anchor, self._matrix
        self._axes.sort(key=lambda axis: -target.stride()[axis])
        packet = getattr(aten, self._known.name.removesuffix("_"), None)
        function = getattr(packet, self._known.overload or "default", None)
        is_seen_by_autograd = not matrix.trains or (
            target.requires_grad and torch.is_grad_enabled()
        )
        if not function or target is not self._args[0] or not is_seen_by_autograd:
            raise NotRowwiseError
        if target.shape[self._axis] != matrix.width:
            raise NotRowwiseError
        self._function, given = function, self._known.given(self._args, self._kwargs)
        call, _ = self._recorded(given, [target])
        if matrix.shows_all_rows(target, self._axes):
            return _cast(call, target.dtype)
        # On some of the rows, it can be made for all of them and then chosen.
        others = [*call.args[1:], *call.kwargs.values()]
        if any(isinstance(o, Call) or (isinstance(o, Leaf) and o.has_rows) for o in others):
            raise NotRowwiseError
        everywhere = Call(function, (matrix.expression, *call.args[1:]), call.kwargs)
        marks = torch.zeros(matrix.rows, 1, dtype=torch.bool, device=target.device)
        marks[matrix.row_numbers(target, self._axes).flatten()] = True
        chosen = (
            Leaf(Operand(marks, True), True),
            _cast(everywhere, target.dtype),
            matrix.expression,
        )
        return Call(aten.where.self, chosen)

    def _each_row(self, given: dict[str, Any]) -> Any:
        likes = self._shapes(given)
        results = tensors_in([likes])
        if not results or (
            given.get("memory_format") is torch.contiguous_format
            and self._axis != self._anchor.dim() - 1
        ):
            raise NotRowwiseError
        call, row_axes = self._recorded(given, results)
        is_single = isinstance(likes, Tensor)
        parts = [
            call if is_single else Call(operator.getitem, (call, at)) for at in range(len(results))
        ]
        axis = next((a for a in range(results[0].dim()) if a not in row_axes), None)
        if axis is None or is_narrow(results[0].shape[axis], self._matrix):
            values = self._head.evaluator.reduced(parts, self._head, False)
            made: list[Any] = [
                _unflattened(v, like.shape, axis) for v, like in zip(values, results, strict=True)
            ]
        else:
            made = [self._wide(part, like, axis) for part, like in zip(parts, results, strict=True)]
        return made[0] if is_single else tuple(made)

    def _shapes(self, given: dict[str, Any]) -> Any:
        """Meta kernels take as long as a block's launches, and each step asks for the same."""
        key = self._function, torch.get_default_dtype(), *given, call_key([*given.values()])
        if key not in _known_shapes:
            if len(_known_shapes) >= _MOST_REMEMBERED:
                _known_shapes.clear()
            try:
                with unwatched():
                    _known_shapes[key] = self._function(**map_aggregate(given, without_data))
            except NotImplementedError:  # its result depends on the values
                raise NotRowwiseError from None
        return _known_shapes[key]

    def _wide(self, expression: Expression, like: Tensor, axis: int) -> Wide:
        width = like.shape[axis]
        trains = self.trains and like.is_floating_point()
        matrix = Matrix(expression, like.numel() // width, width, self._matrix.head, trains)
        order = [*(a for a in range(like.dim()) if a != axis), axis]
        return Wide(
            matrix, torch.empty_permuted(like.shape, order, dtype=like.dtype, device="meta")
        )

    def _recorded(self, given: dict[str, Any], results: list[Tensor]) -> tuple[Call, list[int]]:
        """The same call on matrices, and the axes of its results that hold the rows."""
        known, anchor = self._known, self._anchor
        arguments = table_arguments(known, (), given, lambda value: isinstance(value, Tensor))
        shapes = [[tuple(t.shape) for t in tensors] for tensors in (self._tensors, results)]
        place = next(at for at, tensor in enumerate(self._tensors) if tensor is anchor)
        cuts = {
            cut.inputs[place][0]: cut
            for cut in rowwise.axis_cuts(
                known.name, arguments, shapes[0], shapes[1], known.is_elementwise
            )
            if cut.inputs[place] and cut.outputs[0]
        }
        if known.is_random(self._args, self._kwargs) or not cuts.keys() >= set(self._axes):
            raise NotRowwiseError
        row_axes = [cuts[axis].outputs[0][0] for axis in self._axes]
        sizes = [anchor.shape[axis] for axis in self._axes]
        if [results[0].shape[a] for a in row_axes] != sizes or results[0].dim() > len(sizes) + 1:
            raise NotRowwiseError
        is_pointwise = self._axis in cuts
        places = iter(range(len(self._tensors)))

        def operand(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            at = next(places)
            return self._operand(
                value, [cuts[axis].inputs[at] for axis in self._axes], is_pointwise
            )

        named = {name: map_aggregate(value, operand) for name, value in given.items()}
        if known.takes("dim"):
            is_list = isinstance(known.argument("dim", (), given), list | tuple)
            named["dim"] = [1] if is_list else 1
        named.pop("memory_format", None)
        return self._call(named), row_axes

    def _call(self, named: dict[str, Any]) -> Call:
        """Dynamo cannot pass an argument by the name `self`."""
        leading = list(named)[: list(named).index("self") + 1] if "self" in named else []
        return Call(self._function, tuple(named.pop(name) for name in leading), named)

    def _operand(
        self, tensor: Tensor, cuts: list[tuple[int, ...]], is_pointwise: bool
    ) -> Expression:
        sizes, axes = [self._anchor.shape[a] for a in self._axes], [cut[0] for cut in cuts if cut]
        if matrix := self._matrix_of(tensor):
            view = matrix.view_of(tensor)
            if not view or [tensor.shape[a] for a in axes] != sizes or view.axis in axes:
                raise NotRowwiseError
            return _edge(matrix.shown(tensor, view, axes), tensor, matrix)
        is_small = tensor.numel() * 8 <= self._anchor.numel() or tensor.numel() <= self._head.width
        rest = [axis for axis in range(tensor.dim()) if axis not in axes]
        if all(tensor.shape[axis] == 1 for axis in axes) and (is_pointwise or not axes):
            whole = tensor.reshape(-1) if is_pointwise and tensor.dim() else tensor
            return Leaf(Operand(whole, is_small), False)
        if not is_pointwise and [tensor.shape[axis] for axis in axes] != sizes:
            raise NotRowwiseError
        present = [size if cut else 1 for size, cut in zip(sizes, cuts, strict=True)]
        rows = tensor.permute(*axes, *rest).reshape(*present, -1)
        if rows.shape[-1] > 1 and present != sizes:  # repeated along some of the rows' axes
            chosen = torch.arange(prod(present), device=tensor.device).view(present).expand(sizes)
            return Leaf(Operand(rows.flatten(0, -2), is_small), True, chosen.flatten())
        rows = rows.expand(*sizes, -1).reshape(prod(sizes), -1)
        return Leaf(Operand(rows if rest or is_pointwise else rows[:, 0], is_small), True)

    def _reduced_axes(self, given: dict[str, Any]) -> list[int]:
        rank = self._anchor.dim()
        return sorted({dim % rank for dim in given.get("dim") or range(rank)})

    def _total(self, given: dict[str, Any]) -> Tensor:
        """A sum or a mean along the columns and some of the rows' axes."""
        anchor, reduced = self._anchor, self._reduced_axes(given)
        if self._axis not in reduced:
            raise NotRowwiseError
        like = self._shapes(given)
        shown = self._operand(anchor, [(axis,) for axis in self._axes], False)
        exact = torch.promote_types(like.dtype, torch.float32) if like.is_floating_point() else None
        is_all = len(reduced) == anchor.dim()
        total = Call(
            aten.sum.dim_IntList, (shown, [0, 1] if is_all else [1], True), {"dtype": exact}
        )
        [value] = self._head.evaluator.reduced([total], self._head, is_all)
        if not is_all:
            kept = [1 if axis == self._axis else size for axis, size in enumerate(anchor.shape)]
            value = value.reshape(kept).sum(reduced)
        if self._known.name == "mean":
            value = value / (anchor.numel() // like.numel())
        return value.reshape(like.shape).to(like.dtype)

    def _loss(self, given: dict[str, Any]) -> Any:
        """Each row's loss is rowwise. A mean is over all the rows, never part by part."""
        reduction = self._known.argument("reduction", self._args, self._kwargs)
        given = given | {"reduction": rowwise.NO_REDUCTION}
        likes = self._shapes(given)
        is_single = isinstance(likes, Tensor)
        if is_single and reduction == rowwise.NO_REDUCTION:
            return self._each_row(given)
        like = tensors_in([likes])[0]
        call, _ = self._recorded(given, tensors_in([likes]))
        losses = call if is_single else Call(operator.getitem, (call, 0))
        count = like.numel() if is_single else _weight_of_targets(given)
        if reduction == rowwise.NO_REDUCTION:
            [value] = self._head.evaluator.reduced([losses], self._head, False)
        else:
            exact = torch.promote_types(like.dtype, torch.float32)
            total = Call(aten.sum.default, (losses,), {"dtype": exact})
            [value] = self._head.evaluator.reduced([total], self._head, True)
            if reduction == rowwise.MEAN and isinstance(count, Tensor):
                # With no target left it is NaN and has no gradient, as PyTorch's.
                value = torch.where(count != 0, value / count.where(count != 0, 1), torch.nan)
            elif reduction == rowwise.MEAN:
                value = value / count
        value = value.to(like.dtype)
        return value if isinstance(count, int) else (value, count.to(like.dtype))

    def _indexed(self) -> Any:
        """Indices along the rows' axes choose rows. One along the columns then chooses in each."""
        anchor, matrix = self._anchor, self._matrix
        if self._known.name == "index":
            indices = [*self._args[1], *[None] * anchor.dim()]
        else:
            indices = [None] * (self._args[1] % anchor.dim()) + [
                self._args[2],
                *[None] * anchor.dim(),
            ]
        if (
            anchor is not self._args[0]
            or self._axis != anchor.dim() - 1
            or any(map(self._matrix_of, indices))
        ):
            raise NotRowwiseError
        given, covered = [], 0
        while covered < self._axis:
            given.append(index := indices.pop(0))
            covered += index.dim() if index is not None and index.dtype == torch.bool else 1
        columns = indices[0]
        if covered > self._axis or (
            columns is not None and (columns.dtype == torch.bool or any(i is None for i in given))
        ):
            raise NotRowwiseError
        numbers = torch.arange(self._head.rows, device=anchor.device).view(anchor.shape[:-1])
        numbers = numbers[tuple(slice(None) if index is None else index for index in given)]
        if columns is not None:
            numbers, columns = torch.broadcast_tensors(numbers, columns.to(anchor.device))  # type: ignore[no-untyped-call]
        if not numbers.numel():
            raise NotRowwiseError
        shown = self._operand(anchor, [(axis,) for axis in self._axes], False)
        chosen, width = with_rows(shown, numbers.flatten()), anchor.shape[-1]
        if columns is None:
            like = torch.empty(*numbers.shape, width, dtype=anchor.dtype, device="meta")
            return self._wide(chosen, like, numbers.dim())
        columns = columns.reshape(-1, 1).long()
        places = Leaf(Operand(columns.where(columns >= 0, columns + width), True), True)
        head = matrix.head._replace(rows=numbers.numel())
        [value] = head.evaluator.reduced(
            [Call(aten.gather.default, (chosen, 1, places))], head, False
        )
        return value.view(numbers.shape)


def _cast(expression: Expression, dtype: torch.dtype) -> Expression:
    return Call(aten.to.dtype, (expression, dtype))


def _weight_of_targets(given: dict[str, Any]) -> Tensor:
    target, weights = given["target"], given["weight"]
    counts = target != given["ignore_index"]
    if weights is None:
        return counts.sum()  # type: ignore[no-any-return]
    return (weights[target.where(counts, 0)].float() * counts).sum()  # type: ignore[no-any-return]
