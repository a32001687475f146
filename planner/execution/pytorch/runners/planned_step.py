"""A step with all that has been learnt about it."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from planner.core.budget import Budget
from planner.execution.pytorch.capture.capturing import Capture
from planner.execution.pytorch.capture.recording import Trial
from planner.execution.pytorch.lowering.planning import Goal
from planner.execution.pytorch.lowering.program import Program
from planner.execution.pytorch.runners.branches import Branches
from planner.execution.pytorch.runners.inference import refusing_backward, without_gradients
from planner.execution.pytorch.runners.rehearsal import rehearse
from planner.execution.pytorch.runners.runner import Runner
from planner.pytorch_internals.running import active_modes
from planner.recording.pytorch.interception import Interceptor
from planner.recording.pytorch.operators import Arguments, Keywords

_CALLERS_FRAME = 4


class PlannedStep:
    def __init__(
        self,
        step: Callable[..., Any],
        args: Arguments,
        kwargs: Keywords,
        strategy: str,
        budget: Budget | None,
        mode: str | None,
    ) -> None:
        self._name = getattr(step, "__name__", type(step).__name__)
        self._trials: dict[Any, Trial] = {}
        self._is_inference = mode == "inference"
        self._step = without_gradients(step) if self._is_inference else step
        rehearsed = rehearse(self._step, args, kwargs, self._trials, mode is None)
        if mode is None and rehearsed.is_forward_only:
            self._is_inference, self._step = True, without_gradients(step)
            rehearsed = rehearse(self._step, args, kwargs, self._trials, False)

        self._guard = rehearsed.guard
        self._branches = Branches(Goal(self._name, strategy, budget, rehearsed.library_bytes))
        (circumstances, first), *later = rehearsed.runs
        self._latest = self._branches.add(circumstances, first)
        for other, recording in later:
            branch = self._branches.add(other, recording)
            if other == circumstances and recording.outline == first.outline:
                self._latest = branch
        self._arena: list[torch.Tensor] = []  # empty while there is none
        self._make_arena(self._branches.plan_first(self._branches.taken(self._latest)))
        self._said_uncompiled = False
        self._say_if_uncompiled(rehearsed.ran_compiled_code)

    @property
    def program(self) -> Program:
        """For calls like the latest. A branch is planned only when it is asked for or met again."""
        return self._branches.program_of(self._latest)

    def run(self, args: Arguments, kwargs: Keywords) -> Any:
        if any(isinstance(mode, Interceptor) for mode in active_modes()):
            result = self._step(*args, **kwargs)  # a tape or another plan is in charge
        else:
            result = self._run_planned(args, kwargs)
        return refusing_backward(result) if self._is_inference else result

    def _run_planned(self, args: Arguments, kwargs: Keywords) -> Any:
        circumstances = self._guard.circumstances(args, kwargs)
        candidates = self._branches.under(circumstances)
        runner = Runner(partial(Capture, self._trials))
        if candidates:
            self._make_arena(self._branches.program_of(candidates[0]))
            runner.follow(self._branches, candidates, self._arena)
        else:
            self._arena.clear()
        result = runner.run(self._step, args, kwargs)

        if runner.capture:
            self._learn(circumstances, runner.capture)
        elif runner.branch:
            self._latest = self._branches.taken(runner.branch)
        if runner.departure:
            warnings.warn(
                f"{self._name} did something that is not in its plan: {runner.departure}. The "
                "results are right, but the rest of this call ran outside the budget. The next "
                "call that does the same will have a plan",
                stacklevel=_CALLERS_FRAME,
            )
        self._say_if_uncompiled(runner.ran_compiled_code)
        return result

    def _learn(self, circumstances: tuple[Any, ...], capture: Capture) -> None:
        recording = capture.finished(self._guard.residents())
        if recording.actions and not capture.log.estimated and not capture.uses_several_streams:
            self._latest = self._branches.add(circumstances, recording)

    def _make_arena(self, program: Program) -> None:
        size, device = program.memory.arena_bytes, program.recording.device
        if [(len(arena), arena.device) for arena in self._arena] != [(size, device)]:
            self._arena.clear()  # before the next is allocated
            self._arena.append(torch.empty(size, dtype=torch.uint8, device=device))

    def _say_if_uncompiled(self, ran_compiled_code: bool) -> None:
        if ran_compiled_code and not self._said_uncompiled:
            self._said_uncompiled = True
            warnings.warn(
                f"optimize bypasses torch.compile: the compiled code in {self._name} runs "
                "uncompiled. To compile within a budget, use planner.compile",
                stacklevel=_CALLERS_FRAME,
            )
