"""The layouts of one step: one for each set of circumstances that it has been called in."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from planner.core.budget import Budget
from planner.core.errors import BudgetError, InputError
from planner.execution.memory_use import MemoryUse
from planner.execution.pytorch.arena import Arena
from planner.execution.pytorch.dataflow import Dataflow
from planner.execution.pytorch.guard import Guard, circumstances
from planner.execution.pytorch.inference import refusing_backward, without_gradients
from planner.execution.pytorch.layout import Layout, lay_out
from planner.execution.pytorch.rehearsal import NEEDS_DATA, Rehearsal
from planner.execution.pytorch.runner import Runner
from planner.execution.pytorch.snapshot import Snapshot
from planner.execution.pytorch.trial import Trial
from planner.pytorch_internals.dispatch import faking
from planner.recording.pytorch.interception import Interceptor
from planner.recording.pytorch.operators import Arguments, Keywords

_MOST_PROGRAMS = 32


@dataclass(eq=False)
class Program:
    guard: Guard
    layout: Layout
    memory: MemoryUse
    once: bool = False  # the next call in the same circumstances differs, say for a filled cache


def _operators(rehearsal: Rehearsal) -> list[Any]:
    return [
        (action.call.operator, [operand.shape for operand in action.call.inputs])
        for action in rehearsal.actions
    ]


class Repertoire:
    def __init__(
        self, step: Callable[..., Any], strategy: str, budget: Budget | None, mode: str | None
    ) -> None:
        self._step, self._strategy, self._budget, self.mode = step, strategy, budget, mode
        self._name = getattr(step, "__name__", type(step).__name__)
        self._programs: list[Program] = []
        self._granted = 0  # what the first plan took; a small last batch need not do with less
        self._arena: Arena | None = None
        self._trials: dict[Any, Trial] = {}

    def prepare(self, args: Arguments, kwargs: Keywords) -> Program:
        """The program for this call, with its arena in place."""
        call = circumstances(args, kwargs)
        program = next((known for known in self._programs if known.guard.holds(call)), None)
        if program is None or not (self._arena and self._arena.layout is program.layout):
            self._arena = None  # before anything else is allocated
            if program is None:
                learnt = self._learn(args, kwargs)
                program, self._programs = learnt[0], [*learnt, *self._programs][:_MOST_PROGRAMS]
            self._arena = Arena(program.layout)
        self.current = program
        return program

    def run(self, args: Arguments, kwargs: Keywords) -> Any:
        if any(isinstance(mode, Interceptor) for mode in _get_current_dispatch_mode_stack()):
            result = self._callable()(*args, **kwargs)  # a tape or another plan is in charge
        else:
            result = self._run_planned(self.prepare(args, kwargs), args, kwargs)
        return refusing_backward(result) if self.mode == "inference" else result

    def _run_planned(self, program: Program, args: Arguments, kwargs: Keywords) -> Any:
        assert self._arena
        runner = Runner(self._arena)
        try:
            result = runner.run(self._callable(), args, kwargs)
        except InputError:
            self._programs.remove(program)
            raise
        if program.once or (runner.unplanned_operators and not runner.finished):
            self._programs.remove(program)
        if runner.unplanned_operators:
            warnings.warn(
                f"{self._name} ran operators that are not in its plan. Their results are right, "
                "but their memory is outside the budget",
                stacklevel=4,
            )
        return result

    def _callable(self) -> Callable[..., Any]:
        return without_gradients(self._step) if self.mode == "inference" else self._step

    def _learn(self, args: Arguments, kwargs: Keywords) -> list[Program]:
        """Programs for this call and, where it will differ, for the one after it."""
        if faking():
            raise InputError(NEEDS_DATA)
        snapshot = Snapshot([self._step, args, kwargs])
        try:
            first = Rehearsal(snapshot, self._trials)
            guard = first.perform(self._callable(), args, kwargs)
            forward_only = self.mode is None and first.returned_graph and not first.ran_backward
            settled = guard.holds(circumstances(args, kwargs))
            second, next_guard = Rehearsal(snapshot, self._trials), None
            if not forward_only:
                with suppress(Exception):  # if a real second call fails too, it will say why
                    next_guard = second.perform(self._callable(), args, kwargs)
        finally:
            snapshot.restore()
        if forward_only:
            self.mode = "inference"
            return self._learn(args, kwargs)

        programs = [self._plan(first, guard)]
        if next_guard and not (settled and _operators(first) == _operators(second)):
            programs[0].once = settled
            with suppress(BudgetError):  # that call may never come
                programs.append(self._plan(second, next_guard))
        self._granted = self._granted or programs[0].memory.after_bytes
        return programs

    def _plan(self, rehearsal: Rehearsal, guard: Guard) -> Program:
        flow = Dataflow(rehearsal, self._name)
        return Program(guard, *lay_out(flow, self._strategy, self._budget, self._granted))
