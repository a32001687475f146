"""The trace of a whole step: the forward passes in turn, the backward passes, and the update."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

from planner.core.records import BufferRecord, OpRecord, tabulate
from planner.core.trace import Trace
from planner.pytorch_internals.compiler import FREES_TANGENTS
from planner.training.step.program import Kernel, Program
from planner.training.step.record import Eager, Record, Residents, Weight

# How much room eager code gets where it has yet to be measured. With "plain" it is the least, and
# the step is as `torch.compile` runs it, whose caller keeps no result through the backward pass.
Reading = Literal["most", "least", "plain"]


class Work(NamedTuple):
    """What an operator of the trace stands for."""

    graph: int
    kernel: Kernel


@dataclass(frozen=True)
class StepTrace:
    trace: Trace
    work: list[Work | None]  # None for eager code, which ends a graph's turn
    programs: list[Program]
    forward_starts: list[int]  # the first operator of each graph's pass
    backward_starts: list[int]


def value_of(buffer: str) -> tuple[int, str]:
    """The graph and the variable that a computed buffer stands for."""
    graph, _, name = buffer.partition(".")
    return int(graph.removeprefix("graph")), f"_{name}"


def buffer_id(graph: int, value: str) -> str:
    return f"graph{graph}.{value.removeprefix('_')}"


def trace_step(record: Record, residents: Residents, reading: Reading = "most") -> StepTrace:
    """Memory that is not a plan's to free becomes sources, each held for a fixed time."""
    return _Builder(record, residents, reading).build()


class _Builder:
    def __init__(self, record: Record, residents: Residents, reading: Reading) -> None:
        self._record, self._residents, self._reading = record, residents, reading
        self._buffers: list[BufferRecord] = []
        self._ops: list[OpRecord] = []
        self._work: list[Work | None] = []
        # By segment: its first and last operator in each pass.
        self._forward: dict[int, tuple[int, int]] = {}
        self._backward: dict[int, tuple[int, int]] = {}
        self._last_read: dict[int, int] = {}  # of a shared storage, by a graph's backward pass

    def build(self) -> StepTrace:
        record = self._record
        segments = range(2 * len(record.entries) + 1)
        given, taken = defaultdict(list), defaultdict(list)
        for at, own in record.handed_over.items():
            given[2 * own[0]].append(own)
            taken[record.shared[at].freed].append(own)
        for segment in segments:
            first = len(self._ops)
            if segment % 2:
                for kernel in record.entries[segment // 2].program.forward:
                    self._add(segment // 2, kernel, "forward")
            else:
                self._add_eager("eager code", "forward")
                # Such an input is the plan's to free or send, once eager code has let go of it.
                self._ops[-1].outputs = [self._add_value(*own, "forward") for own in given[segment]]
                self._ops[-1].inputs = [buffer_id(*own) for own in taken[segment]]
            self._forward[segment] = first, len(self._ops) - 1
        turn = len(self._ops)
        # What code outside the calls takes is gone before their own backward pass takes its share.
        outside = record.loss_bytes - self._backward_need(record.eager[-1])
        self._hold("loss", outside, "workspace", turn, turn)
        if self._reading == "plain":
            self._hold("logits", record.plain_logits_bytes, "activation", turn, turn)
        for segment in reversed(segments):
            first = len(self._ops)
            if segment % 2:
                self._add_backward(segment // 2)
            else:
                self._add_eager("eager code", "backward")
            self._backward[segment] = first, len(self._ops) - 1
        self._hold_eager()
        self._hold_gradients()
        self._hold_fetched()
        self._add_residents()
        source = {"recorder": "planner.compile", "costs": "estimated"}
        trace = Trace(*tabulate(self._buffers, self._ops), name="compiled step", source=source)
        starts = ([ops[at][0] for at in segments[1::2]] for ops in (self._forward, self._backward))
        return StepTrace(trace, self._work, record.programs, *starts)

    def _add_eager(self, name: str, phase: str) -> None:
        self._ops.append(OpRecord(name, recomputable=False, phase=phase))
        self._work.append(None)

    def _add(self, graph: int, kernel: Kernel, phase: str) -> None:
        entry = self._record.entries[graph]
        program = entry.program
        reads = dict.fromkeys(kernel.reads if kernel.once else kernel.repeat.reads)
        op = OpRecord(kernel.name, cost=kernel.cost, recomputable=not kernel.once, phase=phase)
        op.inputs = [
            buffer_id(graph, name)
            for name in reads
            if name not in program.outside or name in program.tangents or name in entry.owned
        ]
        op.meta = {"flops": kernel.flops} if kernel.flops else None
        for name in kernel.makes:
            if name not in program.outside:
                op.outputs.append(self._add_value(graph, name, phase))
                if (old := kernel.overwrites.get(name)) and old not in program.outside:
                    self._buffers[-1].overwrites = buffer_id(graph, old)
        if workspace := max(kernel.workspace, kernel.repeat.workspace):
            op.outputs.append(f"workspace{len(self._ops)}")
            self._buffers.append(BufferRecord(op.outputs[-1], workspace, "workspace"))
        if phase == "backward":
            shared = dict(entry.shared)
            read = (name for name in reads if name in shared and name not in entry.owned)
            self._last_read |= {shared[name]: len(self._ops) for name in read}
        self._ops.append(op)
        self._work.append(Work(graph, kernel))

    def _add_value(self, graph: int, name: str, phase: str) -> str:
        value = self._record.entries[graph].program.values[name]
        buffer = BufferRecord(buffer_id(graph, name), value.size)
        buffer.kind = "activation" if phase == "forward" else "gradient"
        buffer.shape, buffer.dtype = value.shape, value.dtype
        self._buffers.append(buffer)
        return buffer.id

    def _add_backward(self, graph: int) -> None:
        entry = self._record.entries[graph]
        program, first = entry.program, len(self._ops)
        # The checkpoints stay until now, so that a step can leave its plan and use them.
        opening = Kernel("backward pass", reads=tuple(sorted(program.checkpoints)), once=True)
        self._add(graph, opening, "backward")
        last_reads = dict.fromkeys(program.tangents, first)
        for kernel in program.backward:
            last_reads |= {name: len(self._ops) for name in kernel.reads if name in last_reads}
            self._add(graph, kernel, "backward")
        last = len(self._ops) - 1
        kept = program.checkpoints - entry.owned
        self._last_read |= {at: last for name, at in entry.shared if name in kept}
        for name, read in last_reads.items():
            size, end = program.values[name].size, read if FREES_TANGENTS else last
            self._buffers.append(
                BufferRecord(buffer_id(graph, name), size, "gradient", first, end + 1)
            )

    def _hold(self, name: str, size: int, kind: str, first: int, last: int | None) -> None:
        if size > 0:
            end = None if last is None else max(first, last) + 1
            self._buffers.append(BufferRecord(name, size, kind, first, end))

    def _hold_eager(self) -> None:
        record = self._record
        counted = dict.fromkeys(range(0, 2 * len(record.eager), 2), 0)
        owned = record.handed_over
        for at, shared in enumerate(record.shared):
            if shared.freed == shared.born:
                continue  # its segment's peak accounts for it
            uses = [self._last_read[at]] if at in self._last_read else []
            if shared.first_eager_use is not None:
                uses.append(self._backward[shared.first_eager_use][1])
            last: int | None = max(uses, default=self._backward[shared.born + shared.born % 2][1])
            if at in owned:
                last = self._forward[2 * owned[at][0]][0] - 1
            elif shared.freed is not None:
                # With no plan to hold the checkpoints, it may be freed early yet be saved.
                last = max(self._forward[shared.freed][1], self._last_read.get(at, 0))
            elif shared.returned:
                end = self._forward[max(self._forward)][1]
                last = max([*uses, end]) if self._reading == "plain" else None
            first = self._forward[shared.born][1] + shared.born % 2  # a graph counts its results
            if last is None or first <= last:
                self._hold(f"shared{at}", shared.size, "activation", first, last)
            final = max(counted) if shared.freed is None else shared.freed
            for segment in range(shared.born + shared.born % 2, final + 1, 2):
                counted[segment] += shared.size
        for segment, size in counted.items():
            eager, op = record.eager[segment // 2], self._forward[segment][0]
            self._hold(f"eager{segment}", eager.peak - size, "workspace", op, op)
            back = self._backward[segment][0]
            self._hold(f"eager{segment}.outside", eager.unwatched, "activation", op, None)
            self._hold(
                f"eager{segment}.backward", self._backward_need(eager), "workspace", back, back
            )

    def _backward_need(self, eager: Eager) -> int:
        return eager.backward_most if self._reading == "most" else eager.backward_least

    def _hold_gradients(self) -> None:
        """What each backward pass returns, from the eager code that follows it."""
        made: dict[Weight, list[int]] = defaultdict(list)
        passed: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by the shared storage
        for graph, entry in enumerate(self._record.entries):
            program, after = entry.program, self._backward[2 * graph][0]
            shared, weights, others = dict(entry.shared), dict(entry.weights), 0
            owners = program.inputs if len(program.inputs) == len(program.gradients) else ()
            for at, gradient in enumerate(program.gradients):
                size = program.values[gradient].size if gradient else 0
                if not size:
                    continue
                if owners and owners[at] in shared:
                    passed[shared[owners[at]]].append((after, size))
                elif owners and owners[at] in weights:
                    made[weights[owners[at]]].append(after)
                else:
                    others += size
            self._hold(f"graph{graph}.gradients", others, "parameter-gradient", after, None)
        for at, gradients in passed.items():  # autograd adds each later one to the first
            maker = self._record.shared[at].born
            last = self._backward[maker][0] - maker % 2  # a graph counts its own tangents
            for order, (op, size) in enumerate(sorted(gradients)):
                self._hold(f"shared{at}.grad{order}", size, "gradient", op, op if order else last)
        for at, eager in enumerate(self._record.eager):
            for weight in sorted(eager.weights):
                made[weight].append(self._backward[2 * at][0])
        for at, (weight, ops) in enumerate(made.items()):
            name = self._residents.names.get(weight.identity, f"input{at}")
            self._hold_gradient(name, weight, ops)

    def _hold_gradient(self, name: str, weight: Weight, ops: list[int]) -> None:
        """Autograd sums a weight's gradients as they come, and then adds that to what it has."""
        first, *later = sorted(ops)
        if weight.on_host:  # each is sent while the next graph runs
            turns = sorted(
                start for segment, (start, _) in self._backward.items() if segment % 2 == 0
            )
            for op in sorted(set(ops)):
                sent = next((turn - 1 for turn in turns if turn > op), op)
                self._hold(f"{name}.grad{op}", weight.size, "parameter-gradient", op, sent)
            return
        last = max(ops) if weight.identity in self._residents.accumulating else None
        self._hold(f"{name}.grad{first}", weight.size, "parameter-gradient", first, last)
        for at, op in enumerate(later):
            self._hold(f"{name}.grad{op}.{at}", weight.size, "parameter-gradient", op, op)

    def _hold_fetched(self) -> None:
        """Weights that live on the host are fetched while the graph before theirs runs."""
        final = max(self._forward)
        for graph, entry in enumerate(self._record.entries):
            segment, name, size = 2 * graph + 1, f"graph{graph}.weights", entry.fetched_bytes
            first = self._forward[max(segment - 2, 0)][0]
            self._hold(name, size, "parameter", first, self._forward[segment][1])
            if entry.program.backward:
                first = self._backward[min(segment + 2, final)][0]
                self._hold(f"{name}.again", size, "parameter", first, self._backward[segment][1])

    def _add_residents(self) -> None:
        residents = self._residents
        for kind, suffix, sizes in (
            ("parameter", "", residents.weights),
            ("parameter-gradient", ".grad", residents.gradients),
            ("optimizer-state", ".state", residents.state),
            ("activation", "", {"held at the start": residents.other}),
        ):
            self._buffers += [
                BufferRecord(name + suffix, size, kind, external=True)
                for name, size in sizes.items()
                if size
            ]
        if self._record.trains and (residents.state or any(residents.update)):
            size = residents.update.whole if self._reading == "plain" else residents.update.least
            self._hold("update", size, "workspace", len(self._ops), len(self._ops))
            self._add_eager("optimizer", "optimizer")
