"""The two runs that `optimize` makes and takes back, so as to have a plan before the first call.

They are the only calls that are ever undone. Every later plan comes from a call that counts.
"""

import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from planner.core.errors import InputError
from planner.execution.pytorch.capture.capturing import Capture, memories_of
from planner.execution.pytorch.capture.guard import Guard, describe_call, fingerprint, in_use
from planner.execution.pytorch.capture.libraries import library_bytes
from planner.execution.pytorch.capture.recording import Recording, Trial
from planner.execution.pytorch.capture.spilling import Spiller
from planner.execution.pytorch.runners.runner import Runner
from planner.execution.pytorch.undo.saved_state import SavedState
from planner.execution.pytorch.undo.undoing import training_state, undone
from planner.pytorch_internals import dispatch, running
from planner.pytorch_internals.running import Memory
from planner.recording.pytorch.operators import Arguments, Keywords, Operator, tensors_in

_NEEDS_DATA = "optimize runs real operators; plan fake or meta tensors with a Tape"


class _SavingCapture(Capture):  # type: ignore[no-untyped-call]
    """It also saves what the step writes and `SavedState` did not reach, or did not copy."""

    def __init__(
        self,
        saved: SavedState,
        made: weakref.WeakSet[Memory],
        trials: dict[Any, Trial],
        spiller: Spiller,
    ) -> None:
        super().__init__(trials, spiller)
        self._saved, self._made = saved, made

    def run(
        self, operator: Operator, args: Arguments, kwargs: Keywords, holders: tuple[int, ...] | None
    ) -> Any:
        if not dispatch.faking():
            for memory in memories_of(operator.written(args, kwargs)):
                self._save(memory)
            self._saved.add([operator.argument("generator", args, kwargs)])
        result = super().run(operator, args, kwargs, holders)
        for memory in memories_of(tensors_in([result])):
            if (storage := self.storage_of(memory)) and storage.born is not None:
                self._made.add(memory)
        return result

    def cares_about(self, memory: Memory) -> bool:
        return True

    def notice(self, memory: Memory, may_write: bool) -> None:
        super().notice(memory, may_write)
        if may_write:
            self._save(memory)

    def _save(self, memory: Memory) -> None:
        if memory not in self._made:
            self._saved.contents.save_now(memory)


@dataclass
class Rehearsed:
    guard: Guard = field(default_factory=lambda: Guard([]))
    runs: list[tuple[tuple[Any, ...], Recording]] = field(default_factory=list)  # by circumstances
    library_bytes: int = 0
    is_forward_only: bool = False  # it returned a graph, and ran no backward pass
    ran_compiled_code: bool = False


def _check(capture: Capture) -> None:
    if capture.log.estimated:
        raise InputError(_NEEDS_DATA)
    if capture.uses_several_streams:
        raise InputError("the step uses several CUDA streams, and a plan can serve only one")


def rehearse(
    step: Callable[..., Any],
    args: Arguments,
    kwargs: Keywords,
    trials: dict[Any, Trial],
    stop_if_forward_only: bool,
) -> Rehearsed:
    """It runs twice, since a first call often differs from the later ones."""
    if dispatch.faking():
        raise InputError(_NEEDS_DATA)
    found, left, outcome = training_state(), list[str](), Rehearsed()
    made, touched = weakref.WeakSet[Memory](), set[int]()
    runs: list[tuple[Any, dict[int, Any], Recording]] = []

    def run_once(saved: SavedState) -> None:
        call, before = describe_call(args, kwargs), {id(i): fingerprint(i) for i in found}
        runner = Runner(partial(_SavingCapture, saved, made, trials))
        result = runner.run(step, args, kwargs)
        capture = runner.capture
        assert capture
        _check(capture)
        touched.update(capture.touched)
        recording = capture.finished(Guard(in_use(found, touched)).residents())
        if not recording.actions:
            raise InputError("the step ran no PyTorch operator")
        runs.append((call, before, recording))
        has_graph = any(t.grad_fn is not None for t in tensors_in(running.tree_leaves(result)))
        outcome.is_forward_only |= has_graph and not capture.ran_backward
        outcome.ran_compiled_code |= runner.ran_compiled_code

    try:
        with undone([step, args, kwargs], found, left) as saved:
            run_once(saved)
            if not (stop_if_forward_only and outcome.is_forward_only):
                with suppress(Exception):  # if a real second call fails too, it will say why
                    run_once(saved)
    finally:
        if left:
            warnings.warn(
                f"optimize rehearsed the step, and cannot undo what that did to "
                f"{', '.join(dict.fromkeys(left))}. Use these outside the step",
                stacklevel=4,
            )
    watched = in_use(found, touched)
    outcome.guard = Guard(watched)
    outcome.runs = [((call, [state[id(i)] for i in watched]), rec) for call, state, rec in runs]
    outcome.library_bytes = library_bytes(runs[0][2].device)
    return outcome
