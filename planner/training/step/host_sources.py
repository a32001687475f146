"""A step's plan with its streamed weights written out, as sources on the host (plan version 3).

Their copies follow a fixed rule, so the search only leaves room for them. This states the rule as
transfers, for the verifier to check and to time.
"""

from dataclasses import replace

from planner.core.columns import column
from planner.core.records import BufferRecord, OpRecord, buffer_records, op_records, tabulate
from planner.core.schedule import Schedule, Transfer
from planner.core.trace import Trace
from planner.core.verify import verify
from planner.strategies.placement.pack import pack_schedule
from planner.strategies.solving import make_request
from planner.training.step.plans import Solution
from planner.training.step.record import SLICES_IN_FLIGHT, Hosted


def with_host_sources(found: Solution, speed: int, free: int) -> Solution:
    old, hosted = found.step.trace, {weight.identity: weight for weight in found.residents.hosted}
    graphs = range(len(found.record.entries))
    room = {f"graph{graph}.weights{again}" for graph in graphs for again in ("", ".again")}
    buffers = [buffer for buffer in buffer_records(old.buffers) if buffer.id not in room]
    ops, steps = op_records(old.ops, old.buffers.ids), found.plan.schedule.tolist()
    transfers = [*found.plan.transfers, *_fetches(found, hosted, ops, steps)]
    for weight in hosted.values():
        buffers += [BufferRecord(*source) for source in _sources(weight)]
    trained = [weight for weight in hosted.values() if weight.trains] * found.record.trains
    finish = len(steps) + len(trained)
    largest = max((3 * weight.size + weight.state for weight in trained), default=0)
    ahead = int(SLICES_IN_FLIGHT * largest <= free)
    for weight in trained:
        names, at = [name for name, *_ in _sources(weight)], len(steps)
        written = [name for name in names if not name.endswith(".grad")]
        transfers += [Transfer(name, "device", at - ahead, at) for name in names]
        transfers += [
            Transfer(name, "host", at + 1, min(at + 1 + ahead, finish)) for name in written
        ]
        steps.append(len(ops))
        ops.append(
            OpRecord("update", names, recomputable=False, updates=written, phase="optimizer")
        )
    trace = Trace(*tabulate(buffers, ops), name=old.name, source=old.source)
    on_host = tuple(name for weight in hosted.values() for name, *_ in _sources(weight))
    schedule = Schedule(column(steps), tuple(transfers), speed, on_host)
    request = make_request(trace, budget_on="live", link=speed)
    plan = replace(pack_schedule(request, schedule, effort=0).plan, strategy=found.plan.strategy)
    return replace(
        found, step=replace(found.step, trace=trace), plan=plan, figures=verify(trace, plan)
    )


def _sources(weight: Hosted) -> list[tuple[str, int, str]]:
    sources = [
        (weight.name, weight.size, "parameter"),
        (f"{weight.name}.grad", weight.size * weight.trains, "parameter-gradient"),
        (f"{weight.name}.state", weight.state, "optimizer-state"),
    ]
    return [source for source in sources if source[1]]


def _fetches(
    found: Solution, hosted: dict[int, Hosted], ops: list[OpRecord], steps: list[int]
) -> list[Transfer]:
    """Each pass's weights leave the host when the pass before it starts."""
    step, entries = found.step, found.record.entries
    place = {op: at for at, op in reversed(list(enumerate(steps)))}
    passes = [
        *((g, step.forward_starts[g], len(step.programs[g].forward)) for g in range(len(entries))),
        *(
            (g, step.backward_starts[g], 1 + len(step.programs[g].backward))
            for g in reversed(range(len(entries)))
            if step.programs[g].backward
        ),
    ]
    transfers, dropped, before = [], dict[str, int](), 0
    for graph, first, count in passes:
        is_turn = first == step.backward_starts[graph] and before <= place[step.forward_starts[-1]]
        before = place[step.backward_starts[-1] - 1] if is_turn else before
        # A repeat may come in the turn before.
        works = (step.work[op] for op in steps[before : place[first]])
        early = (at for at, w in enumerate(works, before) if w and w.graph == graph)
        needed = next(early, place[first]) if first == step.backward_starts[graph] else place[first]
        for name in sorted(
            {hosted[w.identity].name for w in entries[graph].fetched if w.identity in hosted}
        ):
            start = max(before, dropped.get(name, 0))
            transfers.append(Transfer(name, "device", start, max(start, needed)))
            ops[first + count - 1].inputs = [*ops[first + count - 1].inputs, name]
            dropped[name] = place[first + count - 1] + 1
        before = place[first]
    return transfers
