"""One training step, from its first call to the end of its backward pass.

It follows the plan of the last step that began alike, for as long as that applies. Without one,
each graph keeps only its checkpoints and runs its backward pass by itself, which needs the least
memory. The step is recorded either way, and the record is what the next plan is made from.
"""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from planner.core.errors import BudgetError
from planner.pytorch_internals import autograd, eager
from planner.pytorch_internals.dispatch import never_compile
from planner.training.deferred.expressions import Operand
from planner.training.deferred.tensors import held_by
from planner.training.policy import Outlook
from planner.training.runtime import ranks
from planner.training.runtime.log import StepLog
from planner.training.runtime.runs import Run
from planner.training.runtime.session import Session
from planner.training.step.outcomes import Outcome
from planner.training.step.plans import alone, sendable
from planner.training.step.program import Program
from planner.training.step.record import Record, Residents
from planner.training.step.script import Script
from planner.training.tensors import UNSPLIT_REMAINDER, bytes_on, key_of, plain_tensors

_TOLERANCE = 0.002  # of the budget, by which eager code may exceed what was planned for
_DOUBT = 0.01  # of the budget, for what an outlook cannot see and the step's trace will
_NEAR = 0.05  # of the budget
_OVERSIZED_BYTES = 4 * UNSPLIT_REMAINDER
_UNSEEN_LOSS_COPIES = 4  # of a result, for a loss outside the call, where there are no counters


class Step:
    def __init__(self, session: Session, held: Residents) -> None:
        self.session, self.held, self.guard = session, held, session.guard
        self.log = StepLog(session.device, session.weight_of)
        self.runs: list[weakref.ref[Run]] = []
        self.group: Any = None  # of the processes that share its verdict
        self.is_distributed = self.in_backward = self.is_over = False
        self.plain: tuple[int, int] | None = None  # of a graph that was cut, as it was before
        self.is_split = False
        self.cleanups: list[Callable[[], None]] = []  # for when no backward pass can come
        self.holds_whole_logits = False  # which the user's code asked for, outside the budget
        self.first_node, self._node_numbers = autograd.nodes_made(), list[int]()
        self._planned: Outcome | None = None
        self._script: Script | None = None
        self._next_backward = 0
        self._unsettled: list[int] = []  # graphs whose inputs the user's code may yet let go of
        self._is_tight = False
        self._measured: list[BudgetError] | None = None  # takes a verdict in place of the user
        self._kept = self._checkpoints = self._carried = 0
        self.guard.shortfall = self.guard.gaps = self.guard.gaps_made = 0
        self.use_guard()
        if (last := session.outcome) and eager.backward_pass() is None:
            lasting = held.total - held.to_come - sum(held.gradients.values())
            self.guard.prepare(lasting, min(last.budget, last.plain[0]), held.to_come)
        self._counters = self.guard.counters()  # as they were when a call last returned
        self._peak_before, self._live_at_return = self._counters["peak"], 0

    def use_guard(self) -> None:
        session, inventory, step = self.session, self.session.inventory, weakref.ref(self)
        is_known = session.highest_plain or not session.policy.budget.is_share
        self.guard.budget = session.budget_bytes() if is_known else None
        self.guard.evict = lambda size: living.evict(size) if (living := step()) else None
        self.guard.movable = lambda: inventory.everything() + (s.movable() if (s := step()) else [])
        session.streamer.on_fetch = lambda size: s.log.note_held(size) if (s := step()) else None

    @property
    def is_open(self) -> bool:
        """Whether a further call would come before this step's backward pass."""
        pairs = zip(self.runs, self.log.entries, strict=True)
        is_whole = all(run() is not None for run, entry in pairs if entry.program.backward)
        return is_whole and not (self.in_backward or self.is_over)

    @property
    def is_planned(self) -> bool:
        return self._planned is not None

    def outlook(self, own: Program | None = None, repeats: int = 0, beside: int = 0) -> Outlook:
        """For work that is about to run, which `repeats` more like it follow.

        `beside` is what it and the rest of the step would add to the plain peak.
        """
        session, log = self.session, self.log
        now = self.held.total + log.live_bytes + sum(eager.unwatched for eager in log.eager)
        later = 0  # the gradients that exist by the time of its backward pass
        if torch.is_grad_enabled() or self.runs:
            excluded = {weight.identity for weight in log.weights} | self.held.accumulating
            waiting = (w for w in session.inventory.trained if id(w) not in excluded)
            later = (
                bytes_on(session.device, waiting)
                * (own is None or bool(own.backward))
                * (not session.is_sharded)
            )
        lean = plain = 0
        if own and own.backward:
            gradients = own.bytes_of(filter(None, own.gradients)) - own.activation_bytes
            later = max(later - max(gradients, 0), 0)
            at_last = max(later - repeats * gradients, 0)
            each = 0 if session.policy.link else own.activation_bytes
            lean = max(later, at_last + repeats * each)
            plain = max(later, at_last + repeats * (alone(own).kept_bytes + own.activation_bytes))
        lean += now + (0 if session.policy.link else self._checkpoints)
        plain += now + self._kept + self._checkpoints
        budget = session.budget_bytes(plain + self.held.host_bytes + beside)
        lean += session.gaps + session.margin([own] if own else [], budget) + int(_DOUBT * budget)
        return Outlook(budget, lean, plain, self._checkpoints if session.policy.link else 0)

    def has_room(self, size: int) -> bool:
        guard = self.guard
        return not guard.is_active or (
            guard.budget is not None and guard.refresh() + size <= guard.budget
        )

    def fetched_bytes(self, args: Sequence[Any]) -> int:
        found = (self.session.weight_of(arg) for arg in args if isinstance(arg, Tensor))
        return sum(weight.size for weight, is_fetched in found if is_fetched)

    def plain_if_last(self, program: Program) -> tuple[int, int]:
        """The plain peak and time of a step that is this graph alone."""
        return self.session.plans_for(Record.alone(program)).plain(self.held)

    def expects(self, program: Program) -> bool:
        """Whether a plan is being followed in which this graph comes next."""
        session = self.session
        if not self.runs and not self._planned and (plans := session.expected.get(program)):
            outcome = session.outcome_of(
                plans, self.held, session.plains.get(plans.record.programs[0])
            )
            if outcome.peak_bytes <= outcome.budget:
                self._planned, self._script = outcome, outcome.solution.script
                self.guard.budget = outcome.budget
        programs = self._planned.plans.record.programs if self._planned else []
        return programs[len(self.runs) : len(self.runs) + 1] == [program]

    def enter(self, program: Program, args: list[Any]) -> tuple[Run, list[Any]]:
        """Runs a graph's forward pass."""
        session = self.session
        if not self.expects(program):
            self.depart()
        self.settle()
        if program.written:
            self.before_writes(
                [a for n, a in zip(program.inputs, args, strict=True) if n in program.written]
            )
        run = Run(program, args, self.guard, session.pool)
        run.fetched = self.log.before_graph(program, args)
        self._unsettled.append(len(self.runs))
        self.runs.append(weakref.ref(run))
        self._node_numbers.append(autograd.nodes_made())
        args.clear()
        self.guard.refresh()
        if self._script:
            self._take_turn(len(self.runs) - 1)
        else:
            run.execute(program.lean_forward)
        results = run.forward_results(session.streamer)
        self.log.after_graph(results)
        self._admit_eager(len(self.runs), is_forward=True)
        self.is_split |= program.is_split
        if program.backward:
            self._kept += alone(program).kept_bytes
            self._checkpoints += program.bytes_of(program.checkpoints - program.outside)
        return run, results

    def settle(self, is_followed: bool = True) -> None:
        """Takes over the inputs that the user's code has let go of. With a link they then leave."""
        for graph in list(self._unsettled):
            entry = self.log.entries[graph]
            # One that the next graph reads too, as a table of positions, is not worth watching.
            following = {
                at for later in self.log.entries[graph + 1 : graph + 2] for _, at in later.shared
            }
            names = {name for name, at in entry.shared if at not in following}
            names &= entry.program.checkpoints.intersection(entry.program.inputs) - entry.owned
            if run := self.runs[graph]():
                self._take_over(graph, run, names)
            if not is_followed and graph == len(self.runs) - 1:
                continue
            if run and self.session.policy.link and not self._script:
                for name in sendable(self.log.entries[graph]):
                    if name in run.values:
                        run.offload(name, True)
            if not run or names <= self.log.entries[graph].owned:
                self._unsettled.remove(graph)

    def _take_over(self, graph: int, run: Run, names: set[str]) -> None:
        owned = {n: t for n, t in run.sole_inputs(names).items() if self.log.is_shared(t)}
        self.log.hand_over(graph, owned)
        run.own(owned)
        self._checkpoints += run.program.bytes_of(owned)

    def before_writes(self, tensors: Sequence[Tensor]) -> None:
        if keys := set(map(key_of, tensors)):
            for run in self.living():
                run.before_writes(keys)
            for operand in list(Operand.living):
                operand.before_writes(keys)

    def after_eager(self) -> None:
        """Eager code that takes more than it did is given all the room that there is."""
        if self._planned:
            planned, at = self._planned.plans.record.eager, len(self.runs)
            if self.log.eager[-1].peak > planned[at].peak + self._tolerance:
                self.depart()

    def depart(self) -> None:
        if self._planned:
            self._planned = self._script = None
            for run in self.living():
                if not run.is_finished:
                    run.keep_only_checkpoints()
            if self.in_backward:
                self._is_tight = True

    def abandon(self) -> None:
        """A new step begins. This one is merely held, unless its backward pass has raised."""
        if self.in_backward:
            eager.await_backward_thread(self.session.device)
            self.fail()
        self.depart()
        self.in_backward = False
        self.session.streamer.release()

    def fail(self) -> None:
        """No backward pass can follow, and the exception's traceback must not hold the memory."""
        self.is_over = True
        self.log.older.clear()
        self.session.streamer.release()
        for run in self.living():
            run.discard()

    def living(self) -> list[Run]:
        return [run for reference in self.runs if (run := reference())]

    def segment_of(self, node: Any) -> int:
        return 2 * bisect_right(self._node_numbers, autograd.node_number(node))

    def evict(self, size: int) -> None:
        """What is needed last goes first."""
        before = self.guard.refresh()
        self.session.streamer.release()
        size -= before - self.guard.refresh()
        for run in self.living():
            for name, freed in run.idle() if size > 0 else ():
                run.offload(name, False)
                if (size := size - freed) <= 0:
                    return

    def movable(self) -> list[Any]:
        return self.log.movable() + [v for run in self.living() for v in run.values.values()]

    def call_begins(self) -> None:
        """Code between two calls of a step is not watched, but the allocator has counted for it."""
        now, then = self.guard.counters(), self._counters
        freed = self._live_at_return - self.log.live_bytes
        self.log.note_held(max(now["current"] - then["current"] + freed, 0), is_lasting=True)
        self.log.note_held(self._outside_bytes(now))
        self.use_guard()

    def _outside_bytes(self, now: dict[str, int]) -> int:
        """At most what it allocated in all, and at most what takes the process to its peak."""
        then = self._counters
        return max(min(now["allocated"] - then["allocated"], now["peak"] - then["current"]), 0)

    def call_ends(
        self, results: list[Tensor], given: list[Tensor], gives_verdict: bool
    ) -> BudgetError | None:
        """Says if the step is certain not to fit, and its least is known."""
        session, log = self.session, self.log
        self.settle(is_followed=False)
        plain = plain_tensors([*results, *held_by(results)])
        log.note_returned(plain)
        carried = [*plain, *given] if self.guard.is_active else plain
        self._carried = max(self._carried, bytes_on(session.device, carried))
        self._count_older()
        if not self.guard.is_active:  # there the next step counts only what it knows of
            session.inventory.add(map(eager.base_of, plain))
            session.inventory.note_inputs([*given, *map(eager.base_of, given)])
        trained = [tensor for tensor in results if tensor.requires_grad]
        has_loss = any(tensor.numel() == 1 for tensor in trained)
        if not has_loss and not self.guard.is_active:
            sizes = (tensor.nbytes for tensor in plain if tensor.requires_grad)
            log.loss_bytes = _UNSEEN_LOSS_COPIES * max(sizes, default=0)
        self._counters, self._live_at_return = self.guard.counters(), log.live_bytes
        record = log.record()
        if self._planned and not self._planned.plans.record.covers(record, self._tolerance):
            self.depart()
        if not trained and not record.trains:
            self.is_over = True
            return self._verdict(self._outcome(record)) if record.entries else self._overrun(None)
        session.is_split = self.is_split
        session.outcome = outcome = self._planned or self._outcome(record)
        self.guard.budget = outcome.budget
        if self._planned:
            return None
        if not self.in_backward:
            self._choose_lean(outcome)
        # A loss outside the call can only be watched, so that verdict waits for the backward pass.
        return self._verdict(outcome) if gives_verdict and has_loss else None

    def _choose_lean(self, outcome: Outcome) -> None:
        free = outcome.budget - self.held.total - outcome.margin
        self._is_tight = outcome.plans.lean(self.held, free).is_tight

    def _count_older(self) -> None:
        """On a CPU, what the step has read and could not be found beforehand counts too."""
        inventory, older = self.session.inventory, list(self.log.older.values())
        self.log.older.clear()
        if self.session.is_sharded:
            return
        if not self.guard.is_active:
            unknown = [eager.base_of(t) for t in older if eager.base_of(t) not in inventory]
        else:
            unknown = [t for t in older if isinstance(t, torch.nn.Parameter) and t not in inventory]
        if unknown:
            before = inventory.residents(self.session.device, 0, self.session.streamer.hosted)
            inventory.add(unknown)
            after = inventory.residents(self.session.device, 0, self.session.streamer.hosted)
            self.held = replace(after, total=self.held.total + after.total - before.total)
            if after.total > before.total + self._tolerance:
                self.depart()

    def _outcome(self, record: Record) -> Outcome:
        session = self.session
        if self.plain and record.entries:
            session.plains[record.programs[0]] = self.plain
        plain = session.plains.get(record.programs[0]) if record.entries else None
        return session.outcome_of(session.plans_for(record), self.held, plain)

    def _verdict(self, outcome: Outcome) -> BudgetError | None:
        # A share is of training's peak, which may be yet to be seen.
        is_unknown = self.session.policy.budget.is_share and not self.session.highest_plain
        if not outcome.plans.record.trains and (is_unknown or self.holds_whole_logits):
            return None
        free = outcome.budget - self.held.total
        excess = outcome.plans.lean(self.held, free, "least").needed - free
        # A trace errs on the high side, so in a near miss the allocator's own figure decides.
        is_near = self.guard.is_active and excess <= _NEAR * outcome.budget
        is_seen_to_fit = (
            is_near and self.guard.counters()["peak"] + self.held.to_come <= outcome.budget
        )
        if excess > 0 and not (is_seen_to_fit and self.held.update.least <= free // 2):
            return self.session.error(outcome, self._carried, self._measured_peak())
        return self._overrun(outcome)

    def _measured_peak(self) -> int:
        """The allocator's, if this step has raised it."""
        peak = self.guard.counters()["peak"]
        return peak if peak > self._peak_before and not self.holds_whole_logits else 0

    def _overrun(self, outcome: Outcome | None) -> BudgetError | None:
        if self.guard.budget is None or (peak := self._measured_peak()) <= self.guard.budget:
            return None
        return self.session.error(outcome or self._outcome(self.log.record()), self._carried, peak)

    def agreed(self, error: BudgetError | None) -> BudgetError | None:
        if not self.is_distributed:
            return error
        with eager.unwatched():
            return ranks.agreed(error, self.group, self.session.device)

    def backward_begins(self) -> None:
        if self.in_backward:
            return
        self.in_backward, self.is_over = True, False
        self.use_guard()
        self.log.note_dropped()
        eager.after_backward(self._backward_ends)
        if self.guard.is_active:
            outside = self._outside_bytes(self.guard.counters())
            was_planned = self._planned and not self._overrun(self._planned)
            self.log.loss_bytes = self._planned.plans.record.loss_bytes if was_planned else outside  # type: ignore[union-attr]
        self._next_backward = len(self.runs) - 1
        if self._planned and len(self.runs) != len(self._planned.plans.record.entries):
            self.depart()

    def backward(self, run: Run, tangents: list[Any]) -> list[Any]:
        self.backward_begins()
        session, index = self.session, self.runs.index(weakref.ref(run))
        session.streamer.next_turn()
        is_retained = eager.graph_is_retained()
        programs = self.log.entries
        skipped = range(self._next_backward, index, -1)
        if (
            is_retained
            or index > self._next_backward
            or any(programs[at].program.backward for at in skipped)
        ):
            self.depart()
        retained = run.retained() if is_retained else None
        if self.guard.is_active:
            self.log.note_tangents(index, plain_tensors(tangents))
        run.start_backward(tangents, is_retained)
        run.prefetch()
        earlier = (
            r for at in range(index - 1, -1, -1) if (r := self.runs[at]()) and r.program.backward
        )
        if not is_retained and (following := next(earlier, None)):
            following.prefetch()
        self.guard.refresh()
        if self._script:
            for at in range(self._next_backward, index - 1, -1):
                self._take_turn(2 * len(self.runs) - 1 - at)
        else:
            run.execute(alone(run.program).backward(self._is_tight))
        self._next_backward = index - 1
        results = run.backward_results(retained)
        self.log.note_passed([t for t in results if isinstance(t, Tensor)])
        self._admit_eager(index, is_forward=False)
        return results

    def _admit_eager(self, at: int, is_forward: bool) -> None:
        """Eager code cannot be checked operator by operator, so its room is made beforehand."""
        if not self._planned or not self.guard.is_active:
            return
        record = self._planned.plans.record
        segment = record.eager[at]
        size = segment.backward_most + sum(weight.size for weight in segment.weights)
        if is_forward:
            is_last, forward = at == len(record.entries), segment.peak - self.log.storages.total
            size = max(forward, is_last * max(size, record.loss_bytes))
        if size:
            self.guard.admit(size + min(size, _OVERSIZED_BYTES))

    def _take_turn(self, turn: int) -> None:
        for index, instructions in self._script.turns[turn] if self._script else ():
            if run := self.runs[index]():
                run.execute(instructions)

    def _backward_ends(self) -> None:
        session = self.session
        self.in_backward, self.is_over = False, True
        session.streamer.release()
        self.clean_up()
        record, error = self.log.record(is_measured=True), None
        if self._planned:
            session.learn_from_guard(self._planned.budget - self.held.total)
        if self._planned and self._planned.plans.record.covers_backward(record, self._tolerance):
            error = self._overrun(self._planned)
        elif self._next_backward < len(self.runs):
            session.outcome = outcome = replace(self._outcome(record), is_measured=True)
            self.guard.budget = outcome.budget
            if record.entries:
                session.expected[record.programs[0]] = outcome.plans
            error = self._verdict(outcome)
        self.depart()
        self._peak_before = self.guard.counters()["peak"]
        if (error := self.agreed(error)) and self._measured is not None:
            self._measured.append(error)
        elif error:
            for weight in session.inventory.trained:  # or another try would add to these
                if id(weight) not in self.held.accumulating:
                    weight.grad = None
            raise error

    def measured_error(self, loss: Tensor) -> BudgetError | None:
        """Only a backward pass shows what eager nodes take. This step is about to be dropped."""
        self._measured = []
        with suppress(BudgetError, torch.OutOfMemoryError):
            if trained := self.session.inventory.trained:
                torch.autograd.grad(loss, trained, allow_unused=True)
        return self._measured.pop() if self._measured else None

    def clean_up(self) -> None:
        while self.cleanups:
            self.cleanups.pop()()

    @property
    def _tolerance(self) -> int:
        return int((self.guard.budget or 0) * _TOLERANCE)


never_compile(Step._backward_ends)  # a compiled function may run the backward pass itself
