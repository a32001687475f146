"""Taking an operator's arguments apart, and putting other tensors in their place."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from planner.recording.pytorch.call_log import Operand
from planner.recording.pytorch.operators import Arguments, Keywords, Operator

_NUMBERS = {int, float, bool, complex}
_NAMED_CONSTANTS = {str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its storage, type, shape and strides say all that there is to say about it."""
    return tensor.layout == torch.strided and not (
        tensor.is_nested
        or tensor.is_quantized
        or tensor.is_conj()
        or tensor.is_neg()
        or tensor._is_zerotensor()
    )


def is_shaped_like(tensor: torch.Tensor, operand: Operand) -> bool:
    return (
        tensor.shape == operand.shape
        and tensor.dtype == operand.dtype
        and tensor.stride() == operand.strides
    )


def allocate(size: int, device: torch.device | str) -> torch.UntypedStorage:
    return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


def window(memory: torch.UntypedStorage, operand: Operand, offset: int) -> torch.Tensor:
    tensor = torch.empty(0, dtype=operand.dtype, device=operand.storage.device)
    return tensor.set_(memory, offset, operand.shape, operand.strides)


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


def substitute_results(result: Any, tensors: Iterable[torch.Tensor]) -> Any:
    if isinstance(result, tuple):
        return tuple(_filled(result, iter(tensors)))
    return _filled([result], iter(tensors))[0]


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
    """Whatever, besides the shapes of its tensors, may decide the shapes of a call's outputs."""
    return *kwargs, *_constants((*args, *kwargs.values()), any_number=operator.is_elementwise)


def generator_of(
    operator: Operator, args: Arguments, kwargs: Keywords, device: torch.device
) -> torch.Generator:
    given: torch.Generator | None = operator.argument("generator", args, kwargs)
    if given is not None:
        return given
    on_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator


@contextmanager
def borrowed(
    generator: torch.Generator | None, state: torch.Tensor | None = None
) -> Iterator[None]:
    """Whatever is drawn inside, from `state` if one is given, is as if never drawn."""
    if generator is None:
        yield
        return
    resume = generator.get_state()
    if state is not None:
        generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(resume)
