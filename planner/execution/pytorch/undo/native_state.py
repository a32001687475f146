"""The state of objects that cannot be taken apart, as far as pickling and the collector show it."""

import gc
import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

ATOMS = {type(None), bool, int, float, complex, str, bytes, range, type(...), object}
_HEAP_TYPE = 1 << 9
_CODE = (type, ModuleType, FunctionType)


def is_native(kind: type) -> bool:
    """Whether compiled code defines a part of it."""
    return any(
        not base.__flags__ & _HEAP_TYPE or type(vars(base).get("__new__")) is BuiltinFunctionType
        for base in kind.__mro__[:-1]
    )


def reduced(item: Any) -> tuple[Any, ...]:
    """What pickling would store: a function, its arguments and a state. Empty if it cannot."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        recipe = item.__reduce_ex__(4)
        if isinstance(recipe, tuple):
            return (*recipe, None)[:3]
    return ()


def as_buffer(item: Any) -> NDArray[Any] | None:
    with suppress(TypeError, ValueError, BufferError):
        return np.asarray(memoryview(item))
    return None


def same(old: Any, new: Any) -> bool:
    """Pickling makes some objects afresh each time, so unknown ones only have to be alike."""
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple | list):
        return len(old) == len(new) and all(map(same, old, new))
    if isinstance(old, dict):
        return same(list(old.items()), list(new.items()))
    if isinstance(old, np.ndarray):
        return bool(old.tobytes() == new.tobytes())
    if isinstance(old, torch.Tensor):
        return old.equal(new)
    return type(old) not in ATOMS or bool(old == new) or (old != old and new != new)


def outline(item: Any, depth: int, held: list[Any]) -> Any:
    """A value that differs once the object has changed. `held` keeps the ids in it unique."""
    kind: type = type(item)
    if kind in ATOMS:
        return item
    held.append(item)
    if depth == 0 or issubclass(kind, (*_CODE, torch.Tensor, np.ndarray)):
        return id(item)
    if issubclass(kind, io.IOBase):
        with suppress(OSError, ValueError):
            return id(item) if item in (sys.stdout, sys.stderr) else item.tell()
        return id(item)
    own = None
    if kind is GeneratorType:
        own = item.gi_frame and item.gi_frame.f_lasti
    elif kind is ContextVar:
        own = outline(item.get(None), depth, held)
    elif is_native(kind) and issubclass(kind, Iterator):
        recipe = reduced(item)
        own = [part for part in (*recipe[1], recipe[2]) if type(part) in ATOMS] if recipe else None
    elif not is_native(kind):
        return id(item), outline(getattr(item, "__dict__", None), depth, held)
    return id(item), own, [outline(part, depth - 1, held) for part in gc.get_referents(item)]


def twin_of(iterator: Any) -> Any:
    """One that gives the same items and leaves this one where it is, or None."""

    def apart(part: Any) -> Any:
        if type(part) is tuple:
            return tuple(map(apart, part))
        if not issubclass(type(part), Iterator):
            return part.copy() if type(part) is list else part
        if (twin := twin_of(part)) is None:
            raise LookupError
        return twin

    kind: type = type(iterator)
    if is_native(kind) and not issubclass(kind, io.IOBase) and (recipe := reduced(iterator)):
        with suppress(LookupError):
            twin = recipe[0](*apart(recipe[1]))
            if recipe[2] is not None:
                twin.__setstate__(apart(recipe[2]))
            return twin
    return None
