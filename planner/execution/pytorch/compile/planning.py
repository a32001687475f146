"""Finding a verified plan for a call, and remembering it."""

from dataclasses import dataclass, field
from functools import cached_property

from planner.core.errors import BudgetError, InvalidPlanError
from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.core.units import format_bytes
from planner.core.verify import Figures
from planner.execution.pytorch.compile.ledger import Account, with_programs
from planner.execution.pytorch.compile.script import Script, write_script
from planner.execution.pytorch.compile.tracing import CallTrace, trace_call
from planner.strategies.recompute.floor import memory_floor, operand_floor
from planner.strategies.registry import choose
from planner.strategies.solving import attempt, make_request
from planner.strategies.strategy import Planned, Request

# Traces of kernels are short, and the compiler's user is waiting.
_EFFORT, _LEAN_EFFORT, _LAST_EFFORT = 0.1, 0.02, 0.3
# Times the bytes of the results, for a loss that the caller computes. Cross entropy holds three.
_LOSS_FACTORS = (4, 3, 2, 1, 0)
_WORTH_REPLANNING = 1.05


@dataclass(frozen=True)
class Link:
    speed: int | str | None = None
    host_budget: int | str | None = None


@dataclass(frozen=True)
class Room:
    """The memory at the start of one call."""

    budget: int
    held: int
    accumulating: bool

    @property
    def free(self) -> int:
        return self.budget - self.held


@dataclass(frozen=True)
class Solution:
    call: CallTrace
    plan: Plan
    figures: Figures
    room: Room
    added_cost: int

    @cached_property
    def script(self) -> Script:
        return write_script(self.call, self.plan)

    @property
    def needed(self) -> int:
        """Beyond what is held at the start."""
        return self.figures.live_bytes - self.room.held

    def serves(self, room: Room) -> bool:
        has_slack = self.added_cost and room.free > self.room.free * _WORTH_REPLANNING
        fits = self.needed <= room.free and self.room.accumulating <= room.accumulating
        return fits and not has_slack


@dataclass
class Plans:
    """The plans for calls that have one account."""

    account: Account
    link: Link
    _solutions: list[Solution] = field(default_factory=list)
    _lean_solutions: list[Solution] = field(default_factory=list)
    _plain: dict[bool, Trace] = field(default_factory=dict)

    def plain(self, accumulating: bool) -> Trace:
        """The call under `torch.compile`, with nothing held at its start."""
        if accumulating not in self._plain:
            programs = (entry.program.recorded or entry.program for entry in self.account.entries)
            account = with_programs(self.account, programs)
            self._plain[accumulating] = trace_call(account, 0, accumulating, plain=True).trace
        return self._plain[accumulating]

    def fits(self, room: Room) -> bool:
        call = trace_call(self.account, room.held, room.accumulating)
        if self._floor(self._request(call.trace, room.budget)) > room.budget:
            return False
        try:
            self.lean(room)
        except BudgetError:
            return False
        return True

    def best(self, room: Room) -> Solution:
        """For a call that follows its plan from the start."""
        if known := _cheapest(self._solutions, room):
            return known
        solution = None
        for factor in _LOSS_FACTORS if self.account.loss_inputs else (0,):
            call = trace_call(
                self.account, room.held, room.accumulating, factor * self.account.loss_inputs
            )
            if solution := self._search(call, room, (_EFFORT,)):
                break
        self._solutions.append(solution or self.lean(room))
        return self._solutions[-1]

    def lean(self, room: Room) -> Solution:
        """For a call whose forward pass keeps only the seeds. No call can do with less."""
        if known := _cheapest(self._lean_solutions, room):
            return known
        programs = (entry.program.lean for entry in self.account.entries)
        call = trace_call(with_programs(self.account, programs), room.held, room.accumulating)
        solution = self._search(call, room, (_LEAN_EFFORT, _LAST_EFFORT)) or self._least(call, room)
        self._lean_solutions.append(solution)
        return solution

    def _request(self, trace: Trace, budget: int) -> Request:
        speed, host_budget = self.link.speed, self.link.host_budget
        return make_request(trace, budget, budget_on="live", link=speed, host_budget=host_budget)

    def _floor(self, request: Request) -> int:
        return (memory_floor if self.link.speed is None else operand_floor)(request).bytes

    def _search(self, call: CallTrace, room: Room, efforts: tuple[float, ...]) -> Solution | None:
        request = self._request(call.trace, room.budget)
        if self._floor(request) > room.budget:
            return None
        solutions = (self._solve(call, request, room, effort) for effort in efforts)
        return next((found for found in solutions if found.needed <= room.free), None)

    def _least(self, call: CallTrace, room: Room) -> Solution:
        """This search does not depend on the budget, so what it reaches can be asked for."""
        least = self._solve(call, self._request(call.trace, room.held + 1), room, _LAST_EFFORT)
        if least.needed <= room.free:
            return least
        least_bytes = room.held + least.needed
        raise BudgetError(
            f"the call cannot keep to {format_bytes(room.budget)}: the least that it can is "
            f"{format_bytes(least_bytes)} ({least_bytes} bytes), of which "
            f"{format_bytes(room.held)} is held before it starts",
            least_bytes,
        )

    def _solve(self, call: CallTrace, request: Request, room: Room, effort: float) -> Solution:
        # Steps keep their order, since the trace leaves out what only a first run reads.
        name = "remat:" if self.link.speed is None else "joint:reorder=false,"
        result = attempt(request, choose(f"{name}effort={effort}"))
        if not (isinstance(result.answer, Planned) and result.figures):
            raise InvalidPlanError(f"planning the compiled call failed: {result.reason}")
        figures = result.figures
        added = call.trace.cost + figures.recompute_cost + figures.stall_cost
        added -= self.plain(room.accumulating).cost
        return Solution(call, result.answer.plan, figures, room, added)


def _cheapest(solutions: list[Solution], room: Room) -> Solution | None:
    serving = (solution for solution in solutions if solution.serves(room))
    return min(serving, key=lambda solution: solution.added_cost, default=None)
