"""Watching the eager code of a call, in both passes, and the sums that autograd makes for it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from planner.pytorch_internals import autograd, compiler, eager
from planner.pytorch_internals.dispatch import OpOverload, never_compile
from planner.recording.pytorch.estimates import operator_costs
from planner.recording.pytorch.operators import describe
from planner.training.runtime.steps import Step
from planner.training.tensors import card_of, key_of, plain_tensors, span_length

_ADD = torch.ops.aten.add.Tensor
_MOST_REMEMBERED = 10_000
_workspaces: dict[Any, int] = {}


class Watcher(eager.EagerMode):  # type: ignore[no-untyped-call]
    """Notes the operators of a call's eager code, or of one eager segment's backward pass."""

    def __init__(self, step: Callable[[], Step], segment: int | None = None) -> None:
        super().__init__()
        self._step, self._segment = step, segment
        self.spare: Container[int] = ()  # the storages of gradients that a sum may overwrite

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
        if function is _ADD and self._may_overwrite(*args, **kwargs):
            return args[1].add_(args[0])
        if operator and is_forward:
            step.before_writes(plain_tensors(operator.written(args, kwargs)))
        result = step.guard.retrying(lambda: function(*args, **kwargs))
        inputs = [] if is_fresh else plain_tensors([*args, *kwargs.values()])
        outputs, workspace = plain_tensors([result]), 0
        if operator and operator.is_builtin and not types and inputs and outputs:
            layouts = (*((t.shape, t.stride(), t.dtype, t.device) for t in inputs + outputs),)
            if (key := (function, layouts)) not in _workspaces:
                if len(_workspaces) > _MOST_REMEMBERED:
                    _workspaces.clear()
                card = card_of(step.session.device)
                _workspaces[key] = operator_costs(function, args, kwargs, result, card)[1]
            workspace = _workspaces[key]
        if self._segment is not None:
            step.log.note_backward(self._segment, outputs, set(map(key_of, inputs)), workspace)
        else:
            step.log.note_eager(operator.name if operator else "", inputs, outputs, workspace)
            step.after_eager()
        return result

    def _may_overwrite(self, total: Tensor, new: Any, **alpha: Any) -> bool:
        is_spare = type(new) is Tensor and new.layout == torch.strided and key_of(new) in self.spare
        is_alike = is_spare and type(total) is Tensor and total.layout == new.layout
        return is_alike and (total.shape, total.dtype) == (new.shape, new.dtype) and not alpha


never_compile(Watcher.__torch_dispatch__)


def watch_backward(step: Step, results: list[Tensor], first_node: int) -> None:
    """Hooks the nodes that a call has made.

    Autograd sums gradients in place only where Python has not seen their storage. So the sums that
    involve eager code are watched too, and are made in the newer gradient where that is safe.
    """
    nodes = {node: _is_eager(node) for node in _nodes_behind(results, first_node)}
    senders = defaultdict(list)
    for node in nodes:
        for edge in node.next_functions:
            if edge[0] is not None and edge[0].next_functions:
                senders[edge].append(node)
    meeting = (some for some in senders.values() if len(some) > 1 and any(map(nodes.get, some)))
    summing = {node for some in meeting for node in some}
    watched = {w.identity for part in step.log.eager for w in part.weights if not w.on_host}
    by_segment: dict[int, _Hooks] = {}
    for node, is_eager in nodes.items():
        leaves = (getattr(following, "variable", None) for following, _ in node.next_functions)
        sums = node in summing or not watched.isdisjoint(map(id, leaves))
        if not (is_eager or sums):
            continue
        if (segment := step.segment_of(node)) not in by_segment:
            by_segment[segment] = _hooks(step, segment)
        hooks = by_segment[segment]
        if is_eager:
            node.register_prehook(hooks.watch)
        is_users = is_eager and eager.home_of(node)  # it may keep the gradients that it returns
        node.register_hook(hooks.leave if not sums else hooks.watch if is_users else hooks.sum)


def _nodes_behind(results: list[Tensor], first_node: int) -> Iterator[Any]:
    pending, seen = [tensor.grad_fn for tensor in results], set()
    while pending:
        node = pending.pop()
        is_inner = node is not None and node not in seen and node.next_functions
        if is_inner and autograd.node_number(node) >= first_node:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]  # type: ignore[union-attr]
            yield node


def _is_eager(node: Any) -> bool:
    return not (eager.is_compiled_node(node) or eager.home_of(node).startswith("planner."))


class _Hooks(NamedTuple):
    """Autograd drops a mode that is still on when a node and its sums are done."""

    watch: Callable[..., None]
    leave: Callable[..., None]
    sum: Callable[..., None]


def _hooks(step: Step, segment: int) -> _Hooks:
    watcher = Watcher(lambda: step, segment)

    def watch(*_: Any) -> None:
        step.backward_begins()
        watcher.spare = ()
        watcher.watch_node()

    def leave(*_: Any) -> None:
        watcher.leave_node()

    def before_sums(made: Sequence[Any], given: Sequence[Any]) -> None:
        watch()
        if not torch.is_grad_enabled():
            watcher.spare = _spare(made, given)

    for hook in (hooks := _Hooks(watch, leave, before_sums)):
        never_compile(hook)
    return hooks


def _spare(made: Sequence[Any], given: Sequence[Any]) -> set[int]:
    """The storages of a node's results that it has made itself, each for one edge."""
    uses = Counter(map(key_of, plain_tensors([*made, *given])))
    dense = (t for t in made if type(t) is Tensor and t.layout == torch.strided)
    return {
        key_of(tensor)
        for tensor in dense
        if uses[key_of(tensor)] == 1
        and tensor.nbytes
        == tensor.untyped_storage().nbytes()
        == span_length(tensor) * tensor.itemsize
        and eager.is_sole_user(tensor)
    }
