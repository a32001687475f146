"""Choosing a plan by the memory that the process will really hold.

That is the arena, which is held throughout, and the peak of whatever stays with PyTorch's
allocator: the caller's tensors, the step's results, and the temporaries inside kernels.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.core.budget import Budget
from planner.core.columns import NONE, Column
from planner.core.errors import BudgetError
from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.core.units import format_bytes
from planner.execution.memory_use import GAPS, MemoryUse
from planner.execution.pytorch.dataflow import Dataflow
from planner.recording.pytorch.call_log import Storage
from planner.strategies.solving import solve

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


def _workspaces(flow: Dataflow, schedule: Iterable[int]) -> list[Span]:
    actions = map(flow.actions.__getitem__, schedule)
    return [
        Span(step, step + 1, flow.rounded(action.trial.workspace), "workspace")
        for step, action in enumerate(actions)
        if action.trial.workspace and flow.runs_here(action)
    ]


def _plain_span(flow: Dataflow, storage: Storage) -> Span:
    return Span(*flow.lifetime(storage), flow.rounded(storage.size), storage.kind)


def plain_use(flow: Dataflow) -> Counter[str]:
    """The step's memory as it was rehearsed, by kind, at its peak."""
    spans = {s: _plain_span(flow, s) for s in flow.storages}
    for index, action in enumerate(flow.actions):
        # Autograd sums gradients in place, but not while it is being watched.
        if action.call.operator.name == "add" and action.call.outputs[0].storage.kind == "gradient":
            for storage in flow.reads[index]:
                if spans[storage].end == index + 1:
                    spans[storage] = spans[storage]._replace(end=index)
                    break
    steps = len(flow.actions)
    return _kinds_at_peak([*spans.values(), *_workspaces(flow, range(steps))], steps)


class Step(NamedTuple):
    """Copies are the plan's placements, by index."""

    action: int
    is_repeat: bool
    reads: dict[Storage, int]
    makes: dict[Storage, int]
    takes_over: dict[int, int]  # a new copy, and the ending one whose bytes it may have
    releases: list[int]


class Layout:
    """A plan, with the arena cut at `height`. Copies that reach above it are allocated singly."""

    def __init__(self, flow: Dataflow, trace: Trace, plan: Plan) -> None:
        self.flow, self.trace, self.plan = flow, trace, plan
        self._planned = flow.is_planned[plan.buffer]
        self._size = flow.trace.buffers.size[plan.buffer]
        self._top = plan.offset + self._size
        self.height = int(self._top[self._planned].max(initial=0))
        self.steps = self._follow()
        pairs = [pair for step in self.steps for pair in step.takes_over.items()]
        self._heir, self._spent = np.array(pairs, np.int64).reshape(-1, 2).T
        self._is_copied = np.zeros(len(self._size), bool)  # made by a kernel, then moved
        for step in self.steps:
            if not flow.actions[step.action].trial.direct:
                created = flow.actions[step.action].call.created
                self._is_copied[[step.makes[s] for s in created if s in step.makes]] = True
        self._unplanned = self._unplanned_spans()
        self._unplanned_load = _load_of(self._unplanned, len(self.steps))

    def in_arena(self) -> NDArray[np.bool_]:
        return self._planned & (self._top <= self.height)

    def outside_bytes(self) -> int:
        _, start, end, size = self._outside()
        return int((self._unplanned_load + _load(start, end, size, len(self.steps))).max())

    def cut_to(self, limit: int) -> bool:
        """Lower the arena until all the memory is within the limit; to nothing if it never is."""
        tops = np.unique(self._top[self._planned])[::-1]
        for height in [*tops[:: len(tops) // _HEIGHTS_TRIED + 1].tolist(), 0]:
            self.height = height
            if height + self.outside_bytes() <= limit:
                return True
        return False

    def use(self, before: Counter[str]) -> MemoryUse:
        plan, steps, inside = self.plan, len(self.steps), self.in_arena()
        kinds = {copy: storage.kind for step in self.steps for storage, copy in step.makes.items()}
        end = self._ends(inside[self._heir] & (plan.offset[self._heir] == plan.offset[self._spent]))
        held = [
            Span(int(plan.start[copy]), int(end[copy]), int(self._size[copy]), kinds[copy])
            for copy in np.flatnonzero(inside).tolist()
        ]
        outside = [
            Span(start, end, size, "workspace" if inside[copy] else kinds[copy])
            for copy, start, end, size in np.array(self._outside()).T.tolist()
        ]
        after = _kinds_at_peak(held, steps)
        after[GAPS] = self.height - after.total()
        after += _kinds_at_peak(self._unplanned + outside, steps)
        repeats = steps - len(self.flow.actions)
        return MemoryUse(dict(+before), dict(after), self.height, repeats)

    def _ends(self, shared: NDArray[np.bool_]) -> Column:
        end = self.plan.end.copy()
        end[self._spent[shared]] -= 1
        return end

    def _outside(self) -> tuple[Column, Column, Column, Column]:
        """The copies that take memory outside the arena, and their start, end and size there."""
        inside, start = self.in_arena(), self.plan.start
        end = np.where(inside, start + 1, self._ends(~inside[self._heir] & ~inside[self._spent]))
        copies = np.flatnonzero(self._planned & (~inside | self._is_copied))
        return copies, start[copies], end[copies], self._size[copies]

    def _unplanned_spans(self) -> list[Span]:
        flow = self.flow
        # An action's repeats come just before the next first run, after the step's own frees.
        after = [0, *(at + 1 for at, step in enumerate(self.steps) if not step.is_repeat)]
        spans = _workspaces(flow, (step.action for step in self.steps))
        needed_until: dict[Storage, int] = {}
        for at, step in enumerate(self.steps):
            if step.is_repeat:
                call = flow.actions[step.action].call
                needed_until.update((operand.storage, at + 1) for operand in call.inputs)
                discarded = (s for s in call.created if s not in flow.planned)
                spans += [Span(at, at + 1, flow.rounded(s.size), "workspace") for s in discarded]
        for storage in flow.storages:
            if storage not in flow.planned:
                span = _plain_span(flow, storage)
                start = 0 if storage.born is None else after[span.start + 1] - 1
                end = max(after[span.end], needed_until.get(storage, 0))
                spans.append(span._replace(start=start, end=end))
        return spans

    def _follow(self) -> list[Step]:
        plan, flow = self.plan, self.flow
        rows, ends = plan.buffer.tolist(), plan.end.tolist()
        overwrites = flow.trace.buffers.overwrites.tolist()
        starting: dict[tuple[int, int], int] = {}
        ending: dict[int, list[int]] = defaultdict(list)
        for copy in np.flatnonzero(self._planned).tolist():
            starting[int(plan.start[copy]), rows[copy]] = copy
            ending[ends[copy] - 1].append(copy)

        steps: list[Step] = []
        held: dict[int, list[int]] = defaultdict(list)
        first_runs = 0
        for at, action in enumerate(plan.schedule.tolist()):
            reads = {storage: held[row][-1] for storage, row in flow.reads[action].items()}
            makes = {storage: starting[at, row] for storage, row in flow.makes[action].items()}
            takes_over = {}
            for copy in makes.values():
                target = overwrites[rows[copy]]
                if target != NONE and ends[held[target][-1]] == at + 1:
                    takes_over[copy] = held[target][-1]
                held[rows[copy]].append(copy)
            for copy in ending[at]:
                held[rows[copy]].remove(copy)
            steps.append(Step(action, action < first_runs, reads, makes, takes_over, ending[at]))
            first_runs = max(first_runs, action + 1)
        return steps


def lay_out(
    flow: Dataflow, strategy: str, budget: Budget | None, at_least: int
) -> tuple[Layout, MemoryUse]:
    before = plain_use(flow)
    arena_trace = flow.arena_trace()
    if budget is None:
        layout = Layout(flow, arena_trace, solve(arena_trace, strategy))
        layout.cut_to(before.total())
        return layout, layout.use(before)

    limit = max(budget.bytes_of(before.total()), at_least)
    room = limit - _most_outside(flow)
    if room > 0:
        try:
            layout = Layout(flow, arena_trace, solve(arena_trace, strategy, room))
            if layout.cut_to(limit):
                return layout, layout.use(before)
        except BudgetError:
            pass
    # The arena does not fit beside the peak of the rest, but the two need not peak together.
    layout = Layout(flow, flow.trace, solve(flow.trace, strategy, limit, budget_on="live"))
    if not layout.cut_to(limit):
        excess = format_bytes(layout.outside_bytes() - limit)
        raise BudgetError(f"{strategy} on {flow.trace.name}: {excess} over the budget")
    return layout, layout.use(before)


def _most_outside(flow: Dataflow) -> int:
    """A bound for any schedule, if every planned buffer is in the arena."""
    spans = [_plain_span(flow, s) for s in flow.storages if s not in flow.planned]
    temporaries = [0]
    for action in filter(flow.runs_here, flow.actions):
        created = [flow.rounded(s.size) for s in action.call.created if s in flow.planned]
        temporaries.append(
            flow.rounded(action.trial.workspace) + (0 if action.trial.direct else sum(created))
        )
    # A repeat may keep a small tensor for longer than the plain step did.
    steps, small = len(flow.actions), flow.rounded(flow.small)
    spans = [span._replace(end=steps) if span.size <= small else span for span in spans]
    return int(_load_of(spans, steps).max()) + max(temporaries)
