"""A verified plan as code, cut into the turns that the graphs get."""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import groupby

from planner.core.plan import Plan
from planner.core.schedule import Transfer
from planner.training.step.program import FETCHING, Instruction, Kernel, Program
from planner.training.step.tracing import StepTrace, Work, value_of


@dataclass(frozen=True)
class Script:
    """A plan may work for one graph during another's turn, so a turn has pieces of any graph's."""

    # The forward passes, and then the backward ones, last first. A piece names its graph.
    turns: list[list[tuple[int, list[Instruction]]]]

    def keeps_to_turns(self, graphs: Container[int], lead: int) -> bool:
        """Whether these graphs compute only in their own turns, or `lead` before the second."""
        last = len(self.turns) - 1
        return all(
            at == graph or 0 <= last - graph - at <= lead or not any(i.kernel.cost for i in piece)
            for at, turn in enumerate(self.turns)
            for graph, piece in turn
            if graph in graphs
        )


def write_script(step: StepTrace, plan: Plan, programs: list[Program]) -> Script:
    """`programs` are those that run, of which the trace may hold the lean forms."""
    graphs = range(len(programs))
    kernels: list[list[Kernel]] = [[] for _ in graphs]
    places: list[tuple[int, int]] = []  # of each kernel: its turn and its graph
    turn, finished = -1, [False for _ in graphs]
    for work in _work_in_order(step, plan):
        if work is None:
            turn += 1
        elif not finished[work.graph]:
            traced, program = step.programs[work.graph], programs[work.graph]
            is_whole_pass = traced is not program and work.kernel is traced.forward[0]
            added = program.forward if is_whole_pass else [work.kernel]
            kernels[work.graph] += added
            # The passes meet at two stretches of eager code. Work between them opens the second.
            place = min(turn - (turn > len(graphs)), 2 * len(graphs) - 1)
            places += [(place, work.graph)] * len(added)
            finished[work.graph] = work.kernel is (traced.backward or traced.forward)[-1]

    tracks = [iter(p.instructions(k)) for p, k in zip(programs, kernels, strict=True)]
    script = Script([[] for _ in range(2 * len(graphs))])
    for (place, graph), members in groupby(places):
        script.turns[place].append((graph, [next(tracks[graph]) for _ in members]))
    return script


def _work_in_order(step: StepTrace, plan: Plan) -> Iterator[Work | None]:
    copies: dict[int, list[tuple[int, Work]]] = defaultdict(list)
    for transfer in plan.transfers:
        (begin, end), order = _copy_kernels(transfer), 0 if transfer.to == "host" else 2
        copies[transfer.start].append((order, begin))
        copies[transfer.end].append((order + 1, end))
    ran = set()
    for at, op in enumerate(plan.schedule.tolist()):
        yield from (work for _, work in sorted(copies[at], key=lambda entry: entry[0]))
        work = step.work[op]
        yield Work(work.graph, work.kernel.repeat) if work and op in ran else work
        ran.add(op)


def _copy_kernels(transfer: Transfer) -> tuple[Work, Work]:
    graph, name = value_of(transfer.buffer)
    host, fetch = on_host(name), FETCHING + name
    if transfer.to == "host":
        begin = Kernel("send", f"{host} = send({name})", (name,), (host,))
        end = Kernel("sent", f"{host}.finish_sending()", (host, name), once=True)
    else:
        begin = Kernel("fetch", f"{fetch} = {host}.fetch()", (host,), (fetch,))
        end = Kernel("fetched", f"{name} = {name}.wait()", (fetch,), (name,), {name: fetch})
    return Work(graph, begin), Work(graph, end)


def on_host(name: str) -> str:
    return f"host{name}"
