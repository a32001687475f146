"""One call of a planned model or function."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from planner.core.errors import BudgetError
from planner.core.units import format_bytes
from planner.pytorch_internals import autograd, compiler, eager
from planner.recording.pytorch.operators import tensors_in
from planner.training.runtime.residents import reachable
from planner.training.runtime.session import Session
from planner.training.runtime.steps import Step
from planner.training.runtime.watching import Watcher, watch_backward
from planner.training.tensors import bytes_on

_active = threading.local()


def active_call() -> "Call | None":
    return getattr(_active, "call", None)


class Call:
    def __init__(self, caller: "Caller", arguments: Any) -> None:
        self.caller, self.session, self._arguments = caller, caller.session, arguments
        self.is_compiled = True
        self.is_in_block = self.is_cut = False
        self.repeats = 0  # of the block that is running, how many more like it follow
        self.head_width = 0  # of the widest layer outside the blocks
        self.choice: Any = None  # for the graph that is about to run
        self.first_node = autograd.nodes_made()
        self.step = caller.step_for(arguments)

    def current_step(self, args: Any) -> Step:
        """A new one if a backward pass has run inside the call, or its device was unknown."""
        is_elsewhere = not self.step.guard.is_active and any(t.is_cuda for t in tensors_in(args))
        if self.step.is_over or (is_elsewhere and not self.step.runs):
            self.step, self.first_node = self.caller.step_for(args), autograd.nodes_made()
        return self.step

    def watching(self) -> AbstractContextManager[Any]:
        """Also for work that is done inside an operator, where the watcher has been set aside."""
        return nullcontext() if eager.is_watched() else Watcher(lambda: self.step)

    @contextmanager
    def inside_block(
        self, repeats: int, head_width: int, is_in_block: bool = True
    ) -> Iterator[None]:
        before = self.repeats, self.head_width, self.is_in_block
        self.repeats, self.head_width, self.is_in_block = repeats, head_width, is_in_block
        try:
            yield
        finally:
            self.repeats, self.head_width, self.is_in_block = before

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """For the eager part of a graph that was cut, whose heads are known to be too large."""
        self.is_cut = True
        try:
            with self.caller.eager_mode(self):
                yield
        finally:
            self.is_cut = False

    def finish(self, result: Any, gives_verdict: bool) -> None:
        step = self.step
        if step.is_over:
            return
        results = [
            value
            for value in compiler.tree_leaves(result) + reachable(result)
            if isinstance(value, Tensor)
        ]
        with eager.without_torch_function(), eager.running_kernels():
            watch_backward(step, results, self.first_node)
            given = [value for value in reachable(self._arguments) if isinstance(value, Tensor)]
            error = step.call_ends(results, given, gives_verdict)
        if any(tensor.requires_grad for tensor in results):
            error = step.agreed(error)
        if error:
            losses = [tensor for tensor in results if tensor.requires_grad and tensor.numel() == 1]
            if losses and not step.is_distributed:
                error = step.measured_error(losses[0]) or error
            step.fail()
            raise error


class Caller:
    """Opens the calls of one session, and joins those that come before one backward pass."""

    def __init__(self, session: Session, eager_mode: Callable[[Call], Any]) -> None:
        self.session, self.eager_mode = session, eager_mode
        self._step: weakref.ref[Step] | None = None

    @property
    def latest(self) -> Step | None:
        return self._step and self._step()  # type: ignore[return-value]

    def step_for(self, arguments: Any) -> Step:
        step, is_nested = self.latest, eager.backward_pass() is not None
        if step and step.is_open and not is_nested:
            step.call_begins()
            return step
        if step and not is_nested:
            step.abandon()
        with eager.without_torch_function(), eager.unwatched():
            held = self.session.residents() if is_nested else self.session.begin(arguments)
        ddp, session = eager.running_ddp(), self.session
        if ddp and not (session.guard.is_active or ddp.gradient_as_bucket_view):
            buckets = bytes_on(session.device, session.inventory.trained)  # which nothing reaches
            held = replace(held, total=held.total + buckets)
        step = Step(session, held)
        step.is_distributed = not is_nested and (ddp is not None or self.session.is_sharded)
        step.group = ddp.process_group if ddp else None
        if not is_nested:
            self._step = weakref.ref(step)
        return step

    def call(self, work: Callable[[Call], Any], arguments: Any, is_whole: bool = True) -> Any:
        """A call that is only a part of the user's loss leaves the verdict to the backward pass."""
        if call := active_call():  # it is part of a larger call
            return work(call)
        call = Call(self, arguments)
        try:
            with self._opened(call):
                result = work(call)
            call.finish(result, is_whole and eager.backward_pass() is None)
        except torch.OutOfMemoryError as error:
            raise out_of_memory(call.step) from error
        except BaseException as error:
            call.step.is_over = True
            if isinstance(cause := compiler.cause_of(error), BudgetError) and cause is not error:
                raise cause from None
            raise
        finally:
            if call.step.is_over:
                call.step.clean_up()
        return result

    @contextmanager
    def _opened(self, call: Call) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(compiler.dynamo_settings())
            if self.session.streamer.hosted:
                stack.enter_context(self.session.streamer.on_demand())
            stack.enter_context(Watcher(lambda: call.step))
            stack.enter_context(self.eager_mode(call))
            stack.callback(setattr, _active, "call", None)
            _active.call = call
            yield


def out_of_memory(step: Step) -> BudgetError:
    step.fail()
    budget = format_bytes(step.session.budget_bytes(step.held.total))
    return BudgetError(
        f"the step cannot keep to {budget}: the device ran out of memory before the step's least "
        f"could be learnt, with {format_bytes(step.held.total)} held at its start. "
        f"{step.session.advice()}"
    )
