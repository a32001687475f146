"""Noticing where an unchanged script's steps end."""

import ast
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import FrameType
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

from planner.core.errors import InputError, quote, suggest

TORCH_EVENTS = ("optimizer", "backward", "forward")
Ended = Callable[[], None]


class _Turns:
    """A script may have several optimizers. A step ends when each has had its turn."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self.kinds: set[type] = set()
        self.expected: WeakSet[Any] = WeakSet()
        self._stepped: WeakSet[Any] = WeakSet()
        self._is_overdue = False
        self._note = note

    def add(self, optimizer: Any, is_outermost: bool) -> None:
        if is_outermost and optimizer in self._stepped:
            self._note(
                "the script's optimizers do not step in turn, so the first step ran on until one "
                "stepped again; --step-end says where a step ends"
            )
            self.expected, self._is_overdue = WeakSet(self._stepped), True
        self._stepped.add(optimizer)

    def is_complete(self) -> bool:
        if not (self._is_overdue or self.expected <= self._stepped):
            return False
        self._stepped.clear()
        self._is_overdue = False
        return True


@contextmanager
def after_torch_event(
    event: str | None, ended: Ended, note: Callable[[str], None]
) -> Iterator[None]:
    """By default: an optimizer's step, or in a script with none, a backward or an inference."""
    import torch

    depth = 0
    turns = _Turns(note)

    def is_last(kind: str) -> bool:
        if event or turns.kinds:
            return kind == (event or "optimizer") and (kind != "optimizer" or turns.is_complete())
        return kind == "backward" or not torch.is_grad_enabled()

    # Wrapped rather than hooked: a tape cannot add or remove its own hooks while hooks are running.
    def report(owner: Any, name: str, kind: str) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def reporting(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            if kind == "optimizer":
                turns.add(args[0], is_outermost=depth == 0)
            depth += 1
            try:
                result = original(*args, **kwargs)
            finally:
                depth -= 1
            if depth == 0 and is_last(kind):
                ended()
            return result

        patches.enter_context(patch.object(owner, name, reporting))

    construct = torch.optim.Optimizer.__init__

    def construct_and_watch(optimizer: Any, *args: Any, **kwargs: Any) -> None:
        construct(optimizer, *args, **kwargs)
        turns.expected.add(optimizer)
        if type(optimizer) not in turns.kinds:
            turns.kinds.add(type(optimizer))
            report(type(optimizer), "step", "optimizer")

    with ExitStack() as patches:
        patches.enter_context(patch.object(torch.optim.Optimizer, "__init__", construct_and_watch))
        report(torch.autograd, "backward", "backward")
        report(torch.nn.Module, "__call__", "forward")
        yield


def last_loop(tree: ast.AST) -> int | None:
    """The line of the script's last outermost loop."""
    if isinstance(tree, ast.For | ast.While):
        return tree.lineno
    return max(filter(None, map(last_loop, ast.iter_child_nodes(tree))), default=None)


@contextmanager
def after_place(place: str, tree: ast.AST, filename: str, ended: Ended) -> Iterator[None]:
    """`place` is a function, which ends a step by returning, or a line, by coming round again."""
    functions = [node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    lines = {str(node.lineno) for node in ast.walk(tree) if isinstance(node, ast.stmt)}
    if place.isdigit() and place not in lines:
        raise InputError(f"no statement starts on line {place}")
    if not place.isdigit() and place not in functions:
        hint = suggest(place, [*functions, *TORCH_EVENTS])
        raise InputError(f"the script has no function {quote(place)}; {hint}")
    visited = False

    def follow(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal visited
        if frame.f_code.co_filename != filename:
            return None
        if event == "return" and frame.f_code.co_name == place:
            ended()
        elif event == "line" and str(frame.f_lineno) == place:
            if visited:
                ended()
            visited = True
        return follow

    previous = sys.gettrace()
    sys.settrace(follow)
    try:
        yield
    finally:
        sys.settrace(previous)
