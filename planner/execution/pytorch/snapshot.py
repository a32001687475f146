"""Undoing what rehearsals of a step do to tensors, random generators and Python objects."""

import gc
import random
import sys
import sysconfig
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from inspect import getattr_static
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.modules.lazy import LazyModuleMixin

from planner.execution.pytorch.operands import allocate
from planner.recording.pytorch.operators import dense_parts

_TRAINING_STATE = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
)
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_NOT_STATE = {"planner", "torch", *sys.stdlib_module_names}
# An object that holds a file, a thread or a connection cannot be wound back.
_RESOURCES = {"_io", "_thread", "concurrent", "multiprocessing", "queue", "socket", "threading"}
_DATA_SET_BYTES = 2**26  # a larger array holds data, and is not copied
_DATA_SET_LENGTH = 100_000  # a longer container holds data, and is not searched for state


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_users(scope: dict[str, Any]) -> bool:
    path = scope.get("__file__") or ""
    return not (path.startswith(_LIBRARY_FOLDERS) or "-packages" in path)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _members(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, members: list[Any]) -> None:
    now = _members(container)
    if len(now) == len(members) and all(map(is_, now, members)):
        return
    container.clear()
    if isinstance(container, dict):
        half = len(members) // 2
        for key, value in zip(members[:half], members[half:], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(members)


def _window(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage()._cdata, tensor.shape, tensor.stride(), tensor.storage_offset()


def _rebind(tensor: torch.Tensor, data: torch.Tensor, gradient: Any, version: int) -> None:
    if _window(tensor) != _window(data):
        tensor.data = data
    if tensor.is_leaf and tensor.grad is not gradient:
        tensor.grad = gradient
    if tensor._version != version:  # or a graph that saved it earlier would refuse its backward
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


class Snapshot:
    """Covers PyTorch's training state anywhere, and the user's own objects that `roots` reach."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._undo: list[Callable[[], object]] = []
        self._contents: dict[int, tuple[weakref.ref[Any], Any]] = {}
        # A step may drop a gradient or switch a module before any operator shows them to us.
        everything = gc.get_objects()
        kinds: set[type] = {
            kind for kind in set(map(type, everything)) if issubclass(kind, _TRAINING_STATE)
        }
        kinds |= {torch.Tensor, torch.nn.Parameter}
        self.training_state = [item for item in everything if type(item) in kinds]
        del everything

        seen: dict[int, Any] = {}
        pending = [*roots, *self.training_state, torch.default_generator]
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            pending += torch.cuda.default_generators
        while pending:
            item = pending.pop()
            if id(item) not in seen:
                seen[id(item)] = item
                pending += self._save(item)
        self._undo.append(partial(random.setstate, random.getstate()))
        self._undo.append(partial(np.random.set_state, np.random.get_state()))

    def save_contents(self, tensors: Iterable[torch.Tensor]) -> None:
        """Call this before they are written."""
        for tensor in dense_parts(tensors):
            memory = tensor.untyped_storage()
            saved = self._contents.get(memory._cdata)
            if saved is None or saved[0]() is None:
                copy = allocate(memory.nbytes(), "cpu").copy_(memory)
                self._contents[memory._cdata] = weakref.ref(memory), copy

    def save_generator(self, generator: torch.Generator) -> None:
        self._undo.append(partial(generator.set_state, generator.get_state()))

    def restore(self) -> None:
        for reference, copy in self._contents.values():
            if (memory := reference()) is not None:
                memory[: copy.nbytes()].copy_(copy)
        for undo in reversed(self._undo):
            undo()
        torch.clear_autocast_cache()  # it may hold casts of the rehearsed weights
        self._undo, self._contents, self.training_state = [], {}, []

    def _save(self, item: Any) -> Iterable[Any]:
        """Arrange to put one object back, and return the objects that it leads to."""
        kind = type(item)
        if issubclass(kind, dict | list | set | deque):
            members = _members(item)
            self._undo.append(partial(_refill, item, members))
            return members if len(item) < _DATA_SET_LENGTH else ()
        if issubclass(kind, tuple):
            return list(item)
        if issubclass(kind, torch.Tensor):
            self._save_binding(item)
        elif kind is torch.Generator:
            self.save_generator(item)
        elif kind is random.Random:
            self._undo.append(partial(item.setstate, item.getstate()))
        elif kind is np.random.RandomState:
            self._undo.append(partial(item.set_state, item.get_state(legacy=False)))
        elif kind is np.ndarray:
            if item.flags.writeable and item.nbytes <= _DATA_SET_BYTES:
                self._undo.append(partial(np.copyto, item, item.copy()))
        elif kind is np.random.Generator:
            self._undo.append(
                partial(setattr, item.bit_generator, "state", item.bit_generator.state)
            )
        elif kind is CellType:
            with suppress(ValueError):  # not yet assigned
                self._undo.append(partial(setattr, item, "cell_contents", item.cell_contents))
                return [item.cell_contents]
        elif kind is MethodType:
            return item.__self__, item.__func__
        elif kind is partial:
            return item.func, item.args, item.keywords
        elif kind is FunctionType:
            return [*(item.__closure__ or ()), item.__defaults__, *self._save_globals(item)]
        elif self._has_plain_state(item):
            return [vars(item)]
        elif callable(item):
            return [getattr_static(item, "__wrapped__", None)]
        return ()

    def _has_plain_state(self, item: Any) -> bool:
        kind = type(item)
        if issubclass(kind, LazyModuleMixin) and item.has_uninitialized_params():
            return False  # its first call changes its class
        if issubclass(kind, (*_TRAINING_STATE, SimpleNamespace)):
            return True
        if issubclass(kind, type | ModuleType) or hasattr(kind, "__next__"):
            return False
        if _package(kind) in _NOT_STATE or not kind.__dictoffset__:
            return False
        return not any(_package(type(value)) in _RESOURCES for value in vars(item).values())

    def _save_globals(self, function: FunctionType) -> list[Any]:
        scope = function.__globals__
        if not _is_users(scope):
            return []
        values = {name: scope[name] for name in _global_names(function.__code__) if name in scope}
        self._undo.append(partial(scope.update, values))
        return list(values.values())

    def _save_binding(self, tensor: torch.Tensor) -> None:
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)
        if plain and not tensor.is_nested and not tensor.is_inference():
            gradient = tensor.grad if tensor.is_leaf else None
            self._undo.append(partial(_rebind, tensor, tensor.data, gradient, tensor._version))
