"""Who made each block: a line of the user's own code, or an operator."""

import re
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from planner.allocators.workload import history_of
from planner.core.columns import NONE, Column, column
from planner.core.history import Frame, History
from planner.core.tables import KINDS, Buffers
from planner.core.trace import Trace
from planner.formats.pytorch.profiler_trace import BACKWARD

_TORCH = re.compile(
    r"(^|-packages/)torch/|/torch/(_|nn/|optim/|autograd/|amp/|cuda/|distributed/|fx/|utils/)"
    r"|/torchinductor_[^/]*/|/c[a-z2-7]{51}\.py$|^<(frozen|eval_with_key)"
)
_LIBRARY = re.compile(
    r"(^|/)((site|dist)-packages|lib(64)?/python\d[.\d]*t?)/|[Pp]ython[\d.]*/Lib/"
    # Code that is downloaded or generated, a debugger's, and the launchers that pip installs.
    r"|\.egg/|/transformers_modules/|/unsloth_compiled_cache/|/_?pydev|/debugpy/"
    r"|/bin/(accelerate|torchrun|deepspeed|trl|tune|axolotl|pytest|ipython3?|[\w-]+-cli)$"
)
_NATIVE = re.compile(
    r"^(\?\?)?$|/include/c\+\+/"
    r"|\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|tcc|in[cl]|[sS]|asm|rs|pyx|pxi|dll|pyd|so[.\d]*)$"
)
_BACKWARD_NODE = re.compile(r"\b(\w+Backward\d*|AccumulateGrad)(::apply|_apply_functional)")

# How well a frame tells the user where a block came from.
_USELESS, _AUTOGRAD, _IN_TORCH, _IN_LIBRARY, _OWN = range(5)

_MAX_SITES = 1000
_NO_OPERATOR = "(no operator)"
_NO_FRAME, _EARLIER = -1, -2
_UNKNOWN = {_NO_FRAME: "(no Python frame)", _EARLIER: "(made before the recording)"}


class Origin(NamedTuple):
    """All that is known of who made a buffer."""

    source: str  # the user's line, or else the operator
    library: str | None = None  # the line below it, in a library other than PyTorch
    inside: str | None = None  # PyTorch's own function or operator
    module: str | None = None
    kind: str | None = None
    calls: tuple[str, ...] = ()  # the Python stack outside PyTorch, outermost first

    @property
    def line(self) -> str:
        """The innermost place outside PyTorch."""
        return self.library or self.source


class Sources(Protocol):
    """Three numberings of the buffers: by source, by origin, and by the site that repeats."""

    source_of: Column
    origin_of: Column
    site: Column

    def name(self, source: int) -> str: ...
    def origin(self, number: int) -> Origin: ...
    def is_inner_loop(self, repeated: Column, others: Column) -> bool: ...
    def spans_whole_steps(self, rows: Column) -> bool:
        """Whether the buffers of one repeat show that it is an iteration, and not a layer."""


def any_layer(module: str) -> str:
    """`layers.3.mlp` as `layers.*.mlp`."""
    return ".".join("*" if part.isdecimal() else part for part in module.split("."))


def sources_of(trace: Trace) -> Sources:
    history = history_of(trace)
    return SourceLines(history, trace.buffers) if history else Operators(trace)


def _path(frame: Frame) -> str:
    return frame.file.replace("\\", "/")


def _merit(frame: Frame) -> int:
    path = _path(frame)
    if not frame.line or _NATIVE.search(path) or "::" in frame.function:
        return _AUTOGRAD if _BACKWARD_NODE.search(frame.function) else _USELESS
    if _TORCH.search(path):
        return _IN_TORCH
    is_generated = path == "<string>" and frame.function.startswith("__")  # as by a dataclass
    return _IN_LIBRARY if is_generated or _LIBRARY.search(path) else _OWN


def _describe(frame: Frame) -> str:
    if _merit(frame) == _AUTOGRAD and (node := _BACKWARD_NODE.search(frame.function)):
        return BACKWARD + node[1]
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
        earlier = (stack == NONE) & (buffers.start == 0)
        self.source_of = np.where(earlier, _EARLIER, self._of_stack[stack])
        self.origin_of = np.where(earlier, _EARLIER, stack)
        self.site = stack if len(stacks) else np.unique(buffers.size, return_inverse=True)[1]

    @cached_property
    def _described(self) -> list[str]:
        return list(map(_describe, self._history.frames))

    def name(self, source: int) -> str:
        return _UNKNOWN.get(source) or self._described[source]

    def name_of_stack(self, stack: int) -> str:
        return self.name(int(self._of_stack[stack]))

    def origin(self, number: int) -> Origin:
        if number < 0 or self._of_stack[number] < 0:
            return Origin(_UNKNOWN[min(number, _NO_FRAME)])
        frames = self._history.stacks[number]
        inner = frames[: (frames == self._of_stack[number]).argmax()]

        def innermost(*merits: int) -> str | None:
            found = (row for merit in merits for row in inner[self._merit[inner] == merit])
            return next((self._described[row] for row in found), None)

        told = frames[self._merit[frames] >= _IN_LIBRARY][::-1].tolist()
        return Origin(
            self.name_of_stack(number),
            library=innermost(_IN_LIBRARY),
            inside=innermost(_IN_TORCH, _AUTOGRAD),
            calls=tuple(self._described[row] for row in told),
        )

    def spans_whole_steps(self, rows: Column) -> bool:
        """The layers of a model are all reached through one call into PyTorch."""
        stacks = np.unique(self._history.allocations.stack[rows])[:_MAX_SITES]
        return len({self._outermost_call(stack) for stack in stacks.tolist()}) > 1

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
    """For a trace without stacks: what its operators, or a profiler's, say of each buffer."""

    def __init__(self, trace: Trace) -> None:
        self._origins, maker = _makers_by_operator(trace) if trace.ops else _makers_by_meta(trace)
        self.origin_of = maker * len(KINDS) + trace.buffers.kind
        numbers: dict[str, int] = {}
        named = column([numbers.setdefault(each.source, len(numbers)) for each in self._origins])
        self._names, self.source_of = list(numbers), named[maker]
        # One step of a program has no iterations, though its layers repeat.
        sizes = np.unique(trace.buffers.size, return_inverse=True)[1]
        sites = np.unique(sizes * len(self._origins) + maker, return_inverse=True)[1]
        self.site = np.full(len(maker), NONE) if trace.ops else sites

    def name(self, source: int) -> str:
        return self._names[source]

    def origin(self, number: int) -> Origin:
        maker, kind = divmod(number, len(KINDS))
        return self._origins[maker]._replace(kind=KINDS[kind])

    def is_inner_loop(self, repeated: Column, others: Column) -> bool:
        return False

    def spans_whole_steps(self, rows: Column) -> bool:
        """A training step has a forward and a backward pass."""
        names = [self._names[source] for source in np.unique(self.source_of[rows]).tolist()]
        return {name.startswith(BACKWARD) for name in names if name != _NO_OPERATOR} == {
            True,
            False,
        }


def _makers_by_operator(trace: Trace) -> tuple[list[Origin], Column]:
    """A weight has no maker, so it counts for the first module that reads it."""
    ops, numbers = trace.ops, {Origin(_NO_OPERATOR): 0}
    made, read = [], []
    for op, name in enumerate(ops.names):
        name, line, module = name or "(unnamed)", ops.line.get(op), ops.module.get(op) or None
        origin = Origin(line or name, inside=name if line else None, module=module)
        made.append(numbers.setdefault(origin, len(numbers)))
        read.append(numbers.setdefault(Origin(_NO_OPERATOR, module=module), len(numbers)))
    readers = ops.inputs.owners()
    in_module = column(read)[readers] != 0
    first_reader = np.full(len(trace.buffers), len(ops))
    np.minimum.at(first_reader, trace.storage[ops.inputs.values[in_module]], readers[in_module])
    of_source = column([*read, 0])[first_reader]
    return list(numbers), np.where(trace.producer == NONE, of_source, column(made)[trace.producer])


def _makers_by_meta(trace: Trace) -> tuple[list[Origin], Column]:
    buffers, numbers = trace.buffers, {_NO_OPERATOR: 0}
    maker = np.zeros(len(buffers), np.int64)
    if trace.source.get("recorder") == "torch.profiler" and trace.source.get("partial"):
        maker[buffers.start == 0] = numbers.setdefault(_UNKNOWN[_EARLIER], 1)
    for row, meta in buffers.meta.items():
        if isinstance(meta, dict) and isinstance(name := meta.get("operator"), str):
            maker[row] = numbers.setdefault(name, len(numbers))
    return list(map(Origin, numbers)), maker
