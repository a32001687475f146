"""What a recorded step would hold and repeat under `torch.utils.checkpoint`, non-reentrant.

A checkpointed call drops what it would save for the backward pass, and holds its inputs instead.
When the backward pass first needs a saved tensor, the call runs again until it has remade the last
of them. The inputs are held until the last of them has been used.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planner.core.columns import NONE, Column
from planner.core.errors import InputError, quote, suggest
from planner.core.lifetimes import Lifetimes
from planner.core.tables import KINDS
from planner.core.trace import Trace
from planner.passes.baseline import as_recorded
from planner.passes.module_calls import ModuleCalls, ancestry

_PARAMETER, _PARAMETER_GRADIENT = KINDS.index("parameter"), KINDS.index("parameter-gradient")
_HOST_GENERATOR_BYTES = 5056  # its state, which each call saves, and each repeat once more


class Prediction(NamedTuple):
    modules: tuple[str, ...]
    peak_bytes: int  # live bytes, as the trace's `live_bytes` counts them
    recompute_cost: int
    recompute_overhead: float


@dataclass(frozen=True)
class Segment:
    """One call of a module. Allocations are the blocks of the recorded lifetimes, by index."""

    forward: range
    repeated: range
    backward: list[int]  # the operators that read what the call saved
    inputs: list[int]  # the computed allocations that it is given
    remade: dict[int, int]  # each saved allocation, and when its second copy is freed
    dropped: dict[int, int]  # each saved allocation, and when its first copy is freed
    repeat_bytes: int  # the most that the second run holds
    cost: int


def _load(start: Column, end: Column, size: Column, steps: int) -> Column:
    change = np.zeros(steps + 2, np.int64)
    np.add.at(change, start, size)
    np.add.at(change, end, -size)
    return np.cumsum(change)[:steps]


class Checkpointing:
    """Predictions for one trace. Build it once to ask about many sets of modules."""

    def __init__(self, trace: Trace) -> None:
        if not (trace.ops.module and "backward" in trace.ops.phase.values()):
            raise InputError(
                f"{quote(trace.name)} does not say which module and pass each operator belongs "
                "to: record a training step of an nn.Module with `planner record` or a Tape"
            )
        self.trace, self.calls = trace, ModuleCalls(trace)
        self.random_state_bytes = _HOST_GENERATOR_BYTES if trace.device == "cpu" else 0
        lifetimes = Lifetimes(trace, 1, as_recorded=True)
        self.recorded = lifetimes.blocks
        allocation = np.full(len(trace.buffers), NONE)
        allocation[lifetimes.buffer] = lifetimes.block
        self.allocation: list[int] = allocation[trace.storage].tolist()  # for each buffer
        self._is_computed = (trace.producer[trace.storage] != NONE).tolist()
        self._start, self._end = self.recorded.start.tolist(), self.recorded.end.tolist()
        self._inputs, self._outputs = list(trace.ops.inputs), list(trace.ops.outputs)
        self._saves = list(trace.ops.saves)
        self._readers: dict[int, list[int]] = {}
        for op, rows in enumerate(self._inputs):
            for read in self._computed(rows):
                self._readers.setdefault(read, []).append(op)
        self._last_write = dict.fromkeys(range(len(self._start)), 0)
        for block, start in zip(lifetimes.block.tolist(), lifetimes.start.tolist(), strict=True):
            self._last_write[block] = max(self._last_write[block], start)
        self._segments: dict[str, list[Segment] | None] = {}

    def segments(self, module: str) -> list[Segment] | None:
        """None if PyTorch could not run the module a second time."""
        if module not in self._segments:
            calls = self.calls.forward[module]
            readers = self._backward_readers(module, calls)
            found = [self._segment(*pair) for pair in zip(calls, readers, strict=True) if pair[1]]
            self._segments[module] = found if all(map(self._can_repeat, found)) else None
        return self._segments[module]

    def chosen(self, modules: Iterable[str]) -> list[Segment]:
        """The segments of these modules, in the order that they are repeated."""
        names, found = set(modules), []
        for name in sorted(names):
            if name not in self.calls.forward:
                hint = suggest(name, self.calls.forward)
                raise InputError(f"no module named {quote(name)} was called; {hint}")
            if outer := names.intersection(ancestry(name)) - {name}:
                raise InputError(f"{quote(name)} is inside {quote(outer.pop())}: name only one")
            if (segments := self.segments(name)) is None:
                raise InputError(
                    f"{quote(name)} cannot be checkpointed: it communicates, or one of its "
                    "inputs is changed in place"
                )
            found += segments
        return sorted(found, key=lambda segment: segment.backward[0])

    def blocks(self) -> list[str]:
        return [name for name in self.calls.blocks() if self.segments(name) is not None]

    def ends(self, segments: list[Segment]) -> Column:
        """When each recorded allocation is freed, once these segments are checkpointed."""
        end = self.recorded.end.copy()
        for segment in segments:
            end[list(segment.dropped)] = list(segment.dropped.values())
        for segment in segments:
            end[segment.inputs] = np.maximum(end[segment.inputs], segment.backward[-1] + 1)
        return end

    def load(self, modules: Iterable[str]) -> Column:
        """Live bytes at each recorded operator, or in the repeat just before it if that is more."""
        segments, steps = self.chosen(modules), len(self.trace.ops)
        start, size, end = self.recorded.start, self.recorded.size, self.ends(segments)
        copies = [(s.backward[0], *pair) for s in segments for pair in s.remade.items()]
        made, of, freed = np.array(copies, np.int64).reshape(-1, 3).T
        start, end, size = np.r_[start, made], np.r_[end, freed], np.r_[size, size[of]]
        load, between = _load(start, end, size, steps), _load(start + 1, end, size, steps)
        for segment in segments:
            at = segment.backward[0]
            repeating = between[at] + segment.repeat_bytes + self.random_state_bytes
            load[at] = max(load[at], repeating)
        for segment in segments:
            load[segment.forward.start : segment.backward[-1] + 1] += self.random_state_bytes
        return load + self.trace.external_bytes(1)

    def predict(self, modules: Iterable[str]) -> Prediction:
        names = tuple(sorted(set(modules), key=self._first_call))
        cost = sum(segment.cost for segment in self.chosen(names))
        overhead = cost / max(as_recorded(self.trace).cost, 1)
        return Prediction(names, int(self.load(names).max()), cost, overhead)

    def _first_call(self, module: str) -> int:
        return self.calls.forward.get(module, [range(0)])[0].start

    def _computed(self, rows: Iterable[int]) -> list[int]:
        return list(dict.fromkeys(self.allocation[row] for row in rows if self._is_computed[row]))

    def _backward_readers(self, module: str, calls: list[range]) -> list[list[int]]:
        """For each call, its backward operators that read anything but gradients."""
        readers: list[list[int]] = [[] for _ in calls]
        call_at = {op: index for index, call in enumerate(calls) for op in call}
        waiting: list[int] = []  # they read weights, which do not tell the calls apart
        owner = 0
        for op in filter(self._reads_saved, self.calls.backward[module]):
            waiting.append(op)
            if (found := self._call_of(op, call_at)) is not None:
                owner = found
                readers[owner] += waiting
                waiting = []
        readers[owner] += waiting
        return [
            [op for op in found if op >= call.stop]
            for found, call in zip(readers, calls, strict=True)
        ]

    def _reads_saved(self, op: int) -> bool:
        trace = self.trace
        return any(
            trace.ops.phase.get(self._start[self.allocation[row]]) == "forward"
            if self._is_computed[row]
            else trace.buffers.kind[trace.storage[row]] != _PARAMETER_GRADIENT
            for row in self._inputs[op]
        )

    def _call_of(self, op: int, call_at: dict[int, int]) -> int | None:
        """The one call in which the operator's own module used a tensor that it reads."""
        module = self.trace.ops.module
        for read in self._computed(self._inputs[op]):
            users = (self._start[read], *self._readers[read])
            found = {call_at[at] for at in users if at in call_at and module[at] == module[op]}
            if len(found) == 1:
                return found.pop()
        return None

    def _segment(self, call: range, backward: list[int]) -> Segment:
        used = [row for op in backward for row in self._inputs[op]]
        saved = [row for op in call for row in self._saves[op]] + used
        own = [made for made in self._computed(saved) if self._start[made] in call]
        # An operator saves its inputs before it runs, so the last to save may not run again.
        makers = [int(self.trace.producer[self.trace.storage[row]]) for row in saved]
        stop = max(
            [call.start]
            + [op for op in call if self._saves[op]]
            + [op + 1 for op in makers if op in call]
        )
        repeated = range(call.start, stop)
        read = self._computed(row for op in call for row in self._inputs[op])
        inputs = [given for given in read if self._start[given] < call.start]

        remade, dropped, inside = {}, {}, set(backward)
        last_used = self._end_of_backward(backward)
        for made in own:
            readers = self._readers.get(made, [])
            if self._end[made] > last_used:  # the program itself holds on to the first copy
                remade[made] = max((op for op in readers if op in inside), default=backward[0]) + 1
                continue
            remade[made] = max(self._end[made], backward[0] + 1)
            others = (op + 1 for op in readers if op not in inside)
            dropped[made] = max(call.stop, self._end_of_cache(made), *others)
        cost = int(self.trace.ops.cost[repeated.start : repeated.stop].sum())
        peak = self._repeat_bytes(repeated, remade)
        return Segment(call, repeated, backward, inputs, remade, dropped, peak, cost)

    def _end_of_backward(self, backward: list[int]) -> int:
        """A node frees what it saved only after the operators that follow its last read."""
        ops, end = self.trace.ops, backward[-1] + 1
        module = ops.module[backward[-1]]
        while ops.phase.get(end) == "backward" and ops.module.get(end, module) == module:
            end += 1
        return end

    def _end_of_cache(self, made: int) -> int:
        """Autocast keeps its casts of the trained weights until the forward pass ends."""
        time, buffers = int(self._start[made]), self.trace.buffers
        if not self.trace.ops.names[time].endswith("_to_copy"):
            return 0
        weight = self.trace.storage[self._inputs[time][0]]
        if buffers.kind[weight] != _PARAMETER or not buffers.requires_grad[weight]:
            return 0
        while self.trace.ops.phase.get(time) == "forward":
            time += 1
        return time

    def _repeat_bytes(self, repeated: range, saved: dict[int, int]) -> int:
        outputs = self._computed(row for op in repeated for row in self._outputs[op])
        made = [output for output in outputs if self._start[output] in repeated]
        end = [repeated.stop if m in saved else min(self._end[m], repeated.stop) for m in made]
        start, size = self.recorded.start[made], self.recorded.size[made]
        first = repeated.start
        load = _load(start - first, np.array(end, np.int64) - first, size, len(repeated))
        return int(load.max(initial=0))

    def _can_repeat(self, segment: Segment) -> bool:
        runs_once = not self.trace.ops.recomputable[segment.repeated].all()
        changed = (self._last_write[given] >= segment.forward.start for given in segment.inputs)
        return not runs_once and not any(changed)


def checkpoint_every_block(trace: Trace) -> Prediction | None:
    """What `gradient_checkpointing_enable()` would give. None if the trace names no blocks."""
    try:
        model = Checkpointing(trace)
    except InputError:
        return None
    blocks = model.blocks()
    return model.predict(blocks) if blocks else None
