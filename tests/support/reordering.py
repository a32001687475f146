"""Seeded programs, and plans of versions 2 and 3 for them: drawn at random, and then damaged."""

import contextlib
from dataclasses import replace
from random import Random

import planner
from planner.core.columns import column
from planner.core.schedule import Schedule, Transfer
from tests.support.plans import edited, lay_out, without_row
from tests.support.traces import trace_of


def program(seed, length=14, weights=0):
    """Views, in-place writes, updates, random and run-once operators, and late sources."""
    rng, buffers, ops, storage, sources = Random(seed), {}, [], {}, []

    def add(**fields):
        name = f"b{len(buffers)}"
        buffers[name] = {"id": name, **fields}
        storage[name] = storage[fields["view_of"]] if "view_of" in fields else name
        return name

    def size():
        return rng.choice([0 if seed % 2 else 3, 8, 24, 64, 64, 100, 512, 1000])

    lasting = [add(size=size()) for _ in range(weights)]
    sources += lasting
    for index in range(length):
        if index < 2 or rng.random() < 0.08:
            sources.append(add(size=size(), start=index, external=rng.random() < 0.2))
        names = list(buffers)
        inputs = [rng.choice(rng.choice([names[-3:], names])) for _ in range(rng.randint(1, 3))]
        inputs += [rng.choice(lasting)] if lasting and rng.random() < 0.5 else []
        op = {"name": f"op{index}", "inputs": inputs, "cost": rng.randint(0, 100), "outputs": []}
        for _ in range(rng.choice([1, 1, 1, 1, 1, 2, 0])):
            target, draw = rng.choice(inputs), rng.random()
            if draw < 0.15:
                op["inputs"] = inputs = inputs if op["outputs"] or draw < 0.03 else [target]
                fields = {"view_of": rng.choice([target, *op["outputs"]])}
            elif draw < 0.3:
                fields = {"size": buffers[storage[target]]["size"], "overwrites": target}
            else:
                fields = {"size": size()}
            op["outputs"].append(add(**fields))
        updatable = [name for name in inputs if storage[name] in sources]
        if updatable and rng.random() < 0.15:
            op |= {"updates": [rng.choice(updatable)], "repeat_skips_updates": rng.random() < 0.5}
        op |= {"recomputable": rng.random() > 0.08, "random": rng.random() < 0.1}
        ops.append(op)
        if rng.random() < 0.08:
            add(view_of=rng.choice(list(buffers)))

    last_use = {storage[n]: i for i, op in enumerate(ops) for n in op["inputs"] + op["outputs"]}
    for name, buffer in buffers.items():
        if rng.random() < 0.1:
            buffer["keep"] = True
        elif name in last_use and rng.random() < 0.3:
            buffer["end"] = rng.randint(last_use[name] + 1, length)
    return trace_of(list(buffers.values()), ops, alignment=rng.choice([1, 8]))


def schedule_for(trace, rng):
    """Each step finds its inputs made, but no other rule of order is looked at."""
    steps = list(range(len(trace.ops)))
    makers = [
        {*trace.producer[row].tolist(), *trace.producer[trace.storage[row]].tolist()}
        for row in map(column, map(list.__add__, trace.ops.inputs, trace.ops.outputs))
    ]
    for _ in range(rng.choice([0, 3, 20])):
        at = rng.randrange(len(steps) - 1)
        if steps[at] not in makers[steps[at + 1]]:
            steps[at], steps[at + 1] = steps[at + 1], steps[at]
    for _ in range(rng.choice([0, 0, 1, 3])):
        at = rng.randint(1, len(steps))
        steps.insert(at, rng.choice(steps[:at]))

    computed = [b for b, owner in enumerate(trace.storage) if b == owner and trace.producer[b] >= 0]
    transfers = []
    for b in rng.sample(computed, min(len(computed), rng.randint(0, 4))):
        made, fetches = steps.index(trace.producer[b]), rng.choice([0, 1, 1, 1, 2])
        times = sorted(rng.randint(made + 1, len(steps)) for _ in range(2 + 2 * fetches))
        for i in range(0, len(times), 2):
            way = "device" if i else "host"
            transfers.append(Transfer(trace.buffers.ids[b], way, times[i], times[i + 1]))
    rng.shuffle(transfers)
    return Schedule(column(steps), tuple(transfers), rng.choice([10**9, 7 * 10**9 + 3]))


def with_sources_on_host(trace, schedule, rng):
    """Some sources come for stretches of their uses, and most updates go back."""
    b, steps = trace.buffers, schedule.steps.tolist()
    lasting = (trace.producer < 0) & (b.view_of < 0) & (b.start <= 0) & (b.external == 0)
    lasting &= (b.end < 0) | (b.end >= len(trace.ops))
    chosen = [row for row in lasting.nonzero()[0] if rng.random() < 0.8]
    transfers = list(schedule.transfers)
    for row in chosen:
        uses = [at for at, op in enumerate(steps) if row in trace.storage[trace.ops.inputs[op]]]
        free_from = 0
        while uses:
            count = rng.choice([1, 2, len(uses)])
            stretch, uses = uses[:count], uses[count:]
            fetch = sorted(rng.randint(free_from, stretch[0]) for _ in range(2))
            transfers.append(Transfer(b.ids[row], "device", *fetch))
            free_from = stretch[-1] + 1
            updates = [at for at in stretch if row in trace.storage[trace.ops.updates[steps[at]]]]
            if rng.random() < (0.95 if updates else 0.2):
                first, last = [stretch[0], *updates][-1] + 1, [*uses, len(steps)][0]
                send = sorted(rng.randint(first, last) for _ in range(2))
                transfers.append(Transfer(b.ids[row], "host", *send))
                free_from = max(free_from, send[1])
    rng.shuffle(transfers)
    on_host = tuple(b.ids[row] for row in chosen)
    return replace(schedule, transfers=tuple(transfers), on_host=on_host)


def valid_plans(seeds, weights=0):
    """With `weights`, they are of version 3."""
    for seed in seeds:
        rng, trace = Random(seed), program(seed, weights=weights)
        schedule = schedule_for(trace, rng)
        plan = lay_out(trace, with_sources_on_host(trace, schedule, rng) if weights else schedule)
        with contextlib.suppress(planner.InvalidPlanError):
            planner.verify(trace, plan)
            yield trace, plan


def with_transfer(plan, index, **changes):
    transfers = list(plan.transfers)
    transfers[index] = transfers[index]._replace(**changes)
    return replace(plan, transfers=tuple(transfers))


def mutated(plan, rng):
    """The plan with one small change, which may or may not break it."""
    row, other = (rng.randrange(len(plan.buffer)) for _ in range(2))
    at, step = rng.randrange(len(plan.schedule) - 1), rng.choice([-1, 1])
    swapped = plan.schedule.copy()
    swapped[[at, at + 1]] = swapped[[at + 1, at]]
    changes = [
        lambda: edited(plan, "offset", row, plan.offset[other]),
        lambda: edited(plan, "start", row, plan.start[row] + step),
        lambda: edited(plan, "end", row, plan.end[row] + step),
        lambda: without_row(plan, row),
        lambda: replace(plan, schedule=swapped),
        lambda: replace(plan, version=1),
    ]
    if plan.transfers:
        i = rng.randrange(len(plan.transfers))
        t = plan.transfers[i]
        changes += 2 * [
            lambda: with_transfer(plan, i, start=t.start + step),
            lambda: with_transfer(plan, i, end=t.end + step),
            lambda: with_transfer(plan, i, buffer=rng.choice(plan.ids)),
            lambda: with_transfer(plan, i, to="host" if t.to == "device" else "device"),
            lambda: replace(plan, transfers=plan.transfers[:i] + plan.transfers[i + 1 :]),
            lambda: replace(plan, transfers=(*plan.transfers, t)),
        ]
    if plan.on_host:
        changes += [
            lambda: replace(plan, version=2),
            lambda: replace(plan, on_host=plan.on_host[1:]),
            lambda: replace(plan, on_host=(*plan.on_host, rng.choice(plan.ids))),
        ]
    return rng.choice(changes)()
