"""One call of a step. It follows a program while one fits, and else runs plainly and is recorded.

The step's Python code runs afresh, so learning rates, counters and branches are always current.
"""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

import torch

from planner.core.errors import InputError
from planner.pytorch_internals import running
from planner.pytorch_internals.dispatch import dispatches_itself
from planner.pytorch_internals.running import Memory
from planner.recording.pytorch.interception import Interceptor
from planner.recording.pytorch.operators import Arguments, Keywords, Operator
from planner.training.eager.capture.capturing import Capture, memories_of
from planner.training.eager.capture.recording import Prefix, Probe, StorageFacts
from planner.training.eager.capture.spilling import Spiller
from planner.training.eager.raw_access import watching_raw_access
from planner.training.eager.runtime.branches import Branch, Branches
from planner.training.eager.runtime.empty_pages import EmptyPages
from planner.training.eager.runtime.executor import KEPT, Departure, Executor
from planner.training.eager.runtime.offloading import Offloader
from planner.training.eager.runtime.value_table import ValueTable

_READ_UNSEEN = (
    "another thread or compiled code read a tensor that the plan had dropped: call data_ptr() on "
    "that tensor in the step, and it will be left out of the plan"
)


class Runner(Interceptor):  # type: ignore[no-untyped-call]
    """Afterwards `capture` is set if the call was recorded, and else `branch` is what it took."""

    def __init__(self, probes: dict[Any, Probe]) -> None:
        super().__init__()
        self.capture: Capture | None = None
        self.branch: Branch | None = None
        self.departure: str | None = None
        self.ran_compiled_code = False
        self.freed_gradients: list[StorageFacts] = []
        self._known_probes = probes
        self._executor: Executor | None = None
        self._empty_pages: EmptyPages | None = None
        self._stack = ExitStack()
        self._busy = False

    def follow(
        self,
        branches: Branches,
        candidates: list[Branch],
        arena: list[torch.Tensor],
        gradients: list[torch.Tensor],
    ) -> None:
        """Starts on the first candidate. `arena` is emptied if the call leaves every program."""
        self._branches, self._candidates, self._arena = branches, candidates, arena
        self.branch = candidates[0]
        program = branches.program_of(self.branch)
        saved_calls = set[int]().union(*(branch.may_repeat() for branch in candidates[1:]))
        self._empty_pages = EmptyPages(max(branch.recording.largest_bytes for branch in candidates))
        table = ValueTable(self._empty_pages, self._stack.enter_context(closing(Offloader())))
        self._executor = Executor(program, arena[0].untyped_storage() or None, table, saved_calls)
        self._executor.watch(memories_of(g for g in gradients if not dispatches_itself(type(g))))
        self.freed_gradients = self._executor.freed_gradients

    def run(self, step: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        compiled = partial(setattr, self, "ran_compiled_code", True)
        try:
            with watching_raw_access(self._notice), self._stack:
                if not self._executor:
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
        if self._executor and operator.is_view:
            if operator.name.startswith("resize"):
                self._notice(args[0].untyped_storage(), operator.name, False)
            if self._executor:
                return operator.function(*args, **kwargs)
        holders = None
        if operator.name == "add" and running.in_builtin_backward() and not torch.is_grad_enabled():
            holders = running.holders(args[0]) if _is_dense(args[0]) else None
        self._busy, tried = True, [self.branch]
        try:
            while self._executor:
                try:
                    return self._executor.run(operator, args, kwargs, holders)
                except Departure as departure:
                    reason = str(departure)
                self._depart(reason, tried, (operator, operator.tensors(args, kwargs)))
            assert self.capture
            return self.capture.run(operator, args, kwargs, holders)
        finally:
            self._busy = False

    def _notice(self, memory: Memory, method: str, may_write: bool) -> None:
        def notice() -> None:
            tried = [self.branch]
            while self._executor:
                try:
                    self._executor.notice(memory, method, may_write)
                    return
                except Departure as departure:
                    reason = str(departure)
                self._depart(reason, tried, None)
            if self.capture:
                self.capture.notice(memory, may_write)

        watcher = self._executor or self.capture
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
        executor = self._executor
        if executor and not executor.finish():
            spiller = Spiller()
            prefix = executor.leave(spiller)
            for branch in self._candidates:  # one may end here, and leave the same tensors
                ends_here = branch.recording.outline == prefix.recording.outline
                if ends_here and self._branches.program_of(branch).planned.isdisjoint(prefix.alive):
                    self.branch = branch
                    spiller.bring_back_all()
                    break
            else:
                self._continue_unplanned(KEPT, prefix, spiller)
        self._executor = None

    def _abandon(self) -> None:
        """After an error, the caller may still use the tensors that the step has kept."""
        executor, self._executor = self._executor, None  # a traceback may hold on to this object
        if executor:
            with running.kernels_only(), suppress(torch.OutOfMemoryError):
                spiller = Spiller()
                executor.leave(spiller)
                spiller.bring_back_all()

    def _depart(
        self,
        reason: str,
        tried: list[Branch | None],
        call: tuple[Operator, list[torch.Tensor]] | None,
    ) -> None:
        """To another known branch if one can take over, and else to a plain run."""
        executor = self._executor
        assert executor
        for branch in self._candidates:
            if branch not in tried and executor.could_be_on(branch.recording, call):
                tried.append(branch)
                if executor.switch(self._branches.program_of(branch)):
                    self.branch = branch
                    return
        spiller = Spiller()
        self._continue_unplanned(reason, executor.leave(spiller), spiller)

    def _continue_unplanned(self, reason: str, prefix: Prefix, spiller: Spiller) -> None:
        self._arena.clear()
        self._executor, self.departure = None, reason
        self._record(spiller).continue_from(prefix)

    def _record(self, spiller: Spiller) -> Capture:
        self.capture = Capture(self._known_probes, spiller)
        self._stack.enter_context(self.capture.recording())
        return self.capture


def _is_dense(operand: Any) -> bool:
    return isinstance(operand, torch.Tensor) and running.has_storage(operand)
