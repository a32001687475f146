"""The classic strategies in plain Python: oracles for tests and baselines for benchmarks.

The placement rules take (size, start, end) rows and return offsets.
"""

from functools import cache
from itertools import accumulate
from math import inf, log


def rows_of(trace):
    b = trace.buffers
    return list(zip(b.size.tolist(), b.start.tolist(), b.end.tolist(), strict=True))


def naive(rows):
    offsets, top = [], 0
    for size, _, _ in rows:
        offsets.append(top)
        top += size
    return offsets


def sharing(rows):
    sizes, ends, group_of = [], [], {}
    for i in sorted(range(len(rows)), key=lambda i: rows[i][2]):
        size, start, end = rows[i]
        free = [group for group in range(len(sizes)) if ends[group] <= start]
        if not free:
            free = [len(sizes)]
            sizes.append(size)
            ends.append(end)
        group = group_of[i] = min(free, key=lambda group: abs(sizes[group] - size))
        sizes[group], ends[group] = max(sizes[group], size), end
    bases = [0, *accumulate(sizes)]
    return [bases[group_of[i]] for i in range(len(rows))]


def first_fit(rows):
    offsets, live = [0] * len(rows), []
    for i in sorted(range(len(rows)), key=lambda i: rows[i][1:]):
        size, start, end = rows[i]
        live = sorted(entry for entry in live if entry[2] > start)
        for offset, top, _ in live:
            if offset - offsets[i] >= size:
                break
            offsets[i] = top
        if size:
            live.append((offsets[i], offsets[i] + size, end))
    return offsets


def dtr(trace, threshold):
    """The schedule, for a trace with no views, in-place writes, updates or run-once operators."""
    size, cost = trace.buffers.size.tolist(), trace.ops.cost.tolist()
    maker, kept = trace.producer.tolist(), trace.buffers.keep.tolist()
    inputs, outputs = (
        [list(dict.fromkeys(row)) for row in trace.ops.inputs],
        list(trace.ops.outputs),
    )
    readers = [[] for _ in size]
    for op, row in enumerate(inputs):
        for v in row:
            readers[v].append(op)
    live, pins, schedule = {v for v in range(len(size)) if maker[v] < 0}, [], []

    def victim(now):
        @cache
        def ancestry(v):
            absent = [ancestry(u) for u in inputs[maker[v]] if u not in live]
            time = max(cost[maker[v]], 1) + sum(t for t, _ in absent)
            return time, size[v] + sum(m for _, m in absent)

        @cache
        def paths(v):
            return 1 + sum(paths(u) for op in readers[v] for u in outputs[op] if u not in live)

        for v in reversed(range(len(size))):  # fills the memo without deep recursion
            paths(v)
        best, lowest = None, inf
        for v in sorted(live):
            if maker[v] >= 0 and size[v] and not kept[v] and v not in pins:
                time, memory = ancestry(v)
                distance = next((op - now for op in readers[v] if op > now), 2**64)
                score = log(paths(v) * time * memory) - log(size[v] * distance)
                if score < lowest - 1e-9:
                    best, lowest = v, score
        return best

    def run(op, now):
        pins.extend(inputs[op])
        for v in inputs[op]:
            if v not in live:
                run(maker[v], now)
        needed = sum(size[v] for v in outputs[op])
        while sum(size[v] for v in live) + needed >= threshold and (v := victim(now)) is not None:
            live.remove(v)
        schedule.append(op)
        live.update(outputs[op])
        del pins[len(pins) - len(inputs[op]) :]

    for now in range(len(inputs)):
        run(now, now)
        for v in inputs[now] + outputs[now]:
            if maker[v] >= 0 and not kept[v] and max(readers[v], default=0) <= now:
                live.discard(v)
    return schedule
