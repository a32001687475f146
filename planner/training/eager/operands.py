"""Taking an operator's arguments apart, and putting other tensors in their place."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from planner.pytorch_internals.running import Memory
from planner.recording.pytorch.operators import Arguments, Keywords, Operator

_NUMBERS = {int, float, bool, complex}
_NAMED_CONSTANTS = {str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


class TensorRef(NamedTuple):
    """A tensor of a recording. Storages are numbered in the order that actions first use them."""

    storage: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def describes(self, tensor: torch.Tensor) -> bool:
        """The offset may differ from call to call, as the start of a slice does."""
        return (
            tensor.shape == self.shape
            and tensor.dtype == self.dtype
            and tensor.stride() == self.strides
        )

    def on(self, memory: Memory, offset: int) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=memory.device)
        return tensor.set_(memory, offset, self.shape, self.strides)


def allocate(size: int, device: torch.device | str) -> Memory:
    return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


def _filled(values: Iterable[Any], supply: Iterator[Any]) -> list[Any]:
    return [
        next(supply)
        if isinstance(value, torch.Tensor)
        else _filled(value, supply)
        if type(value) is list and value and type(value[0]) is not int
        else value
        for value in values
    ]


def substitute(
    operator: Operator, args: Arguments, kwargs: Keywords, tensors: Iterable[Any]
) -> tuple[Arguments, Keywords]:
    """The same arguments with other tensors, given in the order of `Operator.tensors`."""
    supply, end = iter(tensors), operator.tensors_end
    args = [*_filled(args[:end], supply), *args[end:]]
    return args, kwargs and dict(zip(kwargs, _filled(kwargs.values(), supply), strict=True))


def _constants(values: Iterable[Any], any_number: bool) -> list[Any]:
    found: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _NUMBERS:
            found += (kind,) if any_number else (kind, value)
        elif kind is list:
            found += len(value), *_constants(value, any_number)
        else:
            found.append(value if kind in _NAMED_CONSTANTS else ...)
    return found


def constants(operator: Operator, args: Arguments, kwargs: Keywords) -> tuple[Any, ...]:
    """Whatever, besides the shapes of its tensors, may decide a call's outputs' shapes and type."""
    given = _constants((*args, *kwargs.values()), any_number=operator.is_elementwise)
    return torch.get_default_dtype(), *kwargs, *given
