"""The trace of a whole call: each graph's forward pass in turn, then the backward passes."""

from dataclasses import dataclass
from typing import NamedTuple

from planner.core.records import BufferRecord, OpRecord, tabulate
from planner.core.trace import Trace
from planner.execution.pytorch.compile.ledger import Account
from planner.execution.pytorch.compile.program import Program, Step
from planner.pytorch_internals.compiler import FREES_TANGENTS


class Work(NamedTuple):
    """What an operator of the trace stands for."""

    graph: int
    step: Step


@dataclass(frozen=True)
class CallTrace:
    trace: Trace
    work: list[Work | None]  # None for eager code, which ends a graph's turn
    programs: list[Program]


def value_of(buffer: str) -> tuple[int, str]:
    """The graph and the variable that a computed buffer stands for."""
    graph, _, name = buffer.partition(".")
    return int(graph.removeprefix("graph")), f"_{name}"


def _buffer_id(graph: int, value: str) -> str:
    return f"graph{graph}.{value.removeprefix('_')}"


def trace_call(
    account: Account, held_bytes: int, accumulating: bool, loss_bytes: int = 0, plain: bool = False
) -> CallTrace:
    """Memory that is not a plan's to free becomes sources, each held for a fixed time.

    `accumulating` says that the weights have gradients already. With `plain`, it is the least that
    the call needs without a plan: the caller keeps no result through the backward pass.
    """
    return _Builder(account, accumulating, plain).build(held_bytes, loss_bytes)


class _Builder:
    def __init__(self, account: Account, accumulating: bool, plain: bool) -> None:
        self._account, self._accumulating, self._plain = account, accumulating, plain
        self._buffers: list[BufferRecord] = []
        self._ops: list[OpRecord] = []
        self._work: list[Work | None] = []
        # By stage: its last operator in the forward pass, and its first and last in the backward.
        self._forward_end: dict[int, int] = {}
        self._backward: dict[int, tuple[int, int]] = {}
        self._last_read: dict[int, int] = {}  # of a shared storage, by a graph's backward pass

    def build(self, held_bytes: int, loss_bytes: int) -> CallTrace:
        entries = self._account.entries
        stages = range(2 * len(entries) + 1)
        for stage in stages:
            if stage % 2:
                for step in entries[stage // 2].program.forward:
                    self._add(stage // 2, step, "forward")
            else:
                self._add_eager("forward")
            self._forward_end[stage] = len(self._ops) - 1
        self._hold("loss", loss_bytes, "workspace", len(self._ops), len(self._ops))
        for stage in reversed(stages):
            first = len(self._ops)
            if stage % 2:
                self._add_backward(stage // 2)
            else:
                self._add_eager("backward")
            self._backward[stage] = first, len(self._ops) - 1
        self._hold_shared()
        self._hold_gradients()
        self._buffers.append(BufferRecord("held at the start", held_bytes, external=True))
        source = {"recorder": "planner.compile", "costs": "estimated"}
        trace = Trace(*tabulate(self._buffers, self._ops), name="compiled call", source=source)
        return CallTrace(trace, self._work, [entry.program for entry in entries])

    def _add_eager(self, phase: str) -> None:
        self._ops.append(OpRecord("eager code", recomputable=False, phase=phase))
        self._work.append(None)

    def _add(self, graph: int, step: Step, phase: str) -> None:
        program = self._account.entries[graph].program
        reads = dict.fromkeys(step.reads if step.once else step.repeat.reads)
        op = OpRecord(step.name, cost=step.cost, recomputable=not step.once, phase=phase)
        op.inputs = [_buffer_id(graph, name) for name in reads if name not in program.outside]
        op.inputs += [_buffer_id(graph, name) for name in reads if name in program.tangents]
        op.meta = {"flops": step.flops} if step.flops else None
        for name in step.makes:
            if name not in program.outside:
                value, old = program.values[name], step.overwrites.get(name)
                buffer = BufferRecord(_buffer_id(graph, name), value.size)
                buffer.kind = "activation" if phase == "forward" else "gradient"
                buffer.shape, buffer.dtype = value.shape, value.dtype
                if old and old not in program.outside:
                    buffer.overwrites = _buffer_id(graph, old)
                self._buffers.append(buffer)
                op.outputs.append(buffer.id)
        if workspace := max(step.workspace, step.repeat.workspace):
            op.outputs.append(f"workspace{len(self._ops)}")
            self._buffers.append(BufferRecord(op.outputs[-1], workspace, "workspace"))
        if phase == "backward":
            shared = dict(self._account.entries[graph].shared)
            self._last_read |= {shared[name]: len(self._ops) for name in reads if name in shared}
        self._ops.append(op)
        self._work.append(Work(graph, step))

    def _add_backward(self, graph: int) -> None:
        program, shared = self._account.entries[graph]
        first = len(self._ops)
        # The seeds stay until now, so that a call which leaves its plan can fall back on them.
        self._add(
            graph, Step("backward pass", reads=tuple(sorted(program.seeds)), once=True), "backward"
        )
        last_reads = dict.fromkeys(program.tangents, first)
        for step in program.backward:
            last_reads |= {name: len(self._ops) for name in step.reads if name in last_reads}
            self._add(graph, step, "backward")
        last = len(self._ops) - 1
        self._last_read |= {at: last for name, at in shared if name in program.seeds}
        for name, read in last_reads.items():
            size, end = program.values[name].size, read if FREES_TANGENTS else last
            self._buffers.append(
                BufferRecord(_buffer_id(graph, name), size, "gradient", first, end + 1)
            )

    def _hold(self, name: str, size: int, kind: str, first: int, last: int | None) -> None:
        if size > 0:
            end = None if last is None else max(first, last) + 1
            self._buffers.append(BufferRecord(name, size, kind, first, end))

    def _hold_shared(self) -> None:
        counted = dict.fromkeys(range(0, 2 * len(self._account.eager), 2), 0)
        for at, shared in enumerate(self._account.shared):
            if shared.freed == shared.born:
                continue  # its stage's peak accounts for it
            uses = [self._last_read[at]] if at in self._last_read else []
            if shared.first_eager_use is not None:
                uses.append(self._backward[shared.first_eager_use][1])
            last: int | None = max(uses, default=None)
            if shared.freed is not None:
                last = self._forward_end[shared.freed]
                # With no plan to hold the seeds, it may be freed early yet be saved.
                last = max(last, self._last_read.get(at, last))
            elif shared.returned:
                last = max([*uses, max(self._forward_end.values())]) if self._plain else None
            first = self._forward_end[shared.born] + shared.born % 2
            self._hold(f"shared{at}", shared.size, "activation", first, last)
            for stage in counted:
                if shared.born <= stage <= (stage if shared.freed is None else shared.freed):
                    counted[stage] += shared.size
        for stage, size in counted.items():
            eager, op = self._account.eager[stage // 2], self._forward_end[stage]
            self._hold(f"eager{stage}", eager.peak - size, "workspace", op, op)
            # A share of the plain peak must not grow with the room that a plan leaves to be safe.
            need = eager.largest_operands if self._plain else eager.backward_bytes
            op = self._backward[stage][0]
            self._hold(f"eager{stage}.backward", need, "workspace", op, op)
            last = op if self._accumulating else None
            self._hold(f"eager{stage}.gradients", eager.weights, "parameter-gradient", op, last)

    def _hold_gradients(self) -> None:
        """What a graph's backward pass returns, from the eager code that follows it."""
        for graph, (program, names) in enumerate(self._account.entries):
            after, shared, weights = self._backward[2 * graph][0], dict(names), 0
            owners = program.inputs if len(program.inputs) == len(program.gradients) else ()
            for at, gradient in enumerate(program.gradients):
                size = program.values[gradient].size if gradient else 0
                if owners and owners[at] in shared:
                    maker = self._account.shared[shared[owners[at]]].born
                    last = self._backward[maker][0] - maker % 2  # a graph counts its own tangents
                    self._hold(f"graph{graph}.gradient{at}", size, "gradient", after, last)
                else:
                    weights += size
            last_op = after if self._accumulating else None
            self._hold(f"graph{graph}.gradients", weights, "parameter-gradient", after, last_op)
