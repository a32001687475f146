"""What a PyTorch operator does to its operands, from its schema and where the schema is silent."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import filterfalse
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from planner.core import aten
from planner.pytorch_internals.dispatch import OpOverload, has_kernel, schema_of, sparse_parts

Arguments = Sequence[Any]
Keywords = Mapping[str, Any]

_SEQUENCES = (list, tuple)
_SCALARS = {int, float, bool, type(None)}  # `isinstance` is slow to say that one is no tensor


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results, in order."""
    found = []
    for value in values:
        if type(value) in _SCALARS:
            continue
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += tensors_in(value)
    return found


def dense_parts(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The tensors that hold these ones' bytes."""
    for tensor in filterfalse(is_lazy, tensors):
        if tensor.is_nested:
            yield tensor.values()
        elif tensor.layout == torch.strided:
            yield tensor
        else:
            yield from sparse_parts(tensor)


def _holds_no_tensor(argument: Any) -> bool:
    return bool(re.fullmatch(r"(Optional\[|List\[)*(int|float|bool|number)\]*", str(argument.type)))


class Operator:
    """The facts about one overload. Get it from `describe`."""

    def __init__(self, function: OpOverload) -> None:
        schema, tags = schema_of(function), function.tags
        self.function = function
        self.is_builtin = function.namespace == "aten"
        self.name: str = schema.name.removeprefix("aten::")
        self.overload: str | None = schema.overload_name or None
        self.is_bookkeeping = function.namespace in ("profiler", "prim")
        self.is_composite = has_kernel(function, "CompositeImplicitAutograd") and not any(
            has_kernel(function, key) for key in ("CPU", "CUDA", "CompositeExplicitAutograd")
        )
        self.is_view = self.is_builtin and (
            function.is_view or torch.Tag.inplace_view in tags or self.name in aten.UNMARKED_VIEWS
        )
        self.is_batch_norm = self.is_builtin and aten.is_batch_norm(self.name)
        self.is_collective = "c10d" in function.namespace
        self.is_elementwise = torch.Tag.pointwise in tags or aten.is_elementwise(self.name)
        self.has_out = any(argument.is_out for argument in schema.arguments)
        self._is_seeded = torch.Tag.nondeterministic_seeded in tags
        self._positions = {argument.name: at for at, argument in enumerate(schema.arguments)}
        self._defaults = {argument.name: argument.default_value for argument in schema.arguments}
        # One past the last argument that may hold a tensor. Sizes and flags mostly come after it.
        self.tensors_end = max(
            (at + 1 for at, a in enumerate(schema.arguments) if not _holds_no_tensor(a)), default=0
        )
        self._written = [
            argument.name
            for argument in schema.arguments
            if argument.alias_info and argument.alias_info.is_write
        ]
        if torch.Tag.inplace_view in tags:  # changes a shape, and no bytes
            self._written = []
        elif function.namespace == "c10d":  # these schemas mark nothing
            self._written = list(self._positions)

    def takes(self, name: str) -> bool:
        return name in self._positions

    def argument(self, name: str, args: Arguments, kwargs: Keywords) -> Any:
        """None if the operator has no such argument."""
        at = self._positions.get(name, len(args))
        return args[at] if at < len(args) else kwargs.get(name, self._defaults.get(name))

    def tensors(self, args: Arguments, kwargs: Keywords) -> list[torch.Tensor]:
        found = tensors_in(args[: self.tensors_end])
        return found + tensors_in(kwargs.values()) if kwargs else found

    def written(self, args: Arguments, kwargs: Keywords) -> list[torch.Tensor]:
        names: Sequence[str] = self._written
        if not (names or self.is_batch_norm):
            return []
        if self.is_batch_norm and self.argument("training", args, kwargs) is not False:
            names = (
                list(dict.fromkeys([*names, *aten.RUNNING_STATISTICS]))
                if names
                else aten.RUNNING_STATISTICS
            )
        elif self.is_batch_norm:
            names = [name for name in names if name not in aten.RUNNING_STATISTICS]
        return tensors_in([self.argument(name, args, kwargs) for name in names])

    def is_random(self, args: Arguments, kwargs: Keywords) -> bool:
        return self._is_seeded and aten.draws_random(
            self.name, True, lambda name: self.argument(name, args, kwargs)
        )

    def given(self, args: Arguments, kwargs: Keywords) -> dict[str, Any]:
        """The arguments by name. The dispatcher has already dropped trailing defaults."""
        return dict(zip(self._positions, args, strict=False), **kwargs)


describe = cache(Operator)
