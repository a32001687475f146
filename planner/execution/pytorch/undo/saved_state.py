"""Everything that a step can reach, saved by how objects are built and not by what they are for.

Each object is either put back or compared with how it was, so a change does not pass unseen.
"""

import gc
import io
import random
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from planner.execution.pytorch.undo import native_state
from planner.execution.pytorch.undo.holders import (
    CONTAINERS,
    Holder,
    attributes,
    holders_of,
    of_namespace,
)
from planner.execution.pytorch.undo.native_state import ATOMS, is_native
from planner.execution.pytorch.undo.saved_bytes import SavedBytes
from planner.pytorch_internals import autograd, dispatch, running
from planner.recording.pytorch.operators import dense_parts

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_NOT_USERS = {"planner", "torch", *sys.stdlib_module_names}
# They never change, and only lead to other objects.
_LINKS = (tuple, frozenset, MethodType, MethodWrapperType, BuiltinFunctionType, MappingProxyType)
_LINKS_TO_CODE = (partial, property, staticmethod, classmethod)
# Another thread or process has already seen what happened to these.
_CONCURRENT = {"_queue", "asyncio", "concurrent", "multiprocessing", "queue", "socket", "threading"}
_NO_STATE = {"logging", "planner", "typing", "_thread", "_abc"}
_DATA_SET_LENGTH = 100_000  # a longer container holds data, and its items are not searched
_WATCHED_DEPTH = 3


def _package(kind: type) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def _is_users(scope: dict[str, Any]) -> bool:
    name, path = str(scope.get("__name__")), str(scope.get("__file__") or "")
    if name.partition(".")[0] in _NOT_USERS:
        return False
    return not (path.startswith(_LIBRARY_FOLDERS) or "-packages" in path)


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(str(getattr(kind, "__module__", "")))
    return not is_native(kind) if module is None else _is_users(vars(module))


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _moves_on(item: Any) -> bool:
    """Whether winding its attributes back would set it at odds with something that cannot be."""
    kind = type(item)
    if any(_package(base) in _CONCURRENT for base in kind.__mro__):
        return True
    if issubclass(kind, torch.nn.Module | torch.optim.Optimizer):
        return False
    is_iterator, is_users = hasattr(kind, "__next__"), _is_users_class(kind)
    if is_iterator and not is_users:
        return True
    parts = (attributes(item) or {}).values() if is_iterator or not is_users else ()
    return any(_package(type(part)) in _CONCURRENT for part in parts)


def _window(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, [
        (running.key_of_tensor(part), part.dtype, part.shape, part.stride(), part.storage_offset())
        for part in dense_parts([tensor])
    ]


def _has_own_bytes(tensor: torch.Tensor) -> bool:
    return not (dispatch.dispatches_itself(type(tensor)) or dispatch.has_no_data(tensor))


class SavedState:
    """Of what `roots` lead to. Libraries' own globals and classes are not followed."""

    def __init__(self, roots: Iterable[Any], tensors: Iterable[torch.Tensor]) -> None:
        """Of `tensors`, which need not be in reach, it saves all but the contents."""
        self.contents = SavedBytes()
        self._undo: list[Callable[[], object]] = []
        self._checks: list[tuple[Any, Callable[[], bool]]] = []
        self._holders: list[tuple[Holder, list[Any]]] = []
        self._twins: dict[int, Any] = {}
        self._seen: dict[int, Any] = {}
        self._namespaces: set[int] = set()
        self._bound: set[int] = set()
        for tensor in tensors:
            self._save_binding(tensor)
        for module in list(sys.modules.values()):  # the step may reach these through a library
            if (scope := attributes(module)) and scope.get("__file__"):
                self._save_globals(scope, ())
        self.add([*roots, random.random, np.random.random])
        self.contents.save_added()
        for holder, members in self._holders if self._twins else ():
            holder.refill([self._twins.get(id(member), member) for member in members])

    def add(self, roots: Iterable[Any]) -> None:
        pending = list(roots)
        while pending:
            item = pending.pop()
            if type(item) not in ATOMS and id(item) not in self._seen:
                self._seen[id(item)] = item
                pending += self._save(item)

    def restore(self) -> list[str]:
        """Gives the names of what has changed and could not be put back."""
        left = list(self.contents.restore())
        for undo in self._undo:
            undo()
        for holder, members in self._holders:
            holder.refill(members)
        for item, is_unchanged in self._checks:
            if not is_unchanged():
                name = item.__qualname__ if isinstance(item, GeneratorType) else None
                left.append(f"a {type(item).__name__}" + (f" ({name})" if name else ""))
        return left

    def _save(self, item: Any) -> Iterable[Any]:
        """Arrange to put one object back, and return the objects that it leads to."""
        kind: type = type(item)
        if issubclass(kind, ModuleType):
            return self._save_globals(vars(item), list(vars(item)))
        if issubclass(kind, type):
            return self._save_class(item)
        if kind is FunctionType:
            own = [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__, vars(item)]
            return [*own, *self._save_globals(item.__globals__, _global_names(item.__code__))]
        if kind in _LINKS or kind in _LINKS_TO_CODE:
            return gc.get_referents(item)
        if issubclass(kind, (weakref.ref, *weakref.ProxyTypes)):
            return [weakref.ref.__call__(item)] if issubclass(kind, weakref.ref) else ()
        if issubclass(kind, threading.local):
            return [kind, vars(item)]
        if _package(kind) in _NO_STATE:
            return [(attributes(item) or {}).get("__wrapped__")]
        if _moves_on(item) and not issubclass(kind, io.BytesIO | io.StringIO):
            if (twin := native_state.twin_of(item)) is not None:
                self._twins[id(item)] = twin
            self._watch(item, _WATCHED_DEPTH)
            return ()

        found = [kind, attributes(item)]
        for holder in holders_of(item):
            members = holder.read()
            self._holders.append((holder, members))
            found += members if len(members) < _DATA_SET_LENGTH else ()
        if kind not in CONTAINERS and kind is not CellType:
            self._undo.append(partial(_reclass, item, kind))
            if is_native(kind) and not issubclass(kind, CONTAINERS):
                found += self._save_native(item)
        return found

    def _save_native(self, item: Any) -> Iterable[Any]:
        kind = type(item)
        if issubclass(kind, torch.Tensor):
            return self._save_tensor(item)
        if issubclass(kind, _LINKS + _LINKS_TO_CODE):
            return gc.get_referents(item)
        if issubclass(kind, torch.UntypedStorage):
            self.contents.add_storage(item)
        elif issubclass(kind, np.ndarray):
            self.contents.add_array(item)
        elif (array := native_state.as_buffer(item)) is not None:
            self.contents.add_array(array)
        elif recipe := native_state.reduced(item):
            self._checks.append((item, partial(_rewound, item, recipe)))
            parts = set(map(id, gc.get_referents(item)))
            return [part for part in recipe[1] if id(part) in parts]
        elif hasattr(kind, "cache_clear") and not item.cache_info().currsize:
            self._undo.append(item.cache_clear)
        elif hasattr(kind, "cache_clear"):
            size = item.cache_info().currsize
            self._checks.append((item, lambda: item.cache_info().currsize == size))
        elif attributes(item) is None:
            self._watch(item, 1)
        return ()

    def _watch(self, item: Any, depth: int) -> None:
        held: list[Any] = []
        outline = partial(native_state.outline, item, depth, held)
        before = outline()
        self._checks.append((item, lambda: native_state.same(before, outline())))

    def _save_globals(self, scope: dict[str, Any], names: Iterable[str]) -> list[Any]:
        if not _is_users(scope):
            return []
        if id(scope) not in self._namespaces:
            self._namespaces.add(id(scope))
            holder = of_namespace(scope, scope.__setitem__, scope.__delitem__)
            self._holders.append((holder, holder.read()))
        # A name may also be that of a module which the function imports for itself.
        return [scope.get(n, sys.modules.get(n)) for n in names if not n.startswith("__")]

    def _save_class(self, kind: type) -> list[Any]:
        if not _is_users_class(kind):
            return []
        assign, delete = partial(type.__setattr__, kind), partial(type.__delattr__, kind)
        holder = of_namespace(vars(kind), assign, delete)
        self._holders.append((holder, holder.read()))
        return [*kind.__bases__, *vars(kind).values()]

    def _save_tensor(self, tensor: torch.Tensor) -> list[Any]:
        self._save_binding(tensor)
        if _has_own_bytes(tensor):
            for part in filter(running.has_storage, dense_parts([tensor])):
                self.contents.add_storage(part.untyped_storage())
        return [tensor.grad if tensor.is_leaf else None, *running.hooks_of(tensor)]

    def _save_binding(self, tensor: torch.Tensor) -> None:
        if id(tensor) in self._bound or is_lazy(tensor):
            return
        self._bound.add(id(tensor))
        can_rebind = tensor.is_sparse or (running.has_storage(tensor) and not tensor.is_nested)
        data = tensor.data if can_rebind and _has_own_bytes(tensor) else None
        version = None if tensor.is_inference() else running.version_of(tensor)
        is_leaf, requires_grad = tensor.is_leaf, tensor.requires_grad
        gradient = tensor.grad if is_leaf else None

        def rebind() -> None:
            if is_leaf and not tensor.is_leaf and not autograd.is_view(tensor):
                tensor.detach_()
            if data is not None and _window(tensor) != _window(data):
                tensor.data = data
            if tensor.is_leaf and tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad
            if tensor.is_leaf and tensor.grad is not gradient:
                tensor.grad = gradient
            # Otherwise a graph that saved it earlier would refuse its backward pass.
            if version is not None and running.version_of(tensor) != version:
                running.set_version(tensor, version)

        self._undo.append(rebind)
        self._checks.append((tensor, lambda: tensor.is_leaf or not is_leaf))


def _reclass(item: Any, kind: type) -> None:
    if type(item) is not kind:
        object.__setattr__(item, "__class__", kind)


def _rewound(item: Any, recipe: tuple[Any, ...]) -> bool:
    """Puts back the state that pickling had shown, and says whether all is now as it was."""

    def is_unchanged() -> bool:
        return native_state.same(recipe[1:], native_state.reduced(item)[1:])

    if not is_unchanged() and recipe[2] is not None and hasattr(item, "__setstate__"):
        item.__setstate__(recipe[2])
    return is_unchanged()
