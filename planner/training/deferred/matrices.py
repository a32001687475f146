"""The storage of a deferred tensor, and which of its rows and columns a view shows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from planner.training.deferred.expressions import Call, Expression, with_rows

aten = torch.ops.aten


class Evaluator(Protocol):
    def reduced(
        self, expressions: Sequence[Expression], head: "Head", is_sum: bool
    ) -> list[Tensor]:
        """Small results, inside the budget and with their gradients. `is_sum` says: one number."""

    def whole(self, expression: Expression) -> Tensor:
        """With no gradient, and outside the budget."""

    def check(self, expression: Expression) -> None:
        """Raises if its operands are no longer what they were."""

    def on_whole_gradient(self) -> None: ...


class Head(NamedTuple):
    """The product that an expression began with."""

    evaluator: Evaluator
    width: int
    dtype: torch.dtype
    rows: int = 0  # of the expression at hand


class View(NamedTuple):
    axis: int | None  # the one along the columns; None where it shows one column
    column: int
    columns: int


@dataclass(eq=False)
class Matrix:
    expression: Expression
    rows: int
    width: int
    head: Head
    trains: bool
    value: Tensor | None = None  # once it has been computed whole, this is what views show
    is_hooked: bool = False  # something waits for its gradient, so that has to be made whole
    _shown: dict[tuple[object, ...], Expression] = field(default_factory=dict)

    def replace(self, expression: Expression) -> None:
        self.expression = expression
        self._shown.clear()

    def computed(self) -> Tensor:
        if self.value is None:
            self.value = self.head.evaluator.whole(self.expression).contiguous()
            self.replace(Call(aten.alias.default, ()))  # which frees the operands
        return self.value

    def view_of(self, tensor: Tensor) -> View | None:
        """None if it does not show the same columns of some rows."""
        long = [(at, size, tensor.stride(at)) for at, size in enumerate(tensor.shape) if size != 1]
        across = [(at, size, stride) for at, size, stride in long if stride % self.width]
        if not tensor.numel() or len(across) > 1 or (across and across[0][2] != 1):
            return None
        axis, columns = across[0][:2] if across else (None, 1)
        column = int(tensor.storage_offset()) % self.width
        return View(axis, column, columns) if column + columns <= self.width else None

    def row_numbers(self, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        """The row behind each position along `axes`, in their shape."""
        return torch.arange(self.rows, device=tensor.device).as_strided(
            [tensor.shape[axis] for axis in axes],
            [tensor.stride(axis) // self.width for axis in axes],
            int(tensor.storage_offset()) // self.width,
        )

    def shows_all_rows(self, tensor: Tensor, axes: Sequence[int]) -> bool:
        """In order, each once."""
        stride = self.width
        for axis in reversed(axes):
            if tensor.shape[axis] != 1 and tensor.stride(axis) != stride:
                return False
            stride *= tensor.shape[axis]
        return stride == self.rows * self.width

    def shown(self, tensor: Tensor, view: View, axes: Sequence[int]) -> Expression:
        """The view as a matrix, whose rows are `axes` flattened."""
        sides = [(tensor.shape[a], tensor.stride(a)) for a in axes if tensor.shape[a] != 1]
        if (key := (*sides, tensor.storage_offset(), view.columns)) not in self._shown:
            expression = self.expression
            if not self.shows_all_rows(tensor, axes):
                expression = with_rows(expression, self.row_numbers(tensor, axes).flatten())
            if view.columns != self.width:
                end = view.column + view.columns
                expression = Call(aten.slice.Tensor, (expression, 1, view.column, end))
            self._shown[key] = expression
        return self._shown[key]
