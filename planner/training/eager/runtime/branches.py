"""The paths that a step has been seen to take, each with its program once one is needed."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace

from planner.core.budget import Budget
from planner.core.errors import BudgetError, InputError, NotApplicableError
from planner.core.units import format_bytes
from planner.training.eager.capture.recording import Recording, StorageFacts
from planner.training.eager.guard import Conditions
from planner.training.eager.lowering.planning import Target, plan_recording
from planner.training.eager.lowering.program import Program

_MOST_BRANCHES = 64


@dataclass(eq=False)
class Branch:
    conditions: Conditions
    recording: Recording
    program: Program | None = None
    is_first: bool = False  # and no other call has tried it
    made_optimizer_state: bool = False

    def serves(self, conditions: Conditions) -> bool:
        """Which gradients existed before the first call is not known."""
        if self.is_first:
            conditions = conditions._replace(has_gradient=self.conditions.has_gradient)
        return conditions == self.conditions

    def may_repeat(self) -> Iterable[int]:
        return self.program.needs_saving if self.program else range(len(self.recording.actions))


class Branches:
    """The most recently taken comes first."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._known: list[Branch] = []

    def under(self, conditions: Conditions) -> list[Branch]:
        return [branch for branch in self._known if branch.serves(conditions)]

    def add(self, conditions: Conditions, recording: Recording) -> Branch:
        for branch in self.under(conditions):
            if branch.recording.outline == recording.outline:
                recording.merge_constraints_of(branch.recording)
                self._known.remove(branch)
        return self.taken(Branch(conditions, recording))

    def taken(self, branch: Branch) -> Branch:
        others = [known for known in self._known if known is not branch]
        self._known = [branch, *others][:_MOST_BRANCHES]
        return branch

    def add_first(self, conditions: Conditions, recording: Recording) -> Branch:
        """Only this one may fail. The others are met in the middle of training.

        `conditions` are those after the call. Optimizer state that it made counts from its start,
        as in every later call, so that the next can follow this plan up to the optimizer's step.
        """
        branch = Branch(conditions, recording, is_first=True)
        for facts in recording.storages:
            if facts.kind == "optimizer-state" and facts.born is not None and facts.freed is None:
                facts.born, branch.made_optimizer_state = None, True
        branch.program = plan_recording(recording, self.target)
        self.target = replace(self.target, first_peak=branch.program.memory.after_bytes)
        return self.taken(branch)

    def settle_first(
        self, first: Branch, conditions: Conditions, departed: bool, freed: list[StorageFacts]
    ) -> bool:
        """After a second call has tried it. Says whether it was only the step's setting up.

        `freed` has the gradients that this call held at its start and dropped later.
        """
        storages = first.recording.storages
        had_gradients = any(s.kind == "parameter-gradient" and s.born is None for s in storages)
        has_gradients = any(conditions.has_gradient)
        if has_gradients and not had_gradients and not first.made_optimizer_state:
            without = conditions._replace(has_gradient=[False] * len(conditions.has_gradient))
            self._known.append(Branch(without, first.recording, first.program))
        first.conditions, first.is_first = conditions, False
        if departed and (first.made_optimizer_state or had_gradients != has_gradients):
            self._known.remove(first)
            return True
        if freed and not had_gradients:
            first.recording = replace(first.recording, storages=storages + freed)
            first.program = None
        return False

    def program_of(self, branch: Branch) -> Program:
        if branch.program is None:
            try:
                branch.program = plan_recording(branch.recording, self.target)
            except (BudgetError, InputError, NotApplicableError) as error:
                branch.program = self._nearest(branch.recording, error)
                needed = format_bytes(branch.program.memory.after_bytes)
                warnings.warn(f"{error}. Calls like this one take {needed}", stacklevel=2)
        if len(self.under(branch.conditions)) > 1:
            # A call that changed programs half-way would hold the arena and a copy of its contents.
            branch.program.memory = branch.program.memory_without_arena
        return branch.program

    def _nearest(self, recording: Recording, error: Exception) -> Program:
        if isinstance(error, BudgetError) and error.least_bytes:
            try:
                least = Budget.parse(error.least_bytes)
                return plan_recording(recording, replace(self.target, budget=least))
            except (BudgetError, InputError, NotApplicableError):
                pass
        return plan_recording(recording, replace(self.target, strategy="pack", budget=None))
