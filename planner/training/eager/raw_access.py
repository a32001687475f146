"""Noticing Python code that reaches a tensor's bytes without running an operator."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch

from planner.pytorch_internals import running
from planner.pytorch_internals.running import Memory
from planner.recording.pytorch.shared_context import SharedContext

Notice = Callable[[Memory, str, bool], None]  # the method's name, and whether it lets code write

_READS = ("tolist", "__repr__")
# These run an operator, except inside `torch.tensor([x, y])`, which hides operators from us.
_CONVERSIONS = ("__float__", "__int__", "__index__", "__complex__", "__bool__")

_notices: list[Notice] = []


def _watched(owner: type, name: str) -> Callable[..., Any]:
    original = getattr(owner, name)
    may_write = name not in (*_READS, *_CONVERSIONS)

    @wraps(original)
    def method(subject: Any, *args: Any, **kwargs: Any) -> Any:
        is_raw = name not in _CONVERSIONS or running.operators_are_hidden()
        if is_raw and (owner is Memory or running.has_storage(subject)):
            memory = subject if owner is Memory else subject.untyped_storage()
            for notice in tuple(_notices):
                notice(memory, name, may_write)
        return original(subject, *args, **kwargs)

    return method


@contextmanager
def _patched() -> Iterator[None]:
    """A TorchFunctionMode would see these too, but it turns off PyTorch's fused fast paths."""
    watched = {
        torch.Tensor: (*running.TENSOR_EXPORTS, *_READS, *_CONVERSIONS),
        Memory: running.STORAGE_EXPORTS,
    }
    with ExitStack() as stack:
        for owner, names in watched.items():
            methods: dict[str, Any] = {n: _watched(owner, n) for n in names if hasattr(owner, n)}
            stack.enter_context(patch.multiple(owner, **methods))
        yield


_WATCHING = SharedContext(_patched)


@contextmanager
def watching_raw_access(notice: Notice) -> Iterator[None]:
    _notices.append(notice)
    try:
        with _WATCHING:
            yield
    finally:
        _notices.remove(notice)
