"""Recompute rules in plain Python: oracles for tests and baselines for benchmarks.

They take traces without views, in-place writes or updates, whose sources last throughout.
"""

import heapq
from itertools import accumulate, combinations
from math import inf


class _Plain:
    def __init__(self, trace):
        self.inputs, self.outputs = list(trace.ops.inputs), list(trace.ops.outputs)
        self.cost, self.size = trace.ops.cost.tolist(), trace.buffers.size.tolist()
        self.maker = trace.producer.tolist()
        self.kept = trace.buffers.keep.nonzero()[0].tolist()
        self.sources = {b for b, op in enumerate(self.maker) if op < 0}
        self.last_use = {
            b: op for op, reads in enumerate(self.inputs) for b in reads + self.outputs[op]
        }

    def bytes(self, buffers):
        return sum(self.size[b] for b in buffers)

    def loads(self, schedule):
        needed, loads = {*self.kept, *self.sources}, []
        held = self.bytes(needed)
        for op in reversed(schedule):
            for b in self.inputs[op] + self.outputs[op]:
                held += 0 if b in needed else self.size[b]
                needed.add(b)
            loads.append(held)
            needed.difference_update(self.outputs[op])
            held -= self.bytes(self.outputs[op])
        return loads[::-1]


def optimum(trace, budget):
    """The least recompute cost of any plan, or None: Dijkstra over (next operator, held set)."""
    t = _Plain(trace)
    room, repeatable = budget - t.bytes(t.sources), trace.ops.recomputable.tolist()
    queue, seen = [(0, 0, ())], set()
    while queue:
        cost, done, held = heapq.heappop(queue)
        if (done, held) in seen:
            continue
        seen.add((done, held))
        if done == len(t.cost) and t.sources.union(held).issuperset(t.kept):
            return cost
        for fewer in combinations(held, max(len(held) - 1, 0)):
            heapq.heappush(queue, (cost, done, fewer))
        for op in range(min(done + 1, len(t.cost))):
            after = tuple(sorted({*held, *t.outputs[op]}))
            ready = t.sources.union(held).issuperset(t.inputs[op])
            if ready and t.bytes(after) <= room and (op == done or repeatable[op]):
                heapq.heappush(queue, (cost + (op < done) * t.cost[op], max(done, op + 1), after))
    return None


class _Online(_Plain):
    def __init__(self, trace, budget):
        super().__init__(trace)
        self.room, self.clock, self.schedule = budget - self.bytes(self.sources), 1, []
        self.resident, self.candidates = set(self.sources), {}
        self.locks = [int(b in self.sources) for b in range(len(self.size))]
        self.stamp, self.neighbours = [0] * len(self.size), [set() for _ in self.size]
        self.group_of, self.parent, self.total = {}, [], []

    def root(self, b):
        group = self.group_of[b]
        while self.parent[group] != group:
            self.parent[group] = self.parent[self.parent[group]]
            group = self.parent[group]
        return group

    def new_group(self, b, total):
        self.group_of[b] = len(self.parent)
        self.parent.append(len(self.parent))
        self.total.append(total)

    def groups_around(self, b):
        return {self.root(other) for other in self.neighbours[b] if other not in self.resident}

    def score(self, b):
        cost = self.cost[self.maker[b]] + sum(self.total[g] for g in self.groups_around(b))
        divisor = self.size[b] * (self.clock - self.stamp[b])
        return cost / divisor if divisor else inf

    def evict(self, b):
        self.resident.remove(b)
        del self.candidates[b]
        self.room += self.size[b]
        groups = self.groups_around(b)
        self.new_group(b, self.cost[self.maker[b]] + sum(self.total[g] for g in groups))
        for group in groups:
            self.parent[group] = self.group_of[b]

    def lock(self, b):
        self.locks[b] += 1
        self.candidates.pop(b, None)

    def fetch(self, b):
        if b not in self.resident:
            self.run(self.maker[b])
        self.lock(b)

    def run(self, op):
        inputs, [output] = self.inputs[op], self.outputs[op]
        for b in inputs:
            self.stamp[b] = self.clock
        for b in sorted(inputs, key=lambda b: b not in self.resident):
            self.fetch(b)
        while self.size[output] > self.room:
            self.evict(min(reversed(self.candidates), key=self.score))
        self.clock += self.cost[op]
        self.room -= self.size[output]
        self.resident.add(output)
        self.total[self.root(output)] -= self.cost[op]
        self.candidates[output] = None
        for b in inputs:
            self.locks[b] -= 1
            if not self.locks[b]:
                self.candidates[b] = None
        self.schedule.append(op)


def dtr_online(trace, budget):
    """The eq-class heuristic, for operators with one output."""
    t = _Online(trace, budget)
    for op, [output] in enumerate(t.outputs):
        t.new_group(output, 0)
        for b in t.inputs[op]:
            t.neighbours[b].add(output)
            t.neighbours[output].add(b)
        t.run(op)
        t.stamp[output] = t.clock
        for b in sorted({*t.inputs[op], output} - t.sources - set(t.kept)):
            if t.last_use[b] == op:
                t.evict(b)
    for b in t.kept:
        t.fetch(b)
    return t.schedule


def checkpoint(trace, budget):
    t, count = _Plain(trace), len(trace.ops)
    recorded = list(range(count))
    loads = t.loads(recorded)
    peak, turn = max(loads), loads.index(max(loads))
    last_forward, first_backward, change = {}, {}, [0] * (turn + 2)
    for op, reads in enumerate([*t.inputs, t.kept]):
        for b in set(reads) - t.sources:
            last_forward.update({b: op}) if op <= turn else first_backward.setdefault(b, op)
    for b, op in last_forward.items():
        change[t.maker[b] + 1] += t.size[b]
        change[op + 1] -= t.size[b]
    crossing = list(accumulate(change))
    saves = (t.bytes(b for b in made if b in first_backward) for made in t.outputs[: turn + 1])
    saved = [0, *accumulate(saves)]

    def segments(size):
        begin = 0
        while saved[-1] - saved[begin] > size and begin < turn:
            end = begin + 1
            for later in range(begin + 2, turn + 1):
                if saved[later] - saved[begin] > size:
                    break
                if 2 * (saved[end] - saved[begin]) < size or crossing[later] <= crossing[end]:
                    end = later
            made = (b for outputs in t.outputs[begin:end] for b in outputs)
            inner = {b for b in made if last_forward.get(b, -1) < end}
            dropped = {b for b in inner if b in first_backward}
            wanted, repeats = set(dropped), []
            for op in reversed(range(begin, end)):
                if wanted.intersection(t.outputs[op]):
                    repeats.append(op)
                    wanted.update(inner.intersection(t.inputs[op]))
            yield min(map(first_backward.get, dropped), default=0), repeats[::-1], t.bytes(dropped)
            begin = end

    def rerunning(chosen):
        before = {}
        for stage, repeats, _ in chosen:
            before.setdefault(stage, []).extend(repeats)
        schedule = [step for op in range(count + 1) for step in [*before.get(op, ()), op]][:-1]
        return max(*t.loads(schedule), budget), sum(t.cost[op] for op in schedule), schedule

    tried, parts = [rerunning([])], 2
    while peak > budget and parts * parts <= 16 * count:
        every, leading, load = list(segments(-(-saved[-1] // parts))), 0, peak
        while load > budget and leading < len(every):
            load, leading = load - every[leading][2], leading + 1
        tried.append(rerunning(every[:leading]))
        if tried[-1][0] > budget:
            tried.append(rerunning(every))
        parts += (parts + 3) // 4
    return min(tried, key=lambda outcome: outcome[:2])[2]
