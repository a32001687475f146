"""Which of PyTorch's operators work on each row alone. Names have no `aten::`.

The *rows* of an operand are some of its axes, taken together. An operator can be cut along them if
each row of its results depends on the same row of those operands, and on no other row.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import prod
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
    | {"convert_element_type", "fma", "empty_like", "xlogy"}
)
_REDUCTIONS = frozenset(
    {"sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "logsumexp", "var", "topk"}
    | {"var_mean", "std", "any", "all", "linalg_vector_norm"}
)
# They mix elements along their argument `dim` only.
_ALONG_DIM = frozenset(
    {"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data", "cumsum"}
    | {"gather", "scatter", "scatter_add", "cat", "slice_backward", "select_backward", "glu"}
    | {"glu_backward"}
)
_POINTWISE_LOSSES = frozenset(
    {"mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits"}
)
_NORMS = frozenset({"native_layer_norm", "_fused_rms_norm"})
FACTORIES = frozenset({"zeros", "ones", "full", "empty"})
SIZE_ARGUMENTS = ("size", "input_sizes")  # they give the shape of the result
NO_REDUCTION, MEAN, SUM = range(3)  # a loss's argument `reduction`


def is_pointwise(name: str) -> bool:
    return aten.is_elementwise(name) or name.removesuffix("_backward") in _POINTWISE


def axis_cuts(
    name: str,
    arguments: Mapping[str, Any],
    inputs: Sequence[Shape],
    outputs: Sequence[Shape],
    elementwise: bool = False,
) -> Iterator[Cut]:
    """The ways to cut one call along a single axis. `arguments` are as a trace's operator has them.

    This is the one rule for what can be split, in traces and in compiled graphs.
    """
    name = name.removesuffix("_")

    def along(
        axes: Iterable[int], whole: Sequence[str] = (), summed: Sequence[int] = ()
    ) -> Iterator[Cut]:
        shared = {position(arguments.get(argument)) for argument in whole}
        for axis in axes:
            yield Cut(
                tuple(() if at in shared else (axis,) for at in range(len(inputs))),
                tuple(() if at in summed else (axis,) for at in range(len(outputs))),
            )

    if not outputs:
        return
    if name in ("mm", "addmm"):
        yield from _products(name, arguments, inputs)
    elif name in aten.QUANTIZED_PRODUCTS:
        for axis in range(len(inputs[0]) - 1):
            yield Cut(((axis,), *[()] * len(inputs[1:])), ((axis,),))
    elif name == "bmm":
        yield from along([0])
    elif name.removesuffix("_backward") in _POINTWISE_LOSSES:
        if arguments.get("reduction") == NO_REDUCTION:
            yield from _broadcasting(inputs, outputs)
    elif elementwise or is_pointwise(name) or name in FACTORIES:
        yield from _broadcasting(inputs, outputs)
    elif name in _ALONG_DIM and outputs[0]:
        mixed = arguments.get("dim", 0 if name == "cat" else -1) % len(outputs[0])
        if name == "select_backward":  # its input lacks that axis
            yield from along(range(mixed))
        else:
            yield from along(axis for axis in range(len(outputs[0])) if axis != mixed)
    elif name in _REDUCTIONS and len(inputs) == 1 and inputs[0]:
        yield from _reducing(name, arguments, inputs[0], outputs)
    elif name.removesuffix("_backward") in _NORMS:
        rows = range(len(inputs[0]) - len(arguments["normalized_shape"]))
        if name in _NORMS:
            yield from along(rows, ("weight", "bias"))
        elif arguments["output_mask"][0]:
            yield from along(rows, ("weight", "bias"), summed=[1, 2])
    elif name == "nll_loss_forward" and len(inputs[0]) == 2:
        each_row = arguments["reduction"] == NO_REDUCTION
        yield from along([0], ["weight"], [1] if each_row else [0, 1])
    elif name == "nll_loss_backward" and len(outputs[0]) == 2:
        each_row = arguments["reduction"] == NO_REDUCTION
        yield from along([0], ["weight", "total_weight", *([] if each_row else ["grad_output"])])
    elif name == "convolution":
        yield from along([0], ("weight", "bias"))
    elif name == "convolution_backward":
        first_sum = int(arguments["output_mask"][0])
        yield from along([0], ["weight"], summed=range(first_sum, len(outputs)))


def cuts(
    name: str,
    arguments: Mapping[str, Any],
    inputs: Sequence[Shape],
    outputs: Sequence[Shape],
    elementwise: bool = False,
) -> Iterator[Cut]:
    """The ways to cut one call along its leading axes taken together, finest first."""
    single = list(axis_cuts(name, arguments, inputs, outputs, elementwise))
    if name.removesuffix("_") in ("mm", "addmm"):
        yield from single[:2]
        return
    shapes = [*inputs, *outputs]
    most = max([len(shape) - 1 for shape in shapes] + [1])
    leading: list[list[Axes]] = []
    for cut in single[:most]:
        axes = [*cut.inputs, *cut.outputs]
        summed = [not axis for axis in cut.outputs]
        if max(axes) != (len(leading),) or summed != [not a for a in single[0].outputs]:
            break
        leading.append(axes)
    for count in range(len(leading), 0, -1):
        merged = [sum(axes, ()) for axes in zip(*leading[:count], strict=True)]
        rows = [prod(shape[a] for a in axes) for shape, axes in zip(shapes, merged, strict=True)]
        if set(rows) <= {1, max(rows)}:  # each operand is either in full or the same for all
            merged = [a if r == max(rows) else () for a, r in zip(merged, rows, strict=True)]
            yield Cut(tuple(merged[: len(inputs)]), tuple(merged[len(inputs) :]))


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
    result = outputs[0]
    for axis, size in enumerate(result):
        own = [axis - len(result) + len(shape) for shape in inputs]
        pairs = zip(inputs, own, strict=True)
        axes = tuple((at,) if at >= 0 and shape[at] == size else () for shape, at in pairs)
        yield Cut(axes, ((axis,),) * len(outputs))


def _reducing(
    name: str, arguments: Mapping[str, Any], shape: Shape, outputs: Sequence[Shape]
) -> Iterator[Cut]:
    dims = arguments.get("dim", -1 if name == "topk" else None)
    dims = [dims] if isinstance(dims, int) else dims or range(len(shape))
    reduced = {dim % len(shape) for dim in dims}
    for axis in range(len(shape)):
        if axis not in reduced:
            gone = sum(dim < axis for dim in reduced) if len(outputs[0]) < len(shape) else 0
            yield Cut(((axis,),), ((axis - gone,),) * len(outputs))
        elif name in ("sum", "mean"):
            yield Cut(((axis,),), ((),))
