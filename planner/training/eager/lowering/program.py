"""A laid-out plan as instructions that a runner can follow one by one."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.training.eager.capture.recording import Recording
from planner.training.eager.lowering.layout import Layout
from planner.training.eager.memory_use import MemoryUse

Version = tuple[int, int]  # the action that made or wrote a storage, and the storage


class Instruction(NamedTuple):
    action: int | None  # None where there is only something to let go of
    is_repeat: bool
    offsets: dict[int, int | None]  # in the arena, of each planned storage that it makes or writes
    takes_over: dict[int, int]  # for each of those, the storage whose bytes it gets, if any
    evictions: list[Version]  # dropped afterwards, though the step may still hold them
    frees: list[Version]  # dropped afterwards for good
    let_go: list[Version]  # dropped earlier, and the step should have let go of them by now
    source_frees: list[int]


class State(NamedTuple):
    position: int
    held: set[Version]
    dropped: dict[Version, bool]  # the step may hold these, and whether they are offloaded
    freed_sources: set[int]


@dataclass(eq=False)
class Program:
    recording: Recording
    trace: Trace
    plan: Plan
    memory: MemoryUse
    memory_without_arena: MemoryUse
    planned: set[int]
    instructions: list[Instruction]
    first_runs: list[int]  # each action's place among the instructions
    repeatable: list[bool]  # for each action
    needs_saving: set[int]
    written_directly: set[int]  # the actions of which some run is told where to write
    dropped_early: dict[
        Version, bool
    ]  # while the step still holds them, and whether to offload them

    def allows(self, time: int, storage: int, may_write: bool) -> bool:
        """Whether the step may reach this storage's bytes without an operator."""
        recording = self.recording
        expected = recording.storages[storage].unstable or (time, storage) in recording.exposures
        return storage not in self.planned and (expected or not may_write)

    def state_before(self, time: int) -> State:
        """Just after the instruction of the action before."""
        state = State(self.first_runs[time - 1] + 1 if time else 0, set(), {}, set())
        for instruction in self.instructions[: state.position]:
            if instruction.action is not None:
                state.held.update((instruction.action, storage) for storage in instruction.offsets)
            state.held.difference_update(instruction.evictions, instruction.frees)
            state.dropped.update(
                (v, self.dropped_early.get(v, False)) for v in instruction.evictions
            )
            for version in (*instruction.frees, *instruction.let_go):
                state.dropped.pop(version, None)
            state.freed_sources.update(instruction.source_frees)
        for version in state.held:
            state.dropped.pop(version, None)
        return state


def lower(layout: Layout, trace: Trace, before: Counter[str]) -> Program:
    step_trace = layout.step_trace
    inside, offsets = layout.in_arena(layout.height).tolist(), layout.plan.offset.tolist()
    versions = {
        copy: (step.action, storage)
        for step in layout.steps
        if step.action is not None
        for storage, copy in step.makes.items()
    }
    last = {version: copy for copy, version in versions.items()}
    source_frees = defaultdict(list)
    for storage, span in layout.source_spans.items():
        source_frees[span.end - 1].append(storage)

    first_runs = [
        at for at, step in enumerate(layout.steps) if step.action is not None and not step.is_repeat
    ]
    final = {storage: (action, storage) for action, storage in sorted(last)}
    dropped_early = {final[n]: n in step_trace.offloaded for n in step_trace.dropped_early}
    let_go, gone_at = defaultdict(list), {}
    for version in dropped_early:
        gone_at[version] = first_runs[step_trace.lifetime(version[1])[1] - 1]
        let_go[gone_at[version]].append(version)

    instructions, newest = [], dict[Version, int]()
    for at, step in enumerate(layout.steps):
        newest.update((versions[copy], copy) for copy in step.makes.values())
        ending = [copy for copy in step.ends if newest[versions[copy]] == copy]
        evicted = [c for c in ending if last[versions[c]] != c or at < gone_at.get(versions[c], 0)]
        instructions.append(
            Instruction(
                step.action if step.makes or not step.is_repeat else None,
                step.is_repeat,
                offsets={n: offsets[c] if inside[c] else None for n, c in step.makes.items()},
                takes_over={versions[c][1]: versions[old][1] for c, old in step.takes_over.items()},
                evictions=[versions[copy] for copy in evicted],
                frees=[versions[copy] for copy in ending if copy not in evicted],
                let_go=let_go[at],
                source_frees=source_frees[at] if at + 1 < len(layout.steps) else [],
            )
        )
    return Program(
        step_trace.recording,
        trace,
        layout.plan,
        layout.use(before, layout.height),
        layout.use(before, 0),
        step_trace.planned,
        instructions,
        first_runs=first_runs,
        repeatable=step_trace.repeatable,
        needs_saving={
            index
            for index, at in enumerate(first_runs)
            if step_trace.repeatable[index] and instructions[at].offsets
        },
        written_directly={
            i.action
            for i in instructions
            if i.action is not None
            if i.takes_over or any(offset is not None for offset in i.offsets.values())
        },
        dropped_early=dropped_early,
    )
