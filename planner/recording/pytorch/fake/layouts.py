"""The shapes, strides and types of an operator's results, from PyTorch's meta kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from planner.pytorch_internals.fake import true_device
from planner.recording.pytorch.fake.placeholders import Layout, values_of
from planner.recording.pytorch.operators import Arguments, Keywords, Operator, tensors_in

_META = torch.device("meta")
_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class NeedsDataError(Exception):
    """The result's shape depends on values that nobody knows."""


class Argument(NamedTuple):
    """A result that is one of the call's own tensors, perhaps resized."""

    position: int
    layout: Layout


def mapped(function: Callable[[Any], Any], value: Any, kind: Any = torch.Tensor) -> Any:
    """`value`, with `function` applied to each item of that kind, however deep in lists."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(mapped(function, item, kind) for item in value)
    return value


def as_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def call_key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride(), true_device(value)
    if type(value) in (list, tuple):
        return tuple(map(call_key, value))
    return None if isinstance(value, torch.Generator) else (type(value), value)


def _without_masks(operator: Operator, args: Arguments, keeps_all: bool) -> Arguments:
    """Indexing with a known mask is indexing with positions, whose count gives the shape."""
    if operator.name == "masked_select" and (mask := values_of(args[1])) is not None:
        shape = torch.broadcast_shapes(args[0].shape, mask.shape)  # type: ignore[no-untyped-call]
        return args[0].expand(shape), list(mask.expand(shape).nonzero().unbind(1))
    indices: list[Any] = []
    for index in args[1]:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            indices.append(index)
        elif (mask := values_of(index)) is not None:
            indices += mask.nonzero().unbind(1)
        elif keeps_all:
            indices += [torch.empty(index.numel(), dtype=torch.int64, device=_META)] * index.dim()
        else:
            raise NeedsDataError(operator.name)
    return args[0], indices


def _of_ctc_loss(operator: Operator, args: Arguments) -> Any:
    """Its table has a column for each label of the longest target, and for the blanks between."""
    if operator.name.endswith("backward"):
        return Layout.of(as_meta(args[1]).contiguous())
    lengths = values_of(args[3]) if torch.is_tensor(args[3]) else args[3]
    if lengths is None:
        raise NeedsDataError(operator.name)
    frames, batch, _ = args[0].shape
    shapes = (batch,), (batch, frames, 2 * int(max(lengths)) + 1)
    return tuple(Layout.of(as_meta(args[0]).new_empty(shape)) for shape in shapes)


def _in_cudnns_order(operator: Operator, args: Arguments, result: Any) -> Any:
    """A convolution's results have their channels last if its image or its weight has."""
    operands = args[1:3] if operator.name.endswith("backward") else args[:2]
    order = _CHANNELS_LAST.get(operands[0].dim())
    if order is None or not any(
        tensor.is_contiguous(memory_format=order) and not tensor.is_contiguous()
        for tensor in operands
    ):
        return result
    return mapped(lambda t: t.contiguous(memory_format=order) if t.dim() > 3 else t, result)


def _work_out(operator: Operator, function: Any, args: Arguments, kwargs: Keywords) -> Any:
    args = mapped(as_meta, tuple(args))
    kwargs = {k: None if k == "generator" else mapped(as_meta, v) for k, v in kwargs.items()}
    if operator.takes("device"):
        kwargs["device"] = _META
    result = function(*args, **kwargs)
    if operator.name in ("convolution", "convolution_backward"):
        result = _in_cudnns_order(operator, args, result)
    positions = {id(t): at for at, t in enumerate(tensors_in([*args, *kwargs.values()]))}

    def describe(tensor: torch.Tensor) -> Layout | Argument:
        layout = Layout.of(tensor)
        return Argument(positions[id(tensor)], layout) if id(tensor) in positions else layout

    return mapped(describe, result)


class Layouts:
    """A model repeats its layers, and meta kernels are slow, so each answer is remembered."""

    def __init__(self, unknown_masks_keep_all: bool) -> None:
        self._keeps_all = unknown_masks_keep_all
        self._known: dict[Any, Any] = {}

    def of_results(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        """The call's results, with a `Layout` or an `Argument` for each tensor."""
        function = operator.function
        if operator.name.startswith("_ctc_loss"):
            return _of_ctc_loss(operator, args)
        if operator.name in ("index", "masked_select"):
            if operator.name == "masked_select" and values_of(args[1]) is None:
                raise NeedsDataError(operator.name)
            function = torch.ops.aten.index.Tensor
            args = _without_masks(operator, args, self._keeps_all)
        key = (
            function,
            call_key(args),
            tuple(kwargs),
            call_key([*kwargs.values()]),
            torch.get_default_dtype(),
        )
        if key not in self._known:
            try:
                self._known[key] = _work_out(operator, function, args, kwargs)
            except RuntimeError as error:
                has_no_rule = isinstance(error, NotImplementedError)
                if has_no_rule or not _DATA_DEPENDENT.isdisjoint(function.tags):
                    raise NeedsDataError(operator.name) from error
                raise
        return self._known[key]
