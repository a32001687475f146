"""Who made each block: a line of the user's own code, or an operator."""

import re
from typing import Protocol

import numpy as np

from planner.core.columns import NONE, Column, column
from planner.core.history import Frame, History
from planner.core.tables import KINDS, Buffers
from planner.core.trace import Trace

_TORCH = re.compile(
    r"(^|-packages/)torch/|/torch/(_|nn/|optim/|autograd/|amp/|cuda/|distributed/|fx/|utils/)"
    r"|/torchinductor_[^/]*/|^<(frozen|eval_with_key)"
)
_LIBRARY = re.compile(
    r"(^|/)((site|dist)-packages|lib(64)?/python\d[.\d]*t?)/|[Pp]ython[\d.]*/Lib/"
)
_NATIVE = re.compile(r"^(\?\?)?$|\.(c|cc|cpp|cu|h|hpp|so[.\d]*)$")
_BACKWARD_NODE = re.compile(r"\b(\w+Backward\d*|AccumulateGrad)(::apply|_apply_functional)")

# How well a frame tells the user where a block came from.
_USELESS, _AUTOGRAD, _IN_TORCH, _IN_LIBRARY, _OWN = range(5)

_MAX_SITES = 1000
_NO_FRAME, _EARLIER = -1, -2
_UNKNOWN = {_NO_FRAME: "(no Python frame)", _EARLIER: "(made before the recording)"}


class Sources(Protocol):
    """Sources are numbered. `site` is a finer numbering, by which iterations are recognised."""

    of_request: Column
    site: Column

    def name(self, source: int) -> str: ...
    def kind(self, source: int) -> str | None: ...
    def inside(self, site: int) -> str | None: ...
    def is_inner_loop(self, repeated: Column, others: Column) -> bool: ...


def _path(frame: Frame) -> str:
    return frame.file.replace("\\", "/")


def _merit(frame: Frame) -> int:
    path = _path(frame)
    if not frame.line or _NATIVE.search(path):
        return _AUTOGRAD if _BACKWARD_NODE.search(frame.function) else _USELESS
    if _TORCH.search(path):
        return _IN_TORCH
    return _IN_LIBRARY if _LIBRARY.search(path) else _OWN


def _describe(frame: Frame) -> str:
    if _merit(frame) == _AUTOGRAD and (node := _BACKWARD_NODE.search(frame.function)):
        return f"backward pass: {node[1]}"
    return f"{re.sub(r'.*-packages/', '', _path(frame))}:{frame.line} ({frame.function})"


class SourceLines:
    """The innermost of each stack's most telling frames. A source is a row of the frames."""

    def __init__(self, history: History, buffers: Buffers) -> None:
        self._history = history
        self._merit = column([_merit(frame) for frame in history.frames])
        stacks = history.stacks
        merit, positions = self._merit[stacks.values], len(stacks.values)
        score = np.zeros(len(stacks) + 1, np.int64)  # the last is for blocks without a stack
        np.maximum.at(score, stacks.owners(), (merit + 1) * positions - np.arange(positions))
        chosen = np.append(stacks.values, NONE)[-score % max(positions, 1)]
        self._of_stack = np.where(score > positions, chosen, _NO_FRAME)
        stack = history.allocations.stack
        self.of_request = self._of_stack[stack]
        self.of_request[(stack == NONE) & (buffers.start == 0)] = _EARLIER
        self.site = stack if len(stacks) else np.unique(buffers.size, return_inverse=True)[1]

    def name(self, source: int) -> str:
        return _UNKNOWN.get(source) or _describe(self._history.frames[source])

    def name_of_stack(self, stack: int) -> str:
        return self.name(int(self._of_stack[stack]))

    def kind(self, source: int) -> None:
        return None

    def inside(self, site: int) -> str | None:
        """The innermost Python frame below the user's line, in another library if there is one."""
        if site == NONE or not len(self._history.stacks):
            return None
        frames = self._history.stacks[site]
        inner = frames[: (frames == self._of_stack[site]).argmax()]
        if not len(inner) or self._merit[inner].max() == _USELESS:
            return None
        return _describe(self._history.frames[inner[self._merit[inner].argmax()]])

    def is_inner_loop(self, repeated: Column, others: Column) -> bool:
        """Whether these sites repeat over layers or parameters, within one call into PyTorch."""
        if not (self._merit >= _IN_TORCH).any():
            return False
        calls = {self._outermost_call(site) for site in repeated[:_MAX_SITES].tolist()}
        if len(calls) != 1:
            return False
        [call] = calls
        if not call:  # the backward pass has a thread of its own
            return True
        if self._merit[call[-1]] != _IN_TORCH:
            return False
        if "/optim/" in _path(self._history.frames[call[-1]]):
            return True
        return any(self._outermost_call(site) == call for site in others[:_MAX_SITES].tolist())

    def _outermost_call(self, site: int) -> tuple[int, ...]:
        """The Python frames from the outermost to the first that is PyTorch's."""
        frames = self._history.stacks[site][::-1] if site != NONE else column([])
        frames = frames[self._merit[frames] >= _IN_TORCH]
        in_torch = np.append(self._merit[frames] == _IN_TORCH, True)
        return tuple(frames[: in_torch.argmax() + 1].tolist())


class Operators:
    """For a trace without stacks: each pair of an operator's name and a kind is a source."""

    def __init__(self, trace: Trace, buffer: Column) -> None:
        numbers: dict[str, int] = {"(no operator)": 0}
        of_op = [numbers.setdefault(name or "(unnamed)", len(numbers)) for name in trace.ops.names]
        self._names = list(numbers)
        name = column([*of_op, 0])[trace.producer[buffer]]
        self.of_request = name * len(KINDS) + trace.buffers.kind[buffer]
        # One step of a program has no iterations, though its layers repeat.
        sizes = np.unique(trace.buffers.size[buffer], return_inverse=True)[1]
        self.site = np.full(len(buffer), NONE) if trace.ops else sizes

    def name(self, source: int) -> str:
        return self._names[source // len(KINDS)]

    def kind(self, source: int) -> str:
        return KINDS[source % len(KINDS)]

    def inside(self, site: int) -> None:
        return None

    def is_inner_loop(self, repeated: Column, others: Column) -> bool:
        return False
