"""One call of a compiled function, from its first graph to the end of its backward pass."""

import warnings
import weakref
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from types import CodeType
from typing import Any

import torch

from planner.core.errors import BudgetError
from planner.execution.pytorch.compile.ledger import Ledger, key_of
from planner.execution.pytorch.compile.planning import Plans
from planner.execution.pytorch.compile.program import Program
from planner.execution.pytorch.compile.script import Script, on_host
from planner.execution.pytorch.compile.session import Session, Start
from planner.execution.pytorch.compile.tensors import copy_of
from planner.pytorch_internals.compiler import graph_is_retained, version_of


class Visit:
    """One run of a graph. Autograd keeps it alive for as long as a backward pass may come."""

    def __init__(self, call: "Call", program: Program, args: Sequence[Any]) -> None:
        self.call, self.program, self.index = call, program, len(call.visits)
        self.values: dict[str, Any] = dict(zip(program.inputs, args, strict=True))
        self.track: Sequence[CodeType] = ()
        self.done = 0  # pieces of the track
        self._versions: list[tuple[torch.Tensor, int]] = []

    def run(self, code: CodeType) -> None:
        with nullcontext() if self.program.gpu is None else torch.cuda.device(self.program.gpu):
            exec(code, self.program.namespace, self.values)

    def run_until(self, pieces: int) -> None:
        while self.done < min(pieces, len(self.track)):
            self.done += 1
            self.run(self.track[self.done - 1])

    def forward_results(self) -> list[Any]:
        results, program = list(self.values.pop("results")), self.program
        visible = [self.values[name] for name in program.inputs if name in program.seeds]
        outputs = zip(program.outputs, results, strict=False)
        visible += [
            result.detach()
            for name, result in outputs
            if name in program.seeds and isinstance(result, torch.Tensor)
        ]
        self._versions = [(t, version_of(t)) for t in visible if isinstance(t, torch.Tensor)]
        return results

    def keep_contents(self, storages: set[int]) -> None:
        """Copies the inputs that it still needs and that a later part of the call will change."""
        for name in self.program.seeds.intersection(self.program.inputs, self.values):
            old = self.values[name]
            if isinstance(old, torch.Tensor) and key_of(old) in storages:
                self.values[name] = copy_of(old)
                self._versions = [entry for entry in self._versions if entry[0] is not old]

    def seeds(self) -> dict[str, Any]:
        values = self.values
        return {
            name: values[name] if name in values else values[on_host(name)].fetch().wait()
            for name in self.program.seeds
        }

    def switch_to(self, script: Script) -> None:
        """From the seeds alone, with a plan whose forward pass would have left just those."""
        self.track, self.done = script.tracks[self.index], script.after_forward[self.index]

    def backward(self, tangents: list[Any]) -> list[Any]:
        for tensor, version in self._versions:
            if version_of(tensor) != version:
                raise RuntimeError(
                    f"a tensor of shape {list(tensor.shape)} that the backward pass needs has been "
                    "modified by an inplace operation since the forward pass. Under "
                    "planner.compile that goes for every weight, and at the tightest budgets for "
                    "every input, as steps are repeated"
                )
        self.call.finish(None)  # the compiled function may itself have called `backward`
        retained = None
        if graph_is_retained():
            retained = {
                name: copy_of(value) if self._may_be_overwritten(name, value) else value
                for name, value in self.seeds().items()
            }
        else:
            self._versions = []
        self.values.update(zip(self.program.tangents, tangents, strict=True))
        tangents.clear()
        self.call.take_turn(2 * len(self.call.visits) - 1 - self.index)
        self.run_until(len(self.track))
        results, self.values = list(self.values["results"]), retained or {}
        if retained is not None:
            self.call.script = None  # from here on, each graph goes alone
            self.switch_to(self.call.lean_script())
        return results

    def _may_be_overwritten(self, name: str, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and name not in self.program.outside


class Call:
    """It follows the plan of the last call that began alike, for as long as that applies.

    A new graph that seems to be the whole call is planned before it runs. In any other call without
    a plan, each graph keeps only its seeds. The plan is then made when the call returns and all its
    graphs are known, and the backward pass makes again what it needs.
    """

    def __init__(self, session: Session, start: Start, ledger: Ledger) -> None:
        self.session, self.start, self.ledger = session, start, ledger
        self.visits: list[weakref.ref[Visit]] = []
        self.script: Script | None = None
        self.finished = self._has_warned = False
        self._plans: Plans | None = None

    def enter(
        self, program: Program, args: list[Any], logits_bytes: int, may_be_all: bool
    ) -> tuple[Visit, list[Any]]:
        """Runs a graph's forward pass.

        `logits_bytes` is above 0 if it has a loss to split, and `may_be_all` says that no graph
        break ended it.
        """
        program = self.session.variant_of(program, self.start, self.ledger, args)
        if not self.visits:
            self._expect(program)
        elif self.script and not self._is_expected(program):
            self._depart()
        if not self.script and not self.ledger.has_written:
            self.session.consider_split(self.start, self.ledger, program, args, logits_bytes)
        if not (self.script or self.visits) and may_be_all and program.backward:
            self._plans = self.session.plans_for(self.ledger.preview(program, args))
            with suppress(BudgetError):  # a share may yet grow, if more graphs follow
                self._adopt(self._plans)
        self.ledger.before_graph(program, args)
        visit = Visit(self, program, args)
        self.visits.append(weakref.ref(visit))
        self.ledger.readers.append(self.visits[-1])
        args.clear()
        if self.script:
            visit.track = self.script.tracks[visit.index]
            self.take_turn(visit.index)
        else:
            visit.run(program.lean_code)
        results = visit.forward_results()
        self.ledger.after_graph(results)
        return visit, results

    def take_turn(self, turn: int) -> None:
        for index, pieces in self.script.turns[turn] if self.script else ():
            if visit := self.visits[index]():
                visit.run_until(pieces)

    def finish(self, result: Any) -> None:
        """Raises BudgetError if no backward pass can keep to the budget."""
        if self.finished:
            return
        self.finished = True
        account = self.ledger.close(result)
        assumed, tolerance = self.start.held, self.session.tolerance
        self.start = self.session.with_older(self.start, self.ledger.take_older())
        if self.script and self._plans:
            if (
                self._plans.account.covers(account, tolerance)
                and self.start.held <= assumed + tolerance
            ):
                return
            self._depart()
        if not account.trains:
            return
        self._plans = self.session.plans_for(account)
        self.script = self.lean_script()
        self.session.adopt(self._plans, self.start)
        for visit in self._living():
            visit.switch_to(self.script)

    def on_logits_used(self) -> None:
        if self._living() and not self._has_warned:
            self._has_warned = True
            self.session.stop_splitting()
            warnings.warn(
                "the logits were read before the backward pass, so they were computed after all, "
                "outside the budget. Read them after it, or pass split=False to planner.compile",
                stacklevel=2,
            )

    def lean_script(self) -> Script:
        assert self._plans
        return self._plans.lean(self.session.room(self._plans, self.start)).script

    def _expect(self, program: Program) -> None:
        self._plans = self.session.expected.get(program)
        if self._plans:
            self._adopt(self._plans)

    def _adopt(self, plans: Plans) -> None:
        try:
            self.script = self.session.adopt(plans, self.start).script
        except BudgetError:
            if not self.ledger.has_written:
                self.session.try_other_kernels(plans, self.start)
            raise

    def _is_expected(self, program: Program) -> bool:
        entries = self._plans.account.entries if self._plans else ()
        return len(self.visits) < len(entries) and entries[len(self.visits)].program is program

    def _depart(self) -> None:
        self.script = None
        for visit in self._living():
            visit.values = visit.seeds()

    def _living(self) -> list[Visit]:
        return [visit for reference in self.visits if (visit := reference())]
