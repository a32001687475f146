"""Which axis of each value in an ATen graph holds the rows, by the rule in `core.rowwise`."""

import operator
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from planner.core import rowwise
from planner.core.aten import QUANTIZED_PRODUCTS
from planner.pytorch_internals.compiler import size_hint, symbol_of
from planner.pytorch_internals.dispatch import OpOverload
from planner.recording.pytorch.operators import Operator, describe, tensors_in

PRODUCTS = ("mm", "addmm", "bmm", "convolution", "convolution_backward", *QUANTIZED_PRODUCTS)
RESHAPES = ("view", "_unsafe_view", "reshape")
_ALONG_DIM = ("slice", "select", "split", "split_with_sizes", "slice_scatter", "unbind")

Size = Any  # an integer, or a SymPy expression where the graph serves many sizes


class Rows(NamedTuple):
    """The axis has the shape (outer, rows, rest), as when a batch of texts has been flattened."""

    axis: int
    outer: Size = 1


class Split(NamedTuple):
    """How a node runs in parts. None is an input that is read whole, or a summed result."""

    inputs: dict[Node, Rows | None]
    outputs: tuple[Rows | None, ...]


def operator_of(node: Node) -> Operator | None:
    return describe(node.target) if isinstance(node.target, OpOverload) else None


def name_of(node: Node) -> str:
    known = operator_of(node)
    if known is None:
        return "getitem" if node.target is operator.getitem else ""
    return known.name.removeprefix("prims::")


def is_view(node: Node) -> bool:
    known = operator_of(node)
    return known.is_view if known else name_of(node) == "getitem" and is_view(source_of(node))


def is_random(node: Node) -> bool:
    known = operator_of(node)
    return known is not None and known.is_random(node.args, node.kwargs)


def source_of(node: Node) -> Node:
    return node.args[0]  # type: ignore[return-value]


def results_of(node: Node) -> list[torch.Tensor]:
    return tensors_in([node.meta.get("val")])


def size_of(size: int | torch.SymInt) -> Size:
    return size if isinstance(size, int) else _simplest(symbol_of(size))


def shape_of(tensor: torch.Tensor) -> tuple[Size, ...]:
    return tuple(map(size_of, tensor.shape))


def quotient(size: Size, divisor: Size) -> Size | None:
    """None unless it is a whole number at every size."""
    if isinstance(size, int) and isinstance(divisor, int):
        return None if size % divisor else size // divisor
    result = sympy.cancel(sympy.sympify(size) / divisor)
    return _simplest(result) if result.is_integer else None


def _simplest(expression: Any) -> Size:
    return int(expression) if expression.is_number else sympy.expand(expression)


def bytes_of(node: Node) -> int:
    return sum(
        prod(map(size_hint, result.shape)) * result.element_size() for result in results_of(node)
    )


def operands_of(node: Node) -> list[Node]:
    """Its tensor arguments in order, with repeats."""
    found: list[Node] = []
    torch.fx.map_arg((node.args, node.kwargs), found.append)
    return [argument for argument in found if results_of(argument)]


def table_arguments(known: Operator, args: Any, kwargs: Any, is_tensor: Any) -> dict[str, Any]:
    """The arguments by name, in the form that a trace's operator has them."""
    count = iter(range(2**31))

    def stated(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [stated(part) for part in value]
        return {"input": next(count)} if is_tensor(value) else value

    return {name: stated(value) for name, value in known.given(args, kwargs).items()}


def splits_of(node: Node, given: Node, rows: Rows, count: Size) -> Iterator[Split]:
    """The ways to run `node` in parts, if `given`, an operand or itself, has those rows."""
    name = name_of(node)
    if name == "getitem":
        return  # it follows the node that it takes a result of
    if name in RESHAPES:
        source = source_of(node)
        shapes = [shape_of(results_of(n)[0]) for n in (source, node)]
        if other := _reshaped(rows, count, *(shapes[::-1] if given is node else shapes)):
            yield (
                Split({source: other}, (rows,))
                if given is node
                else Split({source: rows}, (other,))
            )
        return
    operands = operands_of(node)
    for cut in _axis_cuts(node, operands):
        found = [Rows(axes[0], rows.outer) if axes else None for axes in cut.inputs]
        split = Split(
            dict(zip(operands, found, strict=True)),
            tuple(Rows(axes[0], rows.outer) if axes else None for axes in cut.outputs),
        )
        is_consistent = all(split.inputs[n] == r for n, r in zip(operands, found, strict=True))
        if is_consistent and (split.outputs[0] if given is node else split.inputs[given]) == rows:
            yield split


def _reshaped(rows: Rows, count: Size, old: Sequence[int], new: Sequence[int]) -> Rows | None:
    before = prod(old[: rows.axis]) * rows.outer
    for axis in range(len(new)):
        outer = quotient(before, prod(new[:axis]))
        inner = outer and quotient(new[axis], outer * count)
        if inner and (isinstance(outer, int) or isinstance(inner, int)):
            return Rows(axis, outer)
    return None


def _axis_cuts(node: Node, operands: list[Node]) -> Iterator[rowwise.Cut]:
    known, name, results = operator_of(node), name_of(node), results_of(node)
    if not known or not results or is_random(node) or name.endswith("_"):
        return
    inputs = [shape_of(results_of(operand)[0]) for operand in operands]
    outputs = [shape_of(result) for result in results]
    if any(0 in shape for shape in [*inputs, outputs[0]]):
        return
    arguments = table_arguments(
        known, node.args, node.kwargs, lambda v: isinstance(v, Node) and results_of(v)
    )
    if known.is_view or name == "slice_scatter":
        for old, new in _view_axes(name, arguments, inputs[0], outputs[0]):
            axes = () if old is None else (old,)
            yield rowwise.Cut((axes,) * len(inputs), ((new,),) * len(outputs))
    elif not (name == "nll_loss_forward" and arguments["reduction"] == rowwise.MEAN):
        gathers_fewer = name in ("gather", "scatter", "scatter_add")
        for cut in rowwise.axis_cuts(name, arguments, inputs, outputs, known.is_elementwise):
            sizes = {shape[axes[0]] for shape, axes in zip(inputs, cut.inputs, strict=True) if axes}
            if not (gathers_fewer and len(sizes) > 1):
                yield cut


def _view_axes(
    name: str, arguments: dict[str, Any], old: Sequence[int], new: Sequence[int]
) -> Iterator[tuple[int | None, int]]:
    """Each axis of the result, and the axis that it was. None is one that `expand` made."""
    axes: list[int | None] = list(range(len(old)))
    dim = arguments.get("dim", 0)
    if name == "permute":
        axes = [axis % len(old) for axis in arguments["dims"]]
    elif name == "t":
        axes.reverse()
    elif name == "transpose":
        one, other = arguments["dim0"], arguments["dim1"]
        axes[one], axes[other] = axes[other], axes[one]
    elif name == "unsqueeze":
        axes.insert(dim % len(new), -1)
    elif name == "squeeze" and "dim" in arguments:
        gone = {axis % len(old) for axis in (dim if isinstance(dim, list) else [dim])}
        axes = [axis for axis in range(len(old)) if axis not in gone or old[axis] != 1]
    elif name == "expand":
        own = [axis - len(new) + len(old) for axis in range(len(new))]
        axes = [
            at if at >= 0 and old[at] == size else None for at, size in zip(own, new, strict=True)
        ]
    elif name in _ALONG_DIM:
        if len(new) < len(old):
            del axes[dim]
        elif not (name == "slice" and not arguments.get("start") and old[dim] == new[dim]):
            axes[dim] = -1
    elif name not in ("alias", "detach"):
        return
    yield from ((was, axis) for axis, was in enumerate(axes) if was != -1)
