"""What `planner.compile` returns for a module: a second one on the same attributes."""

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from planner.core.errors import InputError
from planner.pytorch_internals import eager
from planner.training.blocks import depth_of
from planner.training.functions import FIGURES, Planner
from planner.training.runtime.calls import active_call

# Lightning calls its steps in place of `forward`. `torch.compile` leaves `generate` uncompiled too.
_COMPILED = ("forward", "training_step", "validation_step", "test_step", "predict_step")
_UNCOMPILED = ("generate",)


class _Method:
    """A method that stays apart from the attributes, which the two modules share.

    A library that replaces it, as Accelerate and TRL do, gets its replacement planned too.
    """

    def __init__(self, planner: Planner, model: nn.Module, name: str) -> None:
        self._planner, self._original = planner, getattr(type(model), name)
        self._compiles = name not in _UNCOMPILED
        function = getattr(model, name)
        self._use(function, planner.compile(function) if self._compiles else None)

    def _use(self, function: Any, whole: Any) -> None:
        planner, compiles = self._planner, self._compiles
        self._is_bound = isinstance(function, MethodType)
        skipped = int(self._is_bound)

        @functools.wraps(function.__func__ if self._is_bound else function)
        def method(*args: Any, **kwargs: Any) -> Any:
            return run(args[skipped:], kwargs)

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def run(args: Any, kwargs: Any) -> Any:
            return planner.run(function, whole, args, kwargs, compiles)

        self._method = method

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self._original
        return MethodType(self._method, instance) if self._is_bound else self._method

    def __set__(self, instance: Any, replacement: Any) -> None:
        self._use(replacement, None)


def planned_module(
    model: nn.Module, planner: Planner, for_copy: Callable[[], Planner]
) -> nn.Module:
    """So `state_dict`, `isinstance` and signatures are the plain model's, which is unchanged."""
    planner.session.roots, planner.session.is_module = model, True
    planner.session.survey()
    return _twin(model, planner, lambda copied: planned_module(copied, for_copy(), for_copy))  # type: ignore[no-any-return]


def _twin(model: nn.Module, planner: Planner, replanned: Callable[[nn.Module], nn.Module]) -> Any:
    kind: Any = type(model)
    children: dict[int, nn.Module] = {}

    def get_attribute(self: Any, name: str) -> Any:
        try:
            found = kind.__getattr__(self, name)
        except AttributeError:
            if name in FIGURES:
                return getattr(planner, name)
            raise
        # A backbone is a way into the model too. Inside a call, its blocks are planned already.
        if not isinstance(found, nn.Module) or active_call() or torch.compiler.is_compiling():
            return found
        if id(found) not in children:
            is_backbone = type(found).forward is not nn.Module.forward and depth_of(found)
            is_planned = hasattr(type(found), "__planned__")
            children[id(found)] = (
                _twin(found, planner, _same) if is_backbone and not is_planned else found
            )
        return children[id(found)]

    def apply(self: Any, convert: Callable[[Any], Any], *more: Any, **options: Any) -> Any:
        """As `to` and `cuda` do. It moves only what is to stay on the device."""
        session = planner.session
        if session.policy.link is not None:
            target = convert(torch.empty(0, device="cpu"))
            session.survey()
            if target.is_cuda:
                session.use(target.device)
            if session.streams(target.device):
                if target.dtype != torch.get_default_dtype():
                    nn.Module.to(model, target.dtype)
                return self
        eager.apply_to(model, convert, *more, **options)
        return self

    def refuse_replica(self: Any) -> None:
        raise InputError(
            "planner.compile does not support DataParallel; use DistributedDataParallel"
        )

    members = {
        **{n: _Method(planner, model, n) for n in (*_COMPILED, *_UNCOMPILED) if hasattr(kind, n)},
        "__getattr__": get_attribute,
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__deepcopy__": lambda self, memo: replanned(copy.deepcopy(model, memo)),
        "__reduce_ex__": lambda self, protocol: (copy.copy, (model,)),
        "__planned__": model,
        "_apply": apply,
        "_replicate_for_data_parallel": refuse_replica,
    }
    twin: nn.Module = object.__new__(type(kind)(kind.__name__, (kind,), members))
    object.__setattr__(twin, "__dict__", model.__dict__)
    return twin


def _same(module: nn.Module) -> nn.Module:
    return module
