"""What a PyTorch operator does to its operands, from its schema and where the schema is silent."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

Arguments = Sequence[Any]
Keywords = Mapping[str, Any]

_SEQUENCES = (list, tuple)
_SCALARS = {int, float, bool, type(None)}  # `isinstance` is slow to say that one is no tensor
_STATISTICS = ("running_mean", "running_var")
# Their outputs do not depend on the running statistics that they write in training.
_BATCH_NORMS = {
    "native_batch_norm",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "_native_batch_norm_legit",
    "_batch_norm_with_update",
    "batch_norm_update_stats",
    "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts",
}
# Element-wise, though PyTorch does not tag all their forms so.
_UNTAGGED_ELEMENTWISE = {
    "elu",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "mish",
    "softplus",
    "threshold",
}
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}


def _has_kernel(function: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel(function._name) and (
        torch._C._dispatch_has_kernel_for_dispatch_key(function._name, key)
    )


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


def _holds_no_tensor(argument: Any) -> bool:
    return bool(re.fullmatch(r"(Optional\[|List\[)*(int|float|bool|number)\]*", str(argument.type)))


class Operator:
    """The facts about one overload. Get it from `describe`."""

    def __init__(self, function: OpOverload) -> None:
        schema, tags = function._schema, function.tags
        self.function = function
        self.is_builtin = function.namespace == "aten"
        self.name: str = schema.name.removeprefix("aten::")
        self.is_bookkeeping = function.namespace in ("profiler", "prim")
        self.is_composite = _has_kernel(function, "CompositeImplicitAutograd") and not any(
            _has_kernel(function, key) for key in ("CPU", "CUDA", "CompositeExplicitAutograd")
        )
        self.is_view = self.is_builtin and (
            function.is_view or torch.Tag.inplace_view in tags or self.name in _UNMARKED_VIEWS
        )
        self.is_batch_norm = self.name in _BATCH_NORMS
        self.is_collective = "c10d" in function.namespace
        self.is_elementwise = (
            torch.Tag.pointwise in tags or self.name.rstrip("_") in _UNTAGGED_ELEMENTWISE
        )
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
            names = list(dict.fromkeys([*names, *_STATISTICS])) if names else _STATISTICS
        elif self.is_batch_norm:
            names = [name for name in names if name not in _STATISTICS]
        return tensors_in([self.argument(name, args, kwargs) for name in names])

    def is_random(self, args: Arguments, kwargs: Keywords) -> bool:
        """Attention and recurrent layers are tagged as random even with their dropout off."""
        return self._is_seeded and not any(
            self.argument(name, args, kwargs) == 0 for name in ("dropout_p", "dropout", "train")
        )


describe = cache(Operator)
