"""The memory that the process really holds under a plan.

That is the arena, which is held throughout, and the peak of whatever stays with PyTorch's
allocator. Only an operator that can write straight into the arena gets a place there.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.core.columns import Column
from planner.core.plan import Plan
from planner.training.eager.lowering.copies import follow
from planner.training.eager.lowering.step_trace import StepTrace
from planner.training.eager.memory_use import GAPS, MemoryUse

_HEIGHTS_TRIED = 256


class Span(NamedTuple):
    start: int
    end: int
    size: int
    kind: str


def _load(start: Column, end: Column, size: Column, steps: int) -> Column:
    change = np.zeros(steps + 1, np.int64)
    np.add.at(change, start, size)
    np.add.at(change, end, -size)
    return np.cumsum(change[:-1])


def _load_of(spans: list[Span], steps: int) -> Column:
    start, end, size = np.array([span[:3] for span in spans], np.int64).reshape(-1, 3).T
    return _load(start, end, size, steps)


def _kinds_at_peak(spans: list[Span], steps: int) -> Counter[str]:
    peak = _load_of(spans, steps).argmax()
    sizes: Counter[str] = Counter()
    for span in spans:
        sizes[span.kind] += span.size if span.start <= peak < span.end else 0
    return sizes


def _workspaces(step_trace: StepTrace, schedule: list[int | None]) -> list[Span]:
    return [Span(0, len(schedule), step_trace.library_bytes, "workspace")] + [
        Span(at, at + 1, step_trace.workspace(step_trace.actions[index]), "workspace")
        for at, index in enumerate(schedule)
        if index is not None
    ]


def _plain_span(step_trace: StepTrace, number: int) -> Span:
    storage = step_trace.storages[number]
    return Span(*step_trace.lifetime(number), step_trace.rounded(storage.size), storage.kind)


def plain_use(step_trace: StepTrace) -> Counter[str]:
    """The step's memory without a plan, by kind, at its peak."""
    spans, count = {n: _plain_span(step_trace, n) for n in step_trace.here}, len(step_trace.actions)
    for index in range(count):
        if (spent := step_trace.summed_into(index)) is not None:
            spans[spent] = spans[spent]._replace(end=index)
    return _kinds_at_peak([*spans.values(), *_workspaces(step_trace, [*range(count)])], count)


class Layout:
    """A plan, with the arena cut at `height`. Copies that reach above it are allocated singly."""

    def __init__(self, step_trace: StepTrace, plan: Plan) -> None:
        self.step_trace, self.plan, self.steps = step_trace, plan, follow(step_trace, plan)
        self._size = step_trace.trace.buffers.size[plan.buffer]
        self._top, self._end = plan.offset + self._size, plan.end.copy()
        self._kinds: dict[int, str] = {}  # of each copy of a planned storage
        self._has_out_variant = np.zeros(len(self._size), bool)
        for step in self.steps:
            for number, copy in step.makes.items():
                assert step.action is not None
                self._kinds[copy] = step_trace.storages[number].kind
                action = step_trace.actions[step.action]
                self._has_out_variant[copy] = number in action.created and bool(
                    action.probe.out_variant
                )
            for copy, old in step.takes_over.items():
                self._has_out_variant[copy] = self._has_out_variant[old]
                self._end[old] -= 1
        self._planned = np.zeros(len(self._size), bool)
        self._planned[list(self._kinds)] = True
        self.height = int(self._top[self._has_out_variant].max(initial=0))
        self.source_spans = self._source_spans()
        self._unplanned = [*self.source_spans.values(), *self._temporaries()]
        self._unplanned_load = _load_of(self._unplanned, len(self.steps))

    def in_arena(self, height: int) -> NDArray[np.bool_]:
        return self._has_out_variant & (self._top <= height)

    def total_bytes(self) -> int:
        outside = self._planned & ~self.in_arena(self.height)
        spans = self.plan.start[outside], self._end[outside], self._size[outside]
        return self.height + int((self._unplanned_load + _load(*spans, len(self.steps))).max())

    def cut_to(self, limit: int) -> bool:
        """Lower the arena until all the memory is within the limit; to nothing if it never is."""
        tops = np.unique(self._top[self._has_out_variant])[::-1]
        for height in [*tops[:: len(tops) // _HEIGHTS_TRIED + 1].tolist(), 0]:
            self.height = height
            if self.total_bytes() <= limit:
                return True
        return False

    def use(self, before: Counter[str], height: int) -> MemoryUse:
        inside, spans = self.in_arena(height), dict[bool, list[Span]]({True: [], False: []})
        for copy, kind in self._kinds.items():
            start, end, size = self.plan.start[copy], self._end[copy], self._size[copy]
            spans[bool(inside[copy])].append(Span(int(start), int(end), int(size), kind))
        after = _kinds_at_peak(spans[True], len(self.steps))
        after[GAPS] = height - after.total()
        after += _kinds_at_peak(self._unplanned + spans[False], len(self.steps))
        repeats = sum(step.is_repeat and bool(step.makes) for step in self.steps)
        return MemoryUse(dict(+before), dict(after), height, repeats)

    def _temporaries(self) -> list[Span]:
        """Workspaces, and what a repeat needs in place of the sources that its first run wrote."""
        step_trace = self.step_trace
        spans = _workspaces(step_trace, [step.action for step in self.steps])
        for at, step in enumerate(self.steps):
            if step.is_repeat and step.action is not None:
                action = step_trace.actions[step.action]
                spans += [
                    Span(at, at + 1, _plain_span(step_trace, number).size, "workspace")
                    for number in (*action.created, *action.written)
                    if number not in step_trace.planned
                ]
        return spans

    def _source_spans(self) -> dict[int, Span]:
        """Of the unplanned storages. Those on another device have no size."""
        step_trace, steps = self.step_trace, len(self.steps)
        first_run: list[int] = []
        needed_until: dict[int, int] = {}
        for at, step in enumerate(self.steps):
            if step.action is not None:
                first_run += [] if step.is_repeat else [at]
                inputs = step_trace.actions[step.action].inputs
                needed_until.update((use.storage, at + 1) for use in inputs)
        spans = {}
        for number, storage in enumerate(step_trace.storages):
            if number not in step_trace.planned:
                span = _plain_span(step_trace, number)
                start = 0 if storage.born is None else first_run[span.start]
                end = max(first_run[span.end - 1] + 1, needed_until.get(number, 0))
                if step_trace.held_until(number) >= len(step_trace.actions):
                    end = steps
                size = span.size * (storage.device == step_trace.device)
                spans[number] = Span(start, end, size, storage.kind)
        return spans
