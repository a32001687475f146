"""The optimizer's step, inside the budget.

The user's own optimizer does the arithmetic. Where its temporaries do not fit, or its parameters
live on the host, it is given a few parameters at a time.
"""

import gc
import weakref
from collections import defaultdict, deque
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from planner.core.errors import InputError
from planner.pytorch_internals import eager
from planner.training.deferred.expressions import Operand
from planner.training.runtime.memory import Retrying
from planner.training.runtime.optimizer_needs import (
    bare_step,
    needs_of,
    slice_bytes,
    steps_each_parameter_alone,
    weights_of,
    with_groups,
    wrapped_by,
)
from planner.training.runtime.session import Session
from planner.training.runtime.transfers import Copy
from planner.training.step.record import SLICES_IN_FLIGHT
from planner.training.tensors import UNSPLIT_REMAINDER, key_of, plain_tensors

Member = tuple[dict[str, Any], Tensor]  # a parameter, with its group

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
_hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
# After a step that an exception cut short: the gradients that have been applied already.
_applied: weakref.WeakKeyDictionary[Optimizer, dict[int, Any]] = weakref.WeakKeyDictionary()


def watch_optimizers(session: Session) -> None:
    _sessions.add(session)
    _hook_all_optimizers()


@cache
def _hook_all_optimizers() -> None:
    def add_own_hook(optimizer: Optimizer, *_: Any) -> None:
        """One of its own runs after those that the user gave it."""
        if optimizer not in _hooked and _owners(optimizer) and not wrapped_by(optimizer):
            _hooked.add(optimizer)
            optimizer.register_step_pre_hook(torch.compiler.disable(_before_step))  # type: ignore[no-untyped-call]

    register_optimizer_step_pre_hook(torch.compiler.disable(add_own_hook))  # type: ignore[no-untyped-call]


def _owners(optimizer: Optimizer) -> list[Session]:
    weights = weights_of(optimizer)
    for session in _sessions:
        if not session.has_trained:
            session.survey()
    found = [s for s in _sessions if any(weight in s.inventory for weight in weights)]
    return sorted(found, key=lambda session: session.last_step, reverse=True)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    """Where it has made the step itself, it hands on an optimizer with nothing left to do."""
    closure, loss = args[1] if args[1:] else kwargs.get("closure"), None
    if not steps_each_parameter_alone(type(optimizer)):
        if closure is None:
            _checked(optimizer)
        return None
    if closure is not None:  # as Lightning's, which runs the whole forward and backward pass
        with torch.enable_grad():
            loss = closure()
    rest = () if closure is None else (lambda: loss,)
    if (session := _checked(optimizer)) and (slices := _slices(session, optimizer)):
        with (
            eager.unwatched(),
            Retrying(session.guard) if session.guard.is_active else nullcontext(),
        ):
            _step_slices(session, optimizer, slices)
        return (with_groups(optimizer, [], optimizer.state), *rest), {}
    return (args[0], *rest), {}


def _checked(optimizer: Optimizer) -> Session | None:
    """Raises before any weight changes, if the run cannot keep to its budget."""
    weights = [weight for weight in weights_of(optimizer) if weight.grad is not None]
    if not weights or not _owners(optimizer):
        return None
    if not any(session.has_trained for session in _owners(optimizer)):
        gc.collect()
        if any(session.is_module for session in _owners(optimizer)):
            raise InputError(
                "the optimizer is about to change weights that planner.compile was given, but no "
                "plan has run: their gradients came from the original model, or from its layers "
                "called one by one. Train the model that planner.compile returned"
            )
        return None
    session = _owners(optimizer)[0]
    session.adopt_optimizer(optimizer)
    if Operand.living:  # logits that are still held need the weights as they were
        keys = set(map(key_of, plain_tensors(weights)))
        for operand in list(Operand.living):
            operand.before_writes(keys, to_host=True)
    torch.autograd.graph.increment_version(weights)  # a fused step leaves no such sign
    return session


def _slices(session: Session, optimizer: Optimizer) -> list[list[Member]] | None:
    """None where the optimizer can step as it is."""
    if session.outcome is None:
        return None
    hosted, done = session.streamer.hosted, _applied.get(optimizer, {})
    members = [(g, w) for g in optimizer.param_groups for w in g["params"] if w.grad is not None]
    held = session.residents()
    free = session.outcome.budget - held.total - session.outcome.margin
    is_streamed = any(id(weight) in hosted for _, weight in members)
    if (
        not (is_streamed or done)
        and 2 * held.update.whole <= free
        and not session.is_near_cap(held)
    ):
        return None
    slices: list[list[Member]] = [[]]
    size, most = 0, free // (SLICES_IN_FLIGHT + 1 if is_streamed else 2)
    for group, weight in members:
        if done.get(id(weight)) != _mark_of(weight):
            own = _bytes_of(session, optimizer, weight)
            if slices[-1] and size + own > most:
                slices, size = [*slices, []], 0
            slices[-1].append((group, weight))
            size += own
    return slices


def _mark_of(weight: Tensor) -> Any:
    return id(weight.grad), eager.version_of(weight.grad)  # type: ignore[arg-type]


def _bytes_of(session: Session, optimizer: Optimizer, weight: Tensor) -> int:
    needs = needs_of(optimizer, weight, session.device)
    size = slice_bytes(needs, weight, session.device, id(weight) in session.streamer.hosted)
    return size + size // max(weight.nbytes, 1) * UNSPLIT_REMAINDER * (
        weight.nbytes > UNSPLIT_REMAINDER
    )


class _Slice:
    """Some parameters with their gradients and state, of which those on the host are copies."""

    def __init__(self, session: Session, optimizer: Optimizer, members: list[Member]) -> None:
        self._session, self._optimizer, self.members = session, optimizer, members
        self.size = sum(_bytes_of(session, optimizer, weight) for _, weight in members)
        self._state: dict[Tensor, Any] = defaultdict(dict)
        self._stepped: list[Tensor] = []
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._copy: Copy | None = None

    def fetch(self) -> None:
        for group, weight in self.members:
            if id(weight) not in self._session.streamer.hosted:
                self._stepped.append(weight)
                self._state[weight] = self._optimizer.state[weight]
                continue
            self._stepped.append(twin := torch.nn.Parameter(self._fetched(weight.data)))
            twin.grad = self._fetched(weight.grad)
            counts_on_device = bool(group.get("fused") or group.get("capturable"))
            for name, value in self._optimizer.state.get(weight, {}).items():
                if isinstance(value, Tensor):
                    is_moved = (
                        value.dim() or counts_on_device or (name != "step" and not weight.dim())
                    )
                    value = self._fetched(value) if is_moved else value.clone()
                self._state[twin][name] = value
        self._copy, self._pairs = Copy(self._pairs, self._session.device), []

    def _fetched(self, source: Any) -> Tensor:
        self._pairs.append((source, torch.empty_like(source, device=self._session.device)))
        return self._pairs[-1][1]

    def step(self) -> None:
        assert self._copy
        self._copy.wait()
        groups: dict[int, dict[str, Any]] = {}
        for (group, _), weight in zip(self.members, self._stepped, strict=True):
            groups.setdefault(id(group), {**group, "params": []})["params"].append(weight)
        bare_step(type(self._optimizer))(
            with_groups(self._optimizer, list(groups.values()), self._state)
        )

    def send(self) -> None:
        pool, pairs = self._session.pool, []
        for (_, weight), twin in zip(self.members, self._stepped, strict=True):
            if twin is weight:
                continue
            pairs.append((twin.data, weight.data))
            state = self._optimizer.state[weight]
            for name, value in self._state[twin].items():
                if isinstance(value, Tensor) and value.is_cuda:
                    old = state.get(name)
                    is_reusable = isinstance(old, Tensor) and old.is_cpu and old.is_pinned()
                    pairs.append((value, value := old if is_reusable else pool.like(value)))
                state[name] = value
        self._copy, self._stepped = Copy(pairs, self._session.device), []
        self._state.clear()

    def finish(self) -> None:
        if self._copy:
            self._copy.wait()


def _step_slices(session: Session, optimizer: Optimizer, slices: list[list[Member]]) -> None:
    assert session.outcome
    hosted, done = session.streamer.hosted, _applied.setdefault(optimizer, {})
    if (found := getattr(optimizer, "found_inf", None)) is not None:
        found.clamp_(max=1)  # GradScaler adds one for each device, and fused kernels skip only at 1
    session.pool.reserve(
        [
            weight.nbytes
            for members in slices
            for _, weight in members
            if id(weight) in hosted and not optimizer.state.get(weight)
            for _ in range(
                round(needs_of(optimizer, weight, session.device).state / max(weight.nbytes, 512))
            )
        ]
    )
    free = session.outcome.budget - session.residents().total - session.outcome.margin
    waiting = deque(_Slice(session, optimizer, members) for members in slices)
    arrived: deque[_Slice] = deque()
    leaving: deque[_Slice] = deque()
    try:
        while waiting or arrived:
            while waiting and len(arrived) < 2:
                while leaving and (
                    len(leaving) > 1
                    or sum(s.size for s in [*arrived, *leaving]) + waiting[0].size > free
                ):
                    leaving.popleft().finish()
                if arrived and arrived[0].size + waiting[0].size > free:
                    break
                arrived.append(waiting.popleft())
                arrived[-1].fetch()
            leaving.append(current := arrived.popleft())
            current.step()
            current.send()
            done |= {id(weight): _mark_of(weight) for _, weight in current.members}
        del _applied[optimizer]
    finally:
        for piece in [*arrived, *leaving]:
            piece.finish()
        if hosted:
            torch.cuda.current_stream(session.device).synchronize()  # the host may read them now
