"""The logits that a model returns when its head is split. They are computed if they are read."""

import weakref
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from planner.pytorch_internals.compiler import (
    tensor_without_data,
    tree_map,
    version_of,
    without_torch_function,
)

_DESCRIBING = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "__len__", "__hash__", "dtype", "device", "layout"}
    | {"is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "is_floating_point", "is_leaf"}
    | {"grad_fn", "grad", "element_size", "nbytes"}
)
# Accelerate and DistributedDataParallel do these to every result.
_DEFERRED = ("float", "clone", "contiguous", "detach")


class _Recipe:
    def __init__(
        self, function: Callable[..., Any], operands: list[Any], on_use: Callable[[], None]
    ) -> None:
        self._function, self._operands, self._on_use = function, operands, on_use
        self._versions = self._present_versions()
        _pending().add(self)

    def __call__(self) -> torch.Tensor:
        if self._present_versions() != self._versions:
            raise RuntimeError(
                "planner.compile split the loss head, so these logits were never computed, and "
                "the weights have changed since. Read them earlier, or pass split=False"
            )
        self._on_use()
        return self._function(*self._operands)  # type: ignore[no-any-return]

    def copy_weights(self) -> None:
        self._operands = [
            value.detach().clone() if _is_trained(value) else value for value in self._operands
        ]
        self._versions = self._present_versions()

    def _present_versions(self) -> list[int]:
        return [version_of(value) for value in self._operands if isinstance(value, torch.Tensor)]


def _is_trained(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) and value.requires_grad


@cache
def _pending() -> weakref.WeakSet[_Recipe]:
    """Logits that are still held when an optimizer steps get a copy of the old weights."""
    recipes: weakref.WeakSet[_Recipe] = weakref.WeakSet()

    def before_step(*_: Any) -> None:
        while recipes:
            recipes.pop().copy_weights()

    register_optimizer_step_pre_hook(before_step)
    return recipes


class _Facts(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


@lru_cache(256)
def _result_of(function: Callable[..., Any], *operands: Any) -> Any:
    """As a tensor with no data."""
    return function(
        *(
            torch.empty(v.shape, dtype=v.dtype, device="meta") if isinstance(v, _Facts) else v
            for v in operands
        )
    )


class LazyLogits(torch.Tensor):
    recipe: Callable[[], torch.Tensor] | None
    value: torch.Tensor
    trains: bool

    @classmethod
    def of(
        cls, function: Callable[..., Any], operands: list[Any], on_use: Callable[[], None]
    ) -> Any:
        tensors = [value for value in operands if isinstance(value, torch.Tensor)]
        facts = (_Facts(v.shape, v.dtype) if isinstance(v, torch.Tensor) else v for v in operands)
        like = _result_of(function, *facts)
        return cls.deferring(_Recipe(function, operands, on_use), like, tensors[0].device, True)

    @classmethod
    def deferring(cls, make: Any, like: torch.Tensor, device: torch.device, trains: bool) -> Any:
        lazy = tensor_without_data(cls, like.shape, dtype=like.dtype, device=device)
        lazy.recipe, lazy.trains = make, trains
        return lazy

    def computed(self) -> torch.Tensor:
        if self.recipe is not None:
            with torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
                self.value, self.recipe = self.recipe(), None
        return self.value

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":  # a property
            name = func.__self__.__name__
        if name == "requires_grad":
            return args[0].trains
        if name in _DESCRIBING:
            with without_torch_function():
                return func(*args, **kwargs)
        if name in _DEFERRED and len(args) == 1 and not kwargs and args[0].recipe is not None:
            [lazy] = args
            like = func(torch.empty(lazy.shape, dtype=lazy.dtype, device="meta"))
            make = partial(lambda source: func(source.computed()), lazy)
            return cls.deferring(make, like, lazy.device, lazy.trains and name != "detach")
        return cls.on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.on_values(func, args, kwargs or {})

    @classmethod
    def on_values(cls, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map(lambda v: v.computed() if isinstance(v, cls) else v, (args, kwargs))
        return func(*args, **kwargs)
