"""Adding a strategy, a format or a command is adding one module; this finds them."""

import importlib
import pkgutil
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")


def defined_in(package: str, kind: type[T]) -> Iterator[T]:
    """The module-level instances of `kind` in a package and below it, in order of module name."""
    seen: set[int] = set()
    for found in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        for value in vars(importlib.import_module(found.name)).values():
            if isinstance(value, kind) and id(value) not in seen:
                seen.add(id(value))
                yield value
