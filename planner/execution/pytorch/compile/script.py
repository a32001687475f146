"""A verified plan as code, cut into the turns that the graphs get."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from types import CodeType

from planner.core.plan import Plan
from planner.core.schedule import Transfer
from planner.execution.pytorch.compile.program import Step, compiled, sources_of
from planner.execution.pytorch.compile.tracing import CallTrace, Work, value_of


@dataclass(frozen=True)
class Script:
    """Each graph has a track: pieces of code that share its variables, and run in order.

    A plan may work for one graph during another's turn, so a turn lists pieces of any track.
    """

    tracks: list[list[CodeType]]
    turns: list[list[tuple[int, int]]]  # the forward passes, and then the backward ones, last first
    after_forward: list[int]  # for each track, how many pieces its forward pass takes


def write_script(call: CallTrace, plan: Plan) -> Script:
    graphs = range(len(call.programs))
    steps: list[list[Step]] = [[] for _ in graphs]
    pieces: list[tuple[int, int, bool]] = []  # for each step: its turn, its graph, whether forward
    turn, in_forward, finished = -1, [True for _ in graphs], [False for _ in graphs]
    for work in _work_in_order(call, plan):
        if work is None:
            turn += 1
        elif not finished[work.graph]:
            program = call.programs[work.graph]
            steps[work.graph].append(work.step)
            pieces.append((turn, work.graph, in_forward[work.graph]))
            in_forward[work.graph] &= work.step is not program.forward[-1]
            finished[work.graph] = work.step is (program.backward or program.forward)[-1]

    sources = [iter(sources_of(track)) for track in steps]
    script = Script([[] for _ in graphs], [[] for _ in range(2 * len(graphs))], [0 for _ in graphs])
    for (turn, graph, forward), members in groupby(pieces):
        track = script.tracks[graph]
        track.append(compiled("\n".join(next(sources[graph]) for _ in members)))
        script.after_forward[graph] += forward
        # The passes meet at two stretches of eager code. Work between them opens the second pass.
        place = min(turn - (turn > len(graphs)), 2 * len(graphs) - 1)
        script.turns[place].append((graph, len(track)))
    return script


def _work_in_order(call: CallTrace, plan: Plan) -> Iterator[Work | None]:
    copies: dict[int, list[tuple[int, Work]]] = defaultdict(list)
    for transfer in plan.transfers:
        (begin, end), order = _copy_steps(transfer), 0 if transfer.to == "host" else 2
        copies[transfer.start].append((order, begin))
        copies[transfer.end].append((order + 1, end))
    ran = set()
    for at, op in enumerate(plan.schedule.tolist()):
        yield from (work for _, work in sorted(copies[at], key=lambda entry: entry[0]))
        work = call.work[op]
        yield Work(work.graph, work.step.repeat) if work and op in ran else work
        ran.add(op)


def _copy_steps(transfer: Transfer) -> tuple[Work, Work]:
    graph, name = value_of(transfer.buffer)
    host, fetch = on_host(name), f"fetch{name}"
    if transfer.to == "host":
        begin = Step("send", f"{host} = OnHost({name})", (name,), (host,))
        end = Step("sent", f"{host}.finish_sending()", (host,), once=True)
    else:
        begin = Step("fetch", f"{fetch} = {host}.fetch()", (host,), (fetch,))
        end = Step("fetched", f"{name} = {fetch}.wait()", (fetch,), (name,))
    return Work(graph, begin), Work(graph, end)


def on_host(name: str) -> str:
    return f"host{name}"
