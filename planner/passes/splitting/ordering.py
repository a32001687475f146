"""Putting the parts of chains among the trace's other operators."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from planner.core.records import OpRecord
from planner.core.rowwise import Cut
from planner.passes.editing import Draft, arguments_of, only_views
from planner.passes.splitting.chains import Chain, results_of
from planner.passes.splitting.parts import Parts, is_loss

Timed = tuple[int, OpRecord]  # with the recorded operator at whose place it now runs


@dataclass
class _Phase:
    """Operators of a chain that need nothing from each other but their own rows."""

    time: int
    ops: list[tuple[OpRecord, Cut]] = field(default_factory=list)
    made: list[str] = field(default_factory=list)  # storages, in parts
    late: set[str] = field(default_factory=set)  # storages that exist only once it is over
    others: list[Timed] = field(default_factory=list)  # the operators that were among its own


def split_chains(draft: Draft, counts: Sequence[tuple[Chain, int]]) -> None:
    """Edits the draft, so that each chain runs in that many parts."""
    recorded, timed = list(draft.ops), list(enumerate(draft.ops))
    for chain, count in counts:
        cuts = {id(recorded[at]): cut for at, cut in chain.cuts.items()}
        timed = _ChainSplit(draft, cuts, Parts(draft, chain, count), timed).run()

    draft.ops, times = [op for _, op in timed], [time for time, _ in timed]
    made = {name for op in draft.ops for name in op.outputs}
    read = {name for op in draft.ops for name in op.inputs}
    gone = {name for name in draft.producer if name not in made}
    draft.buffers = {
        name: buffer
        for name, buffer in draft.buffers.items()
        if name not in gone and (name in read or draft.storage_id(name) not in gone)
    }
    for op in draft.ops:
        op.saves = [name for name in op.saves if name in draft.buffers]
    for name, buffer in draft.buffers.items():
        if buffer.view_of is not None and buffer.view_of not in draft.buffers:
            buffer.view_of = draft.storage_id(name)
        if buffer.start is not None:
            buffer.start = None if name in made else bisect_left(times, buffer.start)
        if buffer.end is not None:
            buffer.end = max(bisect_left(times, buffer.end), (buffer.start or 0) + 1)


class _ChainSplit:
    """A phase runs at the place of its first operator. What it needs from among its own operators
    moves before it, and all else stays behind it."""

    def __init__(
        self, draft: Draft, cuts: Mapping[int, Cut], parts: Parts, timed: list[Timed]
    ) -> None:
        self._draft, self._cuts, self._parts, self._timed = draft, cuts, parts, timed
        self._result: list[Timed] = []
        self._in_parts: set[str] = set()
        self._joined = set(draft.kept)
        for _, op in timed:
            if cut := cuts.get(id(op)):
                self._joined.update(self._whole_reads(op, cut, list(self._in_parts)))
                self._in_parts.update(self._row_results(op, cut))
            elif not only_views(draft, op):
                self._joined.update(map(draft.storage_id, op.inputs))

    def run(self) -> list[Timed]:
        draft, phase = self._draft, None
        vanishing = self._in_parts - self._joined
        for time, op in self._timed:
            cut = self._cuts.get(id(op))
            if cut is None:
                if vanishing.intersection(map(draft.storage_id, op.inputs)):
                    continue  # it made a view, which each part now has of its own
                if phase is None:
                    self._result.append((time, op))
                    continue
                phase.others.append((time, op))
                if op.updates or not op.recomputable or self._is_late(op.inputs, phase, phase.made):
                    phase.late.update(map(draft.storage_id, op.updates + op.outputs))
                    phase.late.difference_update(phase.made)
                continue
            if phase and self._is_late(self._whole_reads(op, cut, phase.made), phase, phase.made):
                self._close(phase)
                phase = None
            phase = phase or _Phase(time)
            phase.ops.append((op, cut))
            rows = self._row_results(op, cut)
            phase.made += rows
            summed = results_of(draft, op)[: 1 if is_loss(op) else None]
            phase.late.update(set(summed).difference(rows))
        if phase:
            self._close(phase)
        return self._result

    def _row_results(self, op: OpRecord, cut: Cut) -> list[str]:
        results = zip(results_of(self._draft, op), cut.outputs, strict=True)
        return [name for name, axes in results if axes]

    def _whole_reads(self, op: OpRecord, cut: Cut, made: Sequence[str]) -> list[str]:
        """The storages that it reads, other than through their parts."""
        reads = zip(arguments_of(op), cut.inputs, strict=True)
        labels = (
            op.inputs[op.arguments["target"]["input"]] if is_loss(op) and op.arguments else None
        )
        return [
            self._draft.storage_id(name)
            for name, axes in reads
            if name == labels or not self._parts.has_parts_for(name, axes, made)
        ]

    def _is_late(self, names: Sequence[str], phase: _Phase, made: Sequence[str]) -> bool:
        draft = self._draft
        return any(
            storage in phase.late
            or storage in made
            or (storage not in draft.producer and (draft.buffers[storage].start or 0) > phase.time)
            for storage in map(draft.storage_id, names)
        )

    def _close(self, phase: _Phase) -> None:
        draft = self._draft
        written = self._parts.write(phase.ops, self._joined)
        needed = {name for op in written for name in op.inputs}
        needed.update([draft.storage_id(name) for name in needed if name in draft.buffers])
        before, after = [], []
        for time, op in reversed(phase.others):
            if needed.intersection(op.outputs):
                needed.update(op.inputs, map(draft.storage_id, op.inputs))
                before.append((phase.time, op))
            else:
                after.append((time, op))
        self._result += [*reversed(before), *((phase.time, op) for op in written), *reversed(after)]
