"""A step with all that has been learnt about it. Each call runs its Python code exactly once."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from planner.core.budget import Budget
from planner.core.errors import BudgetError, InputError, PlannerError
from planner.pytorch_internals.dispatch import faking
from planner.pytorch_internals.running import active_modes
from planner.recording.pytorch.interception import Interceptor
from planner.recording.pytorch.operators import Arguments, Keywords
from planner.training.eager.capture.capturing import Capture
from planner.training.eager.capture.libraries import library_bytes
from planner.training.eager.capture.recording import Probe
from planner.training.eager.guard import Conditions, Guard, describe_call
from planner.training.eager.inference import (
    detached,
    has_graph,
    refusing_backward,
    without_gradients,
)
from planner.training.eager.lowering.planning import Target
from planner.training.eager.lowering.program import Program
from planner.training.eager.runtime.branches import Branch, Branches
from planner.training.eager.runtime.runner import Runner

_CALLERS_FRAME = 4
_NEEDS_DATA = "optimize runs real operators; plan fake or meta tensors with a Tape"


class PlannedStep:
    def __init__(
        self, step: Callable[..., Any], strategy: str, budget: Budget | None, mode: str | None
    ) -> None:
        self._plain_step, self._mode = step, mode
        self._target = Target(getattr(step, "__name__", type(step).__name__), strategy, budget)
        self._probes: dict[Any, Probe] = {}
        self._guard: Guard | None = None  # until there is a plan for the next call
        self._branches = Branches(self._target)
        self._latest: Branch | None = None
        self._arena: list[torch.Tensor] = []  # empty while there is none
        self._said_uncompiled = False

    @property
    def program(self) -> Program | None:
        """For calls like the latest. A branch is planned only when it is asked for or met again."""
        return self._branches.program_of(self._latest) if self._latest else None

    def run(self, args: Arguments, kwargs: Keywords) -> Any:
        if any(isinstance(mode, Interceptor) for mode in active_modes()):
            result = self._step(*args, **kwargs)  # a tape or another plan is in charge
        elif self._guard is None:
            result = self._run_first(args, kwargs)
        else:
            result = self._run_later(self._guard, args, kwargs)
        return refusing_backward(result) if self._mode == "inference" else result

    @property
    def _step(self) -> Callable[..., Any]:
        return (
            without_gradients(self._plain_step) if self._mode == "inference" else self._plain_step
        )

    def _run_first(self, args: Arguments, kwargs: Keywords) -> Any:
        if faking():
            raise InputError(_NEEDS_DATA)
        runner, call, mode = Runner(self._probes), describe_call(args, kwargs), self._mode

        def step(*args: Any, **kwargs: Any) -> Any:
            result = self._step(*args, **kwargs)
            assert runner.capture
            if self._mode is None and not runner.capture.ran_backward and has_graph(result):
                self._mode = "inference"
                return detached(result)  # before what the graph holds comes back from the host
            return result

        result = runner.run(step, args, kwargs)
        assert runner.capture
        try:
            guard = self._plan_first(runner.capture, call, (args, kwargs))
        except PlannerError as error:
            error.add_note(f"This call of {self._target.name} ran to its end, and is not undone.")
            if isinstance(error, BudgetError):
                error.result = result
            raise
        # Without its graph the step needs less, so then the next call is recorded afresh.
        self._guard = guard if self._mode == mode else None
        self._say_if_uncompiled(runner)
        return result

    def _plan_first(self, capture: Capture, call: tuple[Any, ...], arguments: Any) -> Guard:
        if capture.log.estimated:
            raise InputError(_NEEDS_DATA)
        if capture.uses_several_streams:
            raise InputError("the step uses several CUDA streams, and a plan can serve only one")
        guard = Guard(list(capture.touched.values()), arguments)
        recording = capture.finished(guard.persistent())
        if not recording.actions:
            raise InputError("the step ran no PyTorch operator")
        held = library_bytes(recording.device, capture.survivors(recording.device))
        branches = Branches(replace(self._target, library_bytes=held))
        first = branches.add_first(guard.conditions(call), recording)
        self._branches, self._latest = branches, first
        self._make_arena(branches.program_of(first))
        return guard

    def _run_later(self, guard: Guard, args: Arguments, kwargs: Keywords) -> Any:
        conditions = guard.conditions(describe_call(args, kwargs))
        candidates, runner = self._branches.under(conditions), Runner(self._probes)
        if candidates:
            self._make_arena(self._branches.program_of(candidates[0]))
            runner.follow(self._branches, candidates, self._arena, guard.gradients())
        else:
            self._arena.clear()
        result = runner.run(self._step, args, kwargs)

        was_expected = False
        if candidates and candidates[0].is_first:
            was_expected = self._branches.settle_first(
                candidates[0], conditions, bool(runner.departure), runner.freed_gradients
            )
        if runner.capture:
            self._learn(guard, conditions, runner.capture)
        elif runner.branch:
            self._latest = self._branches.taken(runner.branch)
        if runner.departure and not was_expected:
            warnings.warn(
                f"{self._target.name} did something that is not in its plan: {runner.departure}. "
                "The results are right, but the rest of this call ran outside the budget. The next "
                "call that does the same will have a plan",
                stacklevel=_CALLERS_FRAME,
            )
        self._say_if_uncompiled(runner)
        return result

    def _learn(self, guard: Guard, conditions: Conditions, capture: Capture) -> None:
        recording = capture.finished(guard.persistent())
        if recording.actions and not capture.log.estimated and not capture.uses_several_streams:
            self._latest = self._branches.add(conditions, recording)

    def _make_arena(self, program: Program) -> None:
        size, device = program.memory.arena_bytes, program.recording.device
        if [(len(arena), arena.device) for arena in self._arena] != [(size, device)]:
            self._arena.clear()  # before the next is allocated
            self._arena.append(torch.empty(size, dtype=torch.uint8, device=device))

    def _say_if_uncompiled(self, runner: Runner) -> None:
        if runner.ran_compiled_code and not self._said_uncompiled:
            self._said_uncompiled = True
            warnings.warn(
                f"optimize bypasses torch.compile: the compiled code in {self._target.name} runs "
                "uncompiled. To compile within a budget, use planner.compile",
                stacklevel=_CALLERS_FRAME + 1,
            )
