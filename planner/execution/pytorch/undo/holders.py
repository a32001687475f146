"""The places where an object keeps other objects, each with a way to read and to refill it."""

from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from operator import is_
from types import CellType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

EMPTY = object()  # stands for a slot or a cell that is not assigned
CONTAINERS = (OrderedDict, dict, list, set, deque, bytearray, array)


class Holder(NamedTuple):
    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], None]

    def refill(self, members: list[Any]) -> None:
        now = self.read()
        if len(now) != len(members) or not all(map(is_, now, members)):
            self.write(members)


def _pairs(members: list[Any]) -> list[tuple[Any, Any]]:
    half = len(members) // 2
    return list(zip(members[:half], members[half:], strict=True))


def _of_container(item: Any, base: Any) -> Holder:
    """It uses the base class's methods, since a subclass may forbid or redirect its own."""

    def read() -> list[Any]:
        return [*base.__iter__(item), *(base.values(item) if issubclass(base, dict) else ())]

    def write(members: list[Any]) -> None:
        base.__delitem__(item, slice(None)) if base is array else base.clear(item)
        if issubclass(base, dict):
            for key, value in _pairs(members):
                base.__setitem__(item, key, value)
        else:
            (base.update if base is set else base.extend)(item, members)

    return Holder(read, write)


def of_namespace(
    names: Any, assign: Callable[[str, Any], None], delete: Callable[[str], None]
) -> Holder:
    """A module's or a class's. It is never emptied, and keeps the modules imported meanwhile."""

    def write(members: list[Any]) -> None:
        wanted = dict(_pairs(members))
        for name in names.keys() - wanted.keys():
            if not isinstance(names[name], ModuleType):
                delete(name)
        for name, value in wanted.items():
            if names.get(name, EMPTY) is not value:
                assign(name, value)

    return Holder(lambda: [*names, *names.values()], write)


def _of_field(item: Any, field: Any) -> Holder:
    def read() -> list[Any]:
        with suppress(AttributeError, ValueError):
            return [field.__get__(item)]
        return [EMPTY]

    def write(members: list[Any]) -> None:
        field.__delete__(item) if members[0] is EMPTY else field.__set__(item, members[0])

    return Holder(read, write)


@cache
def _fields(kind: type) -> list[Any]:
    if kind is CellType:
        return [vars(kind)["cell_contents"]]
    slotted = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [v for base in slotted for v in vars(base).values() if type(v) is MemberDescriptorType]


def attributes(item: Any) -> dict[str, Any] | None:
    """Found without running any code of the object's."""
    with suppress(AttributeError):
        found = object.__getattribute__(item, "__dict__")
        return found if isinstance(found, dict) else None
    return None


def holders_of(item: Any) -> Iterator[Holder]:
    """An instance's `__dict__` is an object of its own, and not among these."""
    kind: type = type(item)
    if base := next((base for base in CONTAINERS if issubclass(kind, base)), None):
        yield _of_container(item, base)
    yield from map(partial(_of_field, item), _fields(kind))
