"""The paths that a step has been seen to take, each with its program once one is needed."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from planner.core.budget import Budget
from planner.core.errors import BudgetError, InputError, NotApplicableError
from planner.core.units import format_bytes
from planner.execution.pytorch.capture.recording import Recording
from planner.execution.pytorch.lowering.planning import Goal, plan_recording
from planner.execution.pytorch.lowering.program import Program

_MOST_BRANCHES = 64


@dataclass(eq=False)
class Branch:
    circumstances: tuple[Any, ...]
    recording: Recording
    program: Program | None = None

    def may_repeat(self) -> Iterable[int]:
        return self.program.needs_recipe if self.program else range(len(self.recording.actions))


class Branches:
    """The most recently taken comes first."""

    def __init__(self, goal: Goal) -> None:
        self.goal = goal
        self._known: list[Branch] = []

    def under(self, circumstances: tuple[Any, ...]) -> list[Branch]:
        return [branch for branch in self._known if branch.circumstances == circumstances]

    def add(self, circumstances: tuple[Any, ...], recording: Recording) -> Branch:
        for branch in self.under(circumstances):
            if branch.recording.outline == recording.outline:
                recording.keep_cautions_of(branch.recording)
                self._known.remove(branch)
        return self.taken(Branch(circumstances, recording))

    def taken(self, branch: Branch) -> Branch:
        others = [known for known in self._known if known is not branch]
        self._known = [branch, *others][:_MOST_BRANCHES]
        return branch

    def plan_first(self, branch: Branch) -> Program:
        """Only this one may fail. The others are met in the middle of training."""
        branch.program = plan_recording(branch.recording, self.goal)
        self.goal = replace(self.goal, granted=branch.program.memory.after_bytes)
        return self.program_of(branch)

    def program_of(self, branch: Branch) -> Program:
        if branch.program is None:
            try:
                branch.program = plan_recording(branch.recording, self.goal)
            except (BudgetError, InputError, NotApplicableError) as error:
                branch.program = self._nearest(branch.recording, error)
                needed = format_bytes(branch.program.memory.after_bytes)
                warnings.warn(f"{error}. Calls like this one take {needed}", stacklevel=2)
        if len(self.under(branch.circumstances)) > 1:
            # A call that changed programs half-way would hold the arena and a copy of its contents.
            branch.program.memory = branch.program.memory_without_arena
        return branch.program

    def _nearest(self, recording: Recording, error: Exception) -> Program:
        if isinstance(error, BudgetError) and error.least_bytes:
            try:
                least = Budget.parse(error.least_bytes)
                return plan_recording(recording, replace(self.goal, budget=least))
            except (BudgetError, InputError, NotApplicableError):
                pass
        return plan_recording(recording, replace(self.goal, strategy="pack", budget=None))
