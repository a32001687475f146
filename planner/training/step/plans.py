"""Finding verified plans for a step, and remembering them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from planner.core.columns import column
from planner.core.errors import InvalidPlanError
from planner.core.plan import Plan
from planner.core.schedule import Schedule, Transfer
from planner.core.trace import Trace
from planner.core.verify import Figures, verify
from planner.strategies.placement.pack import pack_schedule
from planner.strategies.recompute.floor import memory_floor, operand_floor
from planner.strategies.registry import choose
from planner.strategies.solving import attempt, make_request
from planner.strategies.strategy import Planned, Request
from planner.training.step.program import Instruction, Kernel, Program
from planner.training.step.record import Entry, Record, Residents
from planner.training.step.script import Script, write_script
from planner.training.step.tracing import Reading, StepTrace, buffer_id, trace_step

# Traces of kernels are short, and the compiler's user is waiting.
_EFFORT, _LEAST_EFFORT = 0.1, 0.3
_WORTH_REPLANNING = 1.05
_SMALLEST_SENT = 2**12  # bytes


class Link(NamedTuple):
    speed: int
    host_budget: int | None = None
    host_spare: int | None = None  # without a budget, the most that a search may send by choice


@dataclass(frozen=True)
class Solution:
    record: Record
    step: StepTrace
    plan: Plan
    figures: Figures
    residents: Residents
    is_tight: bool = False  # each graph runs in the least memory that it can

    @cached_property
    def script(self) -> Script:
        return write_script(self.step, self.plan, self.record.programs)

    @property
    def needed(self) -> int:
        """Beyond the residents."""
        return self.figures.live_bytes - self.step.trace.external_bytes(1)

    @property
    def cost(self) -> int:
        return self.step.trace.cost + self.figures.recompute_cost + self.figures.stall_cost


class Alone:
    """One graph's needs, and its backward pass for when no plan of the whole step applies."""

    def __init__(self, program: Program) -> None:
        self._lean, self._plain = program.lean, program.plain or program
        self._lean_step = trace_step(Record.alone(self._lean), Residents())
        self._backward: dict[bool, list[Instruction]] = {}

    @cached_property
    def plain_trace(self) -> Trace:
        return trace_step(Record.alone(self._plain), Residents(), "plain").trace

    @cached_property
    def lean_bytes(self) -> int:
        return self._lean_step.trace.live_bytes

    @cached_property
    def least_bytes(self) -> int:
        return min(self._least[1].live_bytes, self.lean_bytes)

    @cached_property
    def kept_bytes(self) -> int:
        """What plain `torch.compile` saves of what it makes."""
        made = {name for kernel in self._plain.forward for name in kernel.makes}
        read = {name for kernel in self._plain.backward for name in kernel.reads}
        return self._plain.bytes_of(made & read - self._plain.outside)

    def fits(self, free: int) -> bool:
        return self.lean_bytes <= free or (self._floor <= free and self.least_bytes <= free)

    def added_cost(self, free: int) -> int | None:
        """Of the best plan in that many bytes."""
        request = make_request(self.plain_trace, max(free, 1), budget_on="live")
        figures = _searched(request, _EFFORT)[1]
        return figures.recompute_cost if figures.live_bytes <= free else None

    def order(self, tight: bool) -> list[int]:
        """The backward pass, as indices into the lean program's."""
        count = len(self._lean.backward)
        if not tight or not count or self.least_bytes == self.lean_bytes:
            return list(range(count))
        first = self._lean_step.backward_starts[0] + 1
        ops = (op - first for op in self._least[0].schedule.tolist())
        order = [op for op in ops if 0 <= op < count]
        return order[: order.index(count - 1) + 1]

    def backward(self, tight: bool) -> list[Instruction]:
        if tight not in self._backward:
            kernels, ran = [Kernel("start", reads=tuple(self._lean.checkpoints), once=True)], set()
            for at in self.order(tight):
                kernel = self._lean.backward[at]
                kernels.append(kernel.repeat if at in ran else kernel)
                ran.add(at)
            self._backward[tight] = self._lean.instructions(kernels)
        return self._backward[tight]

    @cached_property
    def _floor(self) -> int:
        return memory_floor(make_request(self._lean_step.trace, 1, budget_on="live")).bytes

    @cached_property
    def _least(self) -> tuple[Plan, Figures]:
        """This search does not depend on the budget, so what it reaches can be asked for."""
        return _searched(make_request(self._lean_step.trace, 1, budget_on="live"), _LEAST_EFFORT)


def alone(program: Program) -> Alone:
    if "alone" not in program.memo:
        program.memo["alone"] = Alone(program)
    return program.memo["alone"]  # type: ignore[no-any-return]


@dataclass
class Plans:
    """The plans for steps that have one record."""

    record: Record
    link: Link | None
    _found: list[tuple[Solution, int]] = field(default_factory=list)  # with the room that each had
    _lean: dict[tuple[object, ...], tuple[Solution, int]] = field(default_factory=dict)
    _plain: dict[tuple[object, ...], tuple[int, int]] = field(default_factory=dict)

    def plain(self, residents: Residents) -> tuple[int, int]:
        """The bytes beyond the residents, and the nanoseconds, under `torch.compile`."""
        if (key := (residents.accumulating, residents.update)) not in self._plain:
            record = self.record.with_programs(p.plain or p for p in self.record.programs)
            record = record.with_weights_kept({weight.identity for weight in residents.hosted})
            trace = trace_step(record, residents, "plain").trace
            self._plain[key] = trace.live_bytes - trace.external_bytes(1), trace.cost
        return self._plain[key]

    def lean(self, residents: Residents, free: int, reading: Reading = "most") -> Solution:
        """The cheapest way that fits to keep only the checkpoints, or else the smallest."""
        key = residents.accumulating, residents.update, residents.host_bytes, reading
        if (known := self._lean.get(key)) and known[0].needed <= free <= known[1]:
            return known[0]
        record = self.record.with_programs(program.lean for program in self.record.programs)
        step = trace_step(record, residents, reading)
        ways = [(0, False), (0, True)]
        if self.link:
            ways = [(0, False), (2, False), (1, False), (2, True), (1, True)]
        for sending, tight in ways:
            schedule = self._lean_schedule(step, tight, sending, residents)
            request = self._request(step.trace, free, residents)
            plan = replace(pack_schedule(request, schedule, effort=0).plan, strategy="checkpoints")
            found = Solution(self.record, step, plan, verify(step.trace, plan), residents, tight)
            if found.needed <= free:
                break
        self._lean[key] = found, free
        return found

    def best(self, residents: Residents, free: int) -> Solution:
        """For a step that follows its plan from the start. It may not fit."""
        serving = (
            found for found, room in self._found if self._serves(found, room, residents, free)
        )
        if known := min(serving, key=lambda found: found.cost, default=None):
            return known
        step = trace_step(self.record, residents)
        request = self._request(step.trace, free, residents)
        candidates = []
        if (operand_floor if self.link else memory_floor)(request).bytes <= (request.budget or 0):
            searched = Solution(self.record, step, *_searched(request, _EFFORT), residents)
            # A gathered weight is there only in its graph's turns. A fetched one comes earlier.
            fetching = {at for at, entry in enumerate(self.record.entries) if entry.fetched}
            if not fetching or searched.script.keeps_to_turns(
                fetching, lead=int(bool(residents.hosted))
            ):
                candidates.append(searched)
        if not candidates or candidates[0].needed > free or candidates[0].cost > step.trace.cost:
            candidates.append(self.lean(residents, free))
        found = min(candidates, key=lambda found: (max(found.needed, free), found.cost))
        self._found.append((found, free))
        return found

    def _serves(self, found: Solution, room: int, residents: Residents, free: int) -> bool:
        has_slack = found.cost > found.step.trace.cost or found.plan.strategy == "checkpoints"
        return (
            (found.needed <= free or free <= room < found.needed)
            and not (has_slack and free > room * _WORTH_REPLANNING)
            and found.residents.accumulating <= residents.accumulating
            and found.residents.update == residents.update
        )

    def _request(self, trace: Trace, free: int, residents: Residents) -> Request:
        return make_request(
            trace,
            max(trace.external_bytes(1) + free, 1),
            budget_on="live",
            link=self.link and self.link.speed,
            host_budget=self._host_room(residents) or self._host_spare(residents),
        )

    def _host_spare(self, residents: Residents) -> int | None:
        if self.link is None or self.link.host_spare is None:
            return None
        checkpoints = sum(e.program.bytes_of(sendable(e)) for e in self.record.entries)
        return max(self.link.host_spare - residents.host_bytes, checkpoints, 1)

    def _host_room(self, residents: Residents) -> int | None:
        if self.link is None or self.link.host_budget is None:
            return None
        return max(self.link.host_budget - residents.host_bytes, 1)

    def _lean_schedule(
        self, step: StepTrace, tight: bool, sending: int, residents: Residents
    ) -> Schedule:
        """With `sending` 1 each copy is awaited at once, and with 2 it has a graph's time."""
        ops, at = list[int](), 0
        for first, program in reversed(
            list(zip(step.backward_starts, self.record.programs, strict=True))
        ):
            ops += [*range(at, first + 1), *(first + 1 + op for op in alone(program).order(tight))]
            at = first + 1 + len(program.lean.backward)
        ops += range(at, len(step.trace.ops))
        if not (sending and self.link):
            return Schedule(column(ops))
        place = {op: at for at, op in reversed(list(enumerate(ops)))}
        forward, backward = (
            [place[op] for op in s] for s in (step.forward_starts, step.backward_starts)
        )
        transfers, room = [], self._host_room(residents)
        for following, graph, name in self._sendable():
            size = self.record.entries[graph].program.values[name].size
            if room is not None and (room := room - size) < 0:
                break
            ahead = sending == 2 and following + 1 < len(forward)
            sent = forward[following], forward[following + ahead] - ahead
            transfers.append(Transfer(buffer_id(graph, name), "host", *sent))
            fetched = backward[graph + ahead], backward[graph]
            transfers.append(Transfer(buffer_id(graph, name), "device", *fetched))
        return Schedule(column(ops), tuple(transfers), self.link.speed)

    def _sendable(self) -> list[tuple[int, int, str]]:
        """The graph before which each checkpoint can leave, its own graph, and its name."""
        record = self.record
        taken = {own: record.shared[at].freed or 0 for at, own in record.handed_over.items()}
        found = (
            (taken.get((graph, name), 2 * graph + 2) // 2, graph, name)
            for graph, entry in enumerate(record.entries)
            for name in sendable(entry)
        )
        return sorted(entry for entry in found if entry[0] < len(record.entries))


def sendable(entry: Entry) -> list[str]:
    """The checkpoints that a lean step sends to the host."""
    program = entry.program
    names = sorted(program.checkpoints - (program.outside - entry.owned))
    return [
        n for n in names if program.values[n].shape and program.values[n].size >= _SMALLEST_SENT
    ]


def _searched(request: Request, effort: float) -> tuple[Plan, Figures]:
    # Kernels keep their order, since the trace leaves out what only a first run reads.
    name = "remat:" if request.link is None else "joint:reorder=false,host_sources=false,"
    result = attempt(request, choose(f"{name}effort={effort}"))
    if not (isinstance(result.answer, Planned) and result.figures):
        raise InvalidPlanError(f"planning the compiled step failed: {result.reason}")
    return result.answer.plan, result.figures
