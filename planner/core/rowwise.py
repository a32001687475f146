"""Which of PyTorch's operators work on each row alone. Names have no `aten::`.

The *rows* of an operand are some of its axes, taken together. An operator can be cut along them if
each row of its results depends on the same row of those operands, and on no other row.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from planner.core import aten
from planner.core.aten import Shape

Axes = tuple[int, ...]


class Cut(NamedTuple):
    """The rows of each operand. An input with none is read whole by every part, and an output with
    none is the sum of the parts' results."""

    inputs: tuple[Axes, ...]
    outputs: tuple[Axes, ...]


# Beside what `aten.is_elementwise` names: these too pair each element with its own.
_POINTWISE = frozenset(
    {"_to_copy", "clone", "clip", "native_dropout", "zeros_like", "ones_like", "full_like"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_not", "sign"}
    | {"copy", "log1p", "expm1", "nan_to_num", "true_divide", "multiply", "divide"}
)
_REDUCTIONS = frozenset(
    {"sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "logsumexp", "var", "topk"}
)
# They mix elements along their argument `dim` only.
_ALONG_DIM = frozenset(
    {"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data", "cumsum"}
    | {"gather", "scatter", "scatter_add", "cat", "slice_backward", "select_backward", "glu"}
    | {"glu_backward"}
)
_NORMS = frozenset({"native_layer_norm", "_fused_rms_norm"})
FACTORIES = frozenset({"zeros", "ones", "full", "empty"})
SIZE_ARGUMENTS = ("size", "input_sizes")  # they give the shape of the result
NO_REDUCTION, MEAN, SUM = range(3)  # a loss's argument `reduction`


def is_pointwise(name: str) -> bool:
    return aten.is_elementwise(name) or name.removesuffix("_backward") in _POINTWISE


def cuts(
    name: str,
    arguments: Mapping[str, Any],
    inputs: Sequence[Shape],
    outputs: Sequence[Shape],
    elementwise: bool = False,
) -> Iterator[Cut]:
    """The ways to cut one call, finest first. `arguments` are as a trace's operator has them."""
    name = name.removesuffix("_")

    def leading(most: int, whole: Sequence[str] = (), summed: Sequence[int] = ()) -> Iterator[Cut]:
        shared = {position(arguments.get(argument)) for argument in whole}
        for count in range(most, 0, -1):
            axes = tuple(range(count))
            yield Cut(
                tuple(() if at in shared else axes for at in range(len(inputs))),
                tuple(() if at in summed else axes for at in range(len(outputs))),
            )

    if not outputs:
        return
    if name in ("mm", "addmm"):
        yield from _products(name, arguments, inputs)
    elif name == "bmm":
        yield from leading(1)
    elif elementwise or is_pointwise(name) or name in FACTORIES:
        yield from _broadcasting(inputs, outputs)
    elif name in _ALONG_DIM and outputs[0]:
        yield from leading(arguments.get("dim", 0 if name == "cat" else -1) % len(outputs[0]))
    elif name in _REDUCTIONS and len(inputs) == 1 and inputs[0]:
        rank, dims = len(inputs[0]), arguments.get("dim", -1 if name == "topk" else None)
        dims = [dims] if isinstance(dims, int) else dims or range(rank)
        reduced = sorted(dim % rank for dim in dims)
        if reduced[0] > 0:
            yield from leading(reduced[0])
        elif name in ("sum", "mean"):
            prefix = sum(at == dim for at, dim in enumerate(reduced))
            yield from leading(min(prefix, max(rank - 1, 1)), summed=[0])
    elif name.removesuffix("_backward") in _NORMS:
        rank = len(inputs[0]) - len(arguments["normalized_shape"])
        if name in _NORMS:
            yield from leading(rank, ("weight", "bias"))
        elif arguments["output_mask"][0]:
            yield from leading(rank, ("weight", "bias"), summed=[1, 2])
    elif name == "nll_loss_forward" and len(inputs[0]) == 2:
        each_row = arguments["reduction"] == NO_REDUCTION
        yield from leading(1, ["weight"], [1] if each_row else [0, 1])
    elif name == "nll_loss_backward" and len(outputs[0]) == 2:
        each_row = arguments["reduction"] == NO_REDUCTION
        yield from leading(1, ["weight", "total_weight", *([] if each_row else ["grad_output"])])


def position(argument: Any) -> int | None:
    """Which input a tensor argument is."""
    return argument.get("input") if isinstance(argument, dict) else None


def _products(name: str, arguments: Mapping[str, Any], inputs: Sequence[Shape]) -> Iterator[Cut]:
    left = position(arguments.get("self" if name == "mm" else "mat1"))
    right = position(arguments.get("mat2"))
    if left is None or right is None or left == right:
        return
    axes: list[Axes] = [
        (0,) if at != right and len(shape) == 2 and shape[0] == inputs[left][0] else ()
        for at, shape in enumerate(inputs)
    ]
    yield Cut(tuple(axes), ((0,),))
    if name == "mm":  # as for a weight's gradient, where the rows are what is summed over
        inner: dict[int, Axes] = {left: (1,), right: (0,)}
        yield Cut(tuple(inner.get(at, ()) for at in range(len(inputs))), ((),))


def _broadcasting(inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Iterator[Cut]:
    """Over the rows, each input must be either in full or the same for all."""
    result = tuple(outputs[0])
    for count in range(max(len(result) - 1, min(len(result), 1)), 0, -1):
        axes: list[Axes] = []
        for shape in inputs:
            missing = len(result) - len(shape)
            padded = ((1,) * missing + tuple(shape))[:count]
            if padded == result[:count]:
                axes.append(tuple(range(count - missing)))
            elif set(padded) == {1}:
                axes.append(())
        if len(axes) == len(inputs):
            yield Cut(tuple(axes), (tuple(range(count)),) * len(outputs))
