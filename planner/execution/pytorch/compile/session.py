"""What one compiled function remembers between calls: its budget, and the plans that it has."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from planner.core.budget import Budget
from planner.execution.pytorch.compile import convolutions, holdings
from planner.execution.pytorch.compile.ledger import Account, Ledger
from planner.execution.pytorch.compile.planning import Link, Plans, Room, Solution
from planner.execution.pytorch.compile.program import Program
from planner.pytorch_internals.compiler import without_modes

_MOST_ACCOUNTS, _MOST_VARIANTS = 64, 1024
_TOLERANCE = 0.005  # of the budget, by which eager code may exceed what was planned for
# A split changes the rounding, so it has to earn its place.
_DEAR_OVERHEAD = 0.10
_LARGE_LOGITS, _LEAST_LOGITS = 0.10, 0.02  # of the plain peak: to save time, and to fit at all


class Kernels(NamedTuple):
    """How a call is compiled. Each change costs another compile, so it is made only at need."""

    splitting: bool = False  # the loss head
    # Each of Inductor's loops for a CPU is a kernel of its own, and may read a large input again.
    last_resort: bool = False


class Restart(Exception):  # noqa: N818
    """The call is to start again, with the session's new kernels."""


@dataclass(frozen=True)
class Start:
    """The memory at the start of a call."""

    device: torch.device
    held: int
    accumulating: bool
    counted: frozenset[int] = frozenset()  # the tensors that were reached, by identity


@dataclass(frozen=True)
class Outcome:
    solution: Solution
    room: Room
    plain_bytes: int
    overhead: float


class Session:
    def __init__(
        self,
        budget: Budget | None,
        optimizer: holdings.OptimizerLike | None,
        link: Link,
        split: bool | None,
    ) -> None:
        self._budget, self._optimizer, self._link = budget, optimizer, link
        if isinstance(optimizer, type):  # the caller has none yet, as with Trainer
            hook = register_optimizer_step_post_hook(partial(_note_step, weakref.ref(self)))
            weakref.finalize(self, hook.remove)
        self.kernels = Kernels(splitting=bool(split))
        self.uses_inductor = False
        self._chooses_split, self._splits_convolutions = split is None, split is not False
        self._variants: dict[Program, Program] = {}
        self.loss_is_apart = False  # a graph break that splitting avoids comes before the loss
        self.expected: dict[Program, Plans] = {}  # by the first graph of the call
        self.planned: weakref.WeakSet[Program] = weakref.WeakSet()
        self.outcome: Outcome | None = None
        self.roots: Any = ()  # from which the function's own tensors can be reached
        self._plans: dict[Account, Plans] = {}
        self._reached: list[weakref.ref[torch.Tensor]] = []
        self._unreached: list[weakref.ref[torch.Tensor]] = []  # read by the last call all the same
        self._device = torch.device("cpu")
        self._state_bytes: int | None = None
        self._highest_plain = 0
        self._saw_loss = self._can_do_unsplit = False
        self._before_restart: tuple[float, float] | None = None  # the plain peak and cost
        self._scales = 1.0, 1.0  # from those of these kernels to those of torch.compile's own

    @property
    def may_restart(self) -> bool:
        return self._may_split or self._has_last_resort

    @property
    def _may_split(self) -> bool:
        return self._chooses_split and not self.kernels.splitting

    @property
    def _has_last_resort(self) -> bool:
        return self.uses_inductor and self._device.type == "cpu" and not self.kernels.last_resort

    @property
    def tolerance(self) -> int:
        return int(self.outcome.room.budget * _TOLERANCE) if self.outcome else 0

    def start(self, *arguments: Any) -> Start:
        if self._device.type == "cpu" or not self.outcome:
            found = holdings.reachable(self.roots, arguments)
            tensors = [value for value in found if isinstance(value, torch.Tensor)]
            if not self.outcome:
                self.loss_is_apart = any(map(holdings.warns_before_loss, found))
            self._reached = [weakref.ref(tensor) for tensor in tensors]
            self._device = holdings.main_device(tensors + _living(self._unreached))
        tensors, device = _living(self._reached + self._unreached), self._device
        weights = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
        state = holdings.reachable(self._optimizer)
        if device.type == "cpu":
            held = holdings.bytes_with_gradients(tensors + state, device)
        else:
            held = holdings.held_on_gpu(device)
        held += self._state_to_come(weights, state, device)
        accumulating = all(weight.grad is not None for weight in weights)
        return Start(device, held, accumulating, frozenset(map(id, _living(self._reached))))

    def with_older(self, start: Start, older: Sequence[torch.Tensor]) -> Start:
        """Counts the tensors that the call read and that could not be found beforehand."""
        if start.device.type != "cpu":
            return start
        before = _living(self._reached + self._unreached)
        unreached = [tensor for tensor in older if id(tensor) not in start.counted]
        self._unreached = [weakref.ref(tensor) for tensor in unreached]
        if not unreached:
            return start
        sizes = [
            holdings.bytes_with_gradients(t, start.device) for t in (before, before + unreached)
        ]
        return replace(start, held=start.held + sizes[1] - sizes[0])

    def plans_for(self, account: Account) -> Plans:
        self._plans[account] = self._plans.pop(account, Plans(account, self._link))
        if len(self._plans) > _MOST_ACCOUNTS:
            oldest = self._plans.pop(next(iter(self._plans)))
            self.expected = {first: p for first, p in self.expected.items() if p is not oldest}
        return self._plans[account]

    def room(self, plans: Plans, start: Start) -> Room:
        """A share is of the highest plain peak so far, so a short batch is not held to less."""
        if self._budget is None:
            self._budget = Budget.parse(holdings.capacity(start.device))
        self._highest_plain = max(self._highest_plain, self._plain_bytes(plans, start))
        return Room(self._budget.bytes_of(self._highest_plain), start.held, start.accumulating)

    def adopt(self, plans: Plans, start: Start) -> Solution:
        room = self.room(plans, start)
        solution = plans.best(room)
        programs = {entry.program for entry in plans.account.entries}
        self.planned.update(whole for whole, used in self._variants.items() if used in programs)
        if plans.account.entries:
            self.expected[plans.account.entries[0].program] = plans
        cost = plans.plain(start.accumulating).cost
        overhead = (cost + solution.added_cost) / max(cost * self._scales[1], 1) - 1
        self.outcome = Outcome(solution, room, self._plain_bytes(plans, start), max(overhead, 0))
        return solution

    def variant_of(
        self, program: Program, start: Start, ledger: Ledger, args: Sequence[Any]
    ) -> Program:
        """The program itself, unless it can fit only with its convolutions split."""
        if program not in self._variants:
            variant = program
            if (
                self._splits_convolutions
                and program.backward
                and convolutions.has_wasteful(program)
            ):
                plans = self.plans_for(ledger.preview(program, args))
                if not plans.fits(self.room(plans, start)):
                    with without_modes():
                        variant = convolutions.in_parts(program, start.device)
            if len(self._variants) >= _MOST_VARIANTS:
                del self._variants[next(iter(self._variants))]
            self._variants[program] = variant
        return self._variants[program]

    def consider_split(
        self, start: Start, ledger: Ledger, program: Program, args: Sequence[Any], logits_bytes: int
    ) -> None:
        """Raises Restart, before the graph runs, if its logits are in the way."""
        if not self._may_split or not program.backward:
            return
        is_share = self._budget is not None and self._budget.is_share
        if not logits_bytes and (is_share or not self.loss_is_apart):
            return
        plans = self.plans_for(ledger.preview(program, args))
        room, plain = self.room(plans, start), plans.plain(start.accumulating)
        if 0 < logits_bytes < _LEAST_LOGITS * plain.live_bytes:
            return
        self._saw_loss, self._can_do_unsplit = True, False
        if not logits_bytes:  # they are this graph's result, and the loss is the next graph
            serves = ledger.live_bytes + program.lean.forward[0].workspace <= room.free
        else:
            self._can_do_unsplit = plans.fits(room)
            serves = self._can_do_unsplit and (
                logits_bytes < _LARGE_LOGITS * plain.live_bytes
                or plans.best(room).added_cost <= _DEAR_OVERHEAD * plain.cost
            )
        if not serves:
            self._restart(self.kernels._replace(splitting=True), plans, start)

    def try_other_kernels(self, plans: Plans, start: Start) -> None:
        """For a call that cannot fit. Raises Restart if there are any that may."""
        if self._may_split and self._saw_loss:
            self._restart(self.kernels._replace(splitting=True), plans, start)
        if self._has_last_resort:
            self._restart(self.kernels._replace(last_resort=True), plans, start)

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        """The first optimizer to step on the weights takes the place of its class."""
        if isinstance(self._optimizer, type) and optimizer.state:
            ours = set(map(id, _living(self._reached + self._unreached)))
            if any(id(weight) in ours for weight in optimizer.state):
                self._optimizer, self._state_bytes = optimizer, 0

    def stop_splitting(self) -> None:
        """The caller needs the logits, so a split would only make them twice."""
        if self._can_do_unsplit:
            self.kernels, self._chooses_split, self._scales = Kernels(), False, (1.0, 1.0)

    def _restart(self, kernels: Kernels, plans: Plans, start: Start) -> NoReturn:
        plain, scales = plans.plain(start.accumulating), self._scales
        self._before_restart = plain.live_bytes * scales[0], plain.cost * scales[1]
        self.kernels = kernels
        raise Restart

    def _plain_bytes(self, plans: Plans, start: Start) -> int:
        plain = plans.plain(start.accumulating)
        if self._before_restart:
            (peak, cost), self._before_restart = self._before_restart, None
            self._scales = peak / plain.live_bytes, cost / plain.cost
        return start.held + int(plain.live_bytes * self._scales[0])

    def _state_to_come(
        self, weights: list[torch.Tensor], state: list[torch.Tensor], device: torch.device
    ) -> int:
        if self._optimizer is None:
            return 0
        if self._state_bytes is None:
            self._state_bytes = holdings.state_bytes(self._optimizer, weights, device)
        return max(self._state_bytes - sum(tensor.nbytes for tensor in state), 0)


def _note_step(session: weakref.ref[Session], optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if living := session():
        living.note_step(optimizer)


def _living(references: Sequence[weakref.ref[torch.Tensor]]) -> list[torch.Tensor]:
    return [tensor for reference in references if (tensor := reference()) is not None]
