"""One call of a planned model or function, and the eager code that it runs."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from planner.core.errors import BudgetError
from planner.core.units import format_bytes
from planner.pytorch_internals import autograd, compiler, eager
from planner.pytorch_internals.dispatch import OpOverload, never_compile
from planner.recording.pytorch.estimates import operator_costs
from planner.recording.pytorch.operators import describe, tensors_in
from planner.training.runtime.memory import Retrying
from planner.training.runtime.residents import reachable
from planner.training.runtime.session import Session
from planner.training.runtime.steps import Step
from planner.training.tensors import card_of, key_of, plain_tensors

_active = threading.local()


def active_call() -> "Call | None":
    return getattr(_active, "call", None)


class _Watcher(eager.EagerMode):  # type: ignore[no-untyped-call]
    """Notes the operators of a call's eager code, or of one eager segment's backward pass."""

    def __init__(self, step: Callable[[], Step], segment: int | None = None) -> None:
        super().__init__()
        self._step, self._segment = step, segment

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, step = kwargs or {}, self._step()
        operator = describe(function) if isinstance(function, OpOverload) else None
        is_fresh = operator is not None and operator.name == "lift_fresh"  # from torch.tensor()
        is_idle = operator and (operator.is_view or operator.is_bookkeeping) and not is_fresh
        is_forward = self._segment is None
        if is_idle or compiler.is_tracing() or (is_forward and (step.in_backward or step.is_over)):
            return function(*args, **kwargs)
        if operator and is_forward:
            step.before_writes(plain_tensors(operator.written(args, kwargs)))
        result = step.guard.retrying(lambda: function(*args, **kwargs))
        inputs = [] if is_fresh else plain_tensors([*args, *kwargs.values()])
        outputs, workspace = plain_tensors([result]), 0
        if (
            operator
            and operator.is_builtin
            and not types
            and not step.is_planned
            and outputs
            and inputs
        ):
            workspace = operator_costs(
                function, args, kwargs, result, card_of(step.session.device)
            )[1]
        if self._segment is not None:
            step.log.note_backward(self._segment, outputs, set(map(key_of, inputs)), workspace)
        else:
            step.log.note_eager(operator.name if operator else "", inputs, outputs, workspace)
            step.after_eager()
        return result


never_compile(_Watcher.__torch_dispatch__)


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
        return nullcontext() if eager.is_watched() else _Watcher(lambda: self.step)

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

    def finish(self, result: Any) -> None:
        step = self.step
        if step.is_over:
            return
        results = [
            value
            for value in compiler.tree_leaves(result) + reachable(result)
            if isinstance(value, Tensor)
        ]
        with eager.without_torch_function(), eager.running_kernels():
            has_custom_nodes = self._watch_backward(results)
            given = [value for value in reachable(self._arguments) if isinstance(value, Tensor)]
            error = step.call_ends(results, given, eager.backward_pass() is None)
        if any(tensor.requires_grad for tensor in results):
            error = step.agreed(error)
        if error and has_custom_nodes and not step.is_distributed:
            # Only running them shows what they take. This graph is about to be dropped anyway.
            loss = next(t for t in results if t.requires_grad and t.numel() == 1)
            with suppress(torch.OutOfMemoryError):
                torch.autograd.grad(loss, self.session.inventory.trained, allow_unused=True)
        if error:
            step.fail()
            raise error

    def _watch_backward(self, results: list[Tensor]) -> bool:
        """Says whether any of the eager nodes is an `autograd.Function` of the user's."""
        step, has_custom_nodes = self.step, False
        pending, seen = [tensor.grad_fn for tensor in results], set()
        hooks: dict[int, tuple[Callable[..., None], ...]] = {}
        while pending:
            node = pending.pop()
            if (
                node is None
                or node in seen
                or not node.next_functions
                or autograd.node_number(node) < self.first_node
            ):
                continue
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if eager.is_compiled_node(node) or eager.home_of(node).startswith("planner."):
                continue
            has_custom_nodes |= eager.is_custom_node(node)
            if (segment := step.segment_of(node)) not in hooks:
                hooks[segment] = _backward_hooks(step, segment)
            node.register_prehook(hooks[segment][0])
            node.register_hook(hooks[segment][1])
            leaves = (getattr(following, "variable", None) for following, _ in node.next_functions)
            if step.guard.is_active and any(isinstance(w, Parameter) and w.is_cuda for w in leaves):
                node.register_hook(hooks[segment][2])
        return has_custom_nodes


def _backward_hooks(step: Step, segment: int) -> tuple[Callable[..., None], ...]:
    watcher = _Watcher(lambda: step, segment)

    def before(*_: Any) -> None:
        step.backward_begins()
        watcher.watch_node()

    def after(*_: Any) -> None:
        watcher.leave_node()

    def before_sums(*_: Any) -> None:
        """A tied weight's sum takes new memory. Autograd drops the mode when the node is done."""
        Retrying(step.guard).watch_node()

    for hook in (hooks := (before, after, before_sums)):
        never_compile(hook)
    return hooks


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
        step = Step(self.session, held)
        ddp = eager.running_ddp()
        step.is_distributed = not is_nested and (ddp is not None or self.session.is_sharded)
        step.group = ddp.process_group if ddp else None
        if not is_nested:
            self._step = weakref.ref(step)
        return step

    def call(self, work: Callable[[Call], Any], arguments: Any) -> Any:
        if call := active_call():  # it is part of a larger call
            return work(call)
        call = Call(self, arguments)
        try:
            with self._opened(call):
                result = work(call)
            call.finish(result)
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
            stack.enter_context(_Watcher(lambda: call.step))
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
