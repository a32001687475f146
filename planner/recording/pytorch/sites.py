"""Which module and which line of source an operator belongs to."""

import gc
import os
import sys
import sysconfig
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from planner.pytorch_internals import autograd

_MACHINERY = tuple(
    f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[2])
)
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


@dataclass(eq=False)
class Scope:
    """A module. It is not kept alive, since its tensors would be too."""

    module: weakref.ref[torch.nn.Module]
    name: str  # as `named_modules` of its root spells it
    root: "Scope | None"
    type: str
    calls: int = 0


class Site(NamedTuple):
    scope: Scope | None = None
    line: str | None = None


@cache
def _shown_name(filename: str) -> str | None:
    path = Path(filename)
    in_library = path.is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in path.parts
    return None if in_library or filename.startswith((*_MACHINERY, "<frozen")) else path.name


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _source_line() -> str | None:
    for frame in frames():
        if name := _shown_name(frame.f_code.co_filename):
            return f"{name}:{frame.f_lineno}"
    return None


def _count(module: torch.nn.Module) -> int:
    return sum(1 for _ in module.modules())


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open_scopes: list[Scope] = []
        self.nodes_seen = autograd.nodes_made()


class Sites:
    """Follows module calls, and leads from each autograd node back to the call that made it."""

    def __init__(self) -> None:
        self._scopes: dict[int, Scope] = {}
        self._roots: dict[Scope, None] = {}
        self.called: list[Scope] = []
        self._of_node: dict[int, Site] = {}
        self._latest = Site()
        self._thread = _Thread()

    @contextmanager
    def following(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield
        if len(self._roots) > 1:
            self._find_owners()

    @property
    def in_module(self) -> bool:
        return bool(self._thread.open_scopes)

    def here(self, node: Any) -> Site:
        """`node` is the autograd node that is running, if any."""
        thread = self._thread
        scope = thread.open_scopes[-1] if thread.open_scopes else None
        if node is None or scope:
            site = Site(scope, _source_line())
        else:  # a node that stores a gradient has no forward call, and follows the one that does
            site = self._of_node.get(autograd.node_number(node), self._latest)
        made = autograd.nodes_made()
        self._of_node.update(dict.fromkeys(range(thread.nodes_seen, made), site))
        thread.nodes_seen, self._latest = made, site
        return site

    def _scope_of(self, module: torch.nn.Module) -> Scope | None:
        scope = self._scopes.get(id(module))
        return scope if scope and scope.module() is module else None

    def _enter(self, module: torch.nn.Module, _: Any) -> None:
        open_scopes = self._thread.open_scopes
        scope = self._scope_of(module)
        if scope is None and open_scopes:
            open_scopes.append(open_scopes[-1])  # made on the spot, as a loss often is
            return
        open_scopes.append(scope := scope or self._add_root(module))
        if autograd.running_node() is None:
            self.called += [] if scope.calls else [scope]
            scope.calls += 1

    def _leave(self, *_: Any) -> None:
        del self._thread.open_scopes[-1:]  # none is open if the recording began inside a module

    def _add_root(self, root: torch.nn.Module) -> Scope:
        top = self._scope_of(root) or Scope(weakref.ref(root), "", None, type(root).__name__)
        for name, module in root.named_modules():
            scope = self._scope_of(module) or Scope(
                weakref.ref(module), name, top, type(module).__name__
            )
            scope = top if module is root else scope
            self._roots.pop(scope, None)
            scope.name, scope.root, self._scopes[id(module)] = name, top, scope
        self._roots[top] = None
        return top

    def _find_owners(self) -> None:
        """Several roots may be parts of a model that was not itself called, as in `generate`."""
        modules = [item for item in gc.get_objects() if issubclass(type(item), torch.nn.Module)]
        whole = [module for module in modules if "_modules" in vars(module)]
        parts = {id(child) for module in whole for child in module.children()}
        for owner in sorted((m for m in whole if id(m) not in parts), key=_count):
            if any(self._scope_of(part) in self._roots for part in owner.modules()):
                self._add_root(owner)

        # The largest goes by its own names, and each other by those under its class's name.
        sizes = Counter(scope.root for scope in self._scopes.values())
        prefixes, seen = {}, Counter[str]()
        for root in sorted(self._roots, key=lambda root: -sizes[root])[1:]:
            seen[name := root.type] += 1
            prefixes[root] = name if seen[name] == 1 or sizes[root] <= 1 else f"{name}{seen[name]}"
        for scope in {*self._scopes.values(), *self._roots}:
            if scope.root in prefixes:
                scope.name = f"{prefixes[scope.root]}.{scope.name}".rstrip(".")
