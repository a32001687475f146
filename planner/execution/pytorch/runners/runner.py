"""One call of a step. It follows a program while one fits, and else runs plainly and is recorded.

The step's Python code runs afresh, so learning rates, counters and branches are always current.
"""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

import torch

from planner.core.errors import InputError
from planner.execution.pytorch.capture.capturing import Capture
from planner.execution.pytorch.capture.recording import Beginning
from planner.execution.pytorch.capture.spilling import Spiller
from planner.execution.pytorch.raw_access import watching_raw_access
from planner.execution.pytorch.runners.branches import Branch, Branches
from planner.execution.pytorch.runners.empty_pages import EmptyPages
from planner.execution.pytorch.runners.follower import KEPT, Departure, Follower
from planner.execution.pytorch.runners.holdings import Holdings
from planner.execution.pytorch.runners.parking import Parking
from planner.pytorch_internals import running
from planner.pytorch_internals.running import Memory
from planner.recording.pytorch.interception import Interceptor
from planner.recording.pytorch.operators import Arguments, Keywords, Operator

_READ_UNSEEN = (
    "another thread or compiled code read a tensor that the plan had dropped: call data_ptr() on "
    "that tensor in the step, and it will be left out of the plan"
)


class Runner(Interceptor):  # type: ignore[no-untyped-call]
    """Afterwards `capture` is set if the call was recorded, and else `branch` is what it took."""

    def __init__(self, new_capture: Callable[[Spiller], Capture]) -> None:
        super().__init__()
        self.capture: Capture | None = None
        self.branch: Branch | None = None
        self.departure: str | None = None
        self.ran_compiled_code = False
        self._new_capture = new_capture
        self._follower: Follower | None = None
        self._empty_pages: EmptyPages | None = None
        self._stack = ExitStack()
        self._busy = False

    def follow(
        self, branches: Branches, candidates: list[Branch], arena: list[torch.Tensor]
    ) -> None:
        """Starts on the first candidate. `arena` is emptied if the call leaves every program."""
        self._branches, self._candidates, self._arena = branches, candidates, arena
        self.branch = candidates[0]
        program = branches.program_of(self.branch)
        recipes = set[int]().union(*(branch.may_repeat() for branch in candidates[1:]))
        self._empty_pages = EmptyPages(max(branch.recording.largest_bytes for branch in candidates))
        holdings = Holdings(self._empty_pages, self._stack.enter_context(closing(Parking())))
        self._follower = Follower(program, arena[0].untyped_storage() or None, holdings, recipes)

    def run(self, step: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        compiled = partial(setattr, self, "ran_compiled_code", True)
        try:
            with watching_raw_access(self._notice), self._stack:
                if not self._follower:
                    self._record(Spiller())
                self._stack.callback(self._abandon)
                with running.noticing_compiled_calls(compiled), self.intercepting():
                    result = step(*args, **kwargs)
                self._outside_operator(self._finish)
        except RuntimeError as error:
            if running.is_from_seal(error):
                raise InputError(_READ_UNSEEN) from error
            raise
        if self._empty_pages and self._empty_pages.was_read:
            raise InputError(_READ_UNSEEN)
        return result

    def intercept(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        if self._follower and operator.is_view:
            if operator.name.startswith("resize"):
                self._notice(args[0].untyped_storage(), operator.name, False)
            if self._follower:
                return operator.function(*args, **kwargs)
        holders = None
        if operator.name == "add" and running.in_builtin_backward() and not torch.is_grad_enabled():
            holders = running.holders(args[0]) if _is_dense(args[0]) else None
        self._busy, tried = True, [self.branch]
        try:
            while self._follower:
                try:
                    return self._follower.run(operator, args, kwargs, holders)
                except Departure as departure:
                    reason = str(departure)
                self._turn_away(reason, tried, (operator, operator.tensors(args, kwargs)))
            assert self.capture
            return self.capture.run(operator, args, kwargs, holders)
        finally:
            self._busy = False

    def _notice(self, memory: Memory, method: str, may_write: bool) -> None:
        def notice() -> None:
            tried = [self.branch]
            while self._follower:
                try:
                    self._follower.notice(memory, method, may_write)
                    return
                except Departure as departure:
                    reason = str(departure)
                self._turn_away(reason, tried, None)
            if self.capture:
                self.capture.notice(memory, may_write)

        watcher = self._follower or self.capture
        if watcher and watcher.cares_about(memory):  # another thread need not wait otherwise
            self._outside_operator(notice)

    def _outside_operator(self, work: Callable[[], None]) -> None:
        with self._turn:
            if not self._busy:  # or it is this thread's own operator that is asking
                self._busy = True
                try:
                    with running.kernels_only():
                        work()
                finally:
                    self._busy = False

    def _finish(self) -> None:
        follower = self._follower
        if follower and not follower.finish():
            spiller = Spiller()
            beginning = follower.leave(spiller)
            for branch in self._candidates:  # one may end here, and leave the same tensors
                ends_here = branch.recording.outline == beginning.recording.outline
                if ends_here and self._branches.program_of(branch).planned.isdisjoint(
                    beginning.alive
                ):
                    self.branch = branch
                    spiller.bring_back_all()
                    break
            else:
                self._go_on_plainly(KEPT, beginning, spiller)
        self._follower = None

    def _abandon(self) -> None:
        """After an error, the caller may still use the tensors that the step has kept."""
        follower, self._follower = self._follower, None  # a traceback may hold on to this object
        if follower:
            with running.kernels_only(), suppress(torch.OutOfMemoryError):
                spiller = Spiller()
                follower.leave(spiller)
                spiller.bring_back_all()

    def _turn_away(
        self,
        reason: str,
        tried: list[Branch | None],
        call: tuple[Operator, list[torch.Tensor]] | None,
    ) -> None:
        """To another known branch if one can take over, and else to a plain run."""
        follower = self._follower
        assert follower
        for branch in self._candidates:
            if branch not in tried and follower.could_be_on(branch.recording, call):
                tried.append(branch)
                if follower.switch(self._branches.program_of(branch)):
                    self.branch = branch
                    return
        spiller = Spiller()
        self._go_on_plainly(reason, follower.leave(spiller), spiller)

    def _go_on_plainly(self, reason: str, beginning: Beginning, spiller: Spiller) -> None:
        self._arena.clear()
        self._follower, self.departure = None, reason
        self._record(spiller).continue_from(beginning)

    def _record(self, spiller: Spiller) -> Capture:
        self.capture = self._new_capture(spiller)
        self._stack.enter_context(self.capture.recording())
        return self.capture


def _is_dense(operand: Any) -> bool:
    return isinstance(operand, torch.Tensor) and running.has_storage(operand)
