"""Finding the chains of operators that can run on a few rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from math import gcd, prod

from planner.core import rowwise
from planner.core.records import BufferRecord, OpRecord
from planner.core.rowwise import Axes, Cut
from planner.passes.editing import Draft, arguments_of, only_views
from planner.passes.layouts import element_bytes, elements, strides_of

# A chain takes in the tensors with about half the elements of its widest, or more.
_WIDE = 0.45
_LEAST_SHARE = 0.005  # of the peak, for the widest tensor of a chain


@dataclass
class Chain:
    """Its *wide* storages never exist whole. Its operators are all that make or read them."""

    wide: set[str] = field(default_factory=set)
    cuts: dict[int, Cut] = field(default_factory=dict)  # by operator
    units: int = 0  # the rows of every operator divide into this many equal units
    pressure: int = 0  # the most bytes of wide storages that one operator needs


def results_of(draft: Draft, op: OpRecord) -> list[str]:
    return [name for name in op.outputs if draft.buffers[name].kind != "workspace"]


def spans_storage(draft: Draft, name: str, axes: Axes) -> bool:
    """Whether these rows are the storage's outermost axes, so that its parts hold whole rows."""
    buffer = draft.buffers[name]
    rows = _long_axes(buffer, axes)
    if not rows or buffer.shape is None:
        return False
    row_bytes = rows[-1][1] * element_bytes(buffer)
    others = zip(range(len(buffer.shape)), buffer.shape, strides_of(buffer), strict=True)
    reach = 1 + sum((size - 1) * stride for axis, size, stride in others if axis not in axes)
    within_a_row = buffer.view_offset + reach * element_bytes(buffer) <= row_bytes
    return within_a_row and row_bytes * prod(size for size, _ in rows) == draft.storage(name).size


def _long_axes(buffer: BufferRecord, axes: Axes) -> list[tuple[int, int]]:
    shape, strides = buffer.shape or (), strides_of(buffer)
    return [(shape[axis], strides[axis]) for axis in axes if shape[axis] != 1]


def forget_shape_reads(draft: Draft) -> None:
    """An operator that reads only a tensor's description need not wait for it.

    The backward pass begins with one, `ones_like(loss)`, and can then start on the first part.
    """
    for at, op in enumerate(draft.ops):
        made = draft.buffers[op.outputs[0]] if op.outputs else None
        name = op.name.removeprefix("new_").removesuffix("_like").removesuffix("_strided")
        if name not in ("ones", "zeros", "empty") or not made or made.shape is None or made.strides:
            continue
        if op.name.startswith("new_") or (op.name.endswith("_like") and not made.shape):
            for storage in {draft.storage(name).id for name in op.inputs}:
                draft.readers[storage].remove(at)
            op.name, op.inputs, op.overload = name, [], "memory_format" if name == "empty" else None
            op.saves = [name for name in op.saves if name in op.outputs]
            op.arguments = {"size": list(made.shape), "dtype": f"torch.{made.dtype}"}


class _Finder:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._cuts: dict[int, list[Cut]] = {}

    def chains(self) -> Iterator[Chain]:
        draft = self._draft
        least = draft.trace.live_bytes * _LEAST_SHARE
        large = [b for b in draft.buffers.values() if b.shape and (b.size or 0) >= least]
        tried: set[str] = set()
        taken: set[int] = set()
        for seed in sorted(large, key=elements, reverse=True):
            if seed.id not in tried:
                chain = self._grown(seed)
                tried |= chain.wide
                if self._is_worthwhile(chain, seed) and taken.isdisjoint(chain.cuts):
                    taken.update(chain.cuts)
                    yield chain

    def _grown(self, seed: BufferRecord) -> Chain:
        draft, chain = self._draft, Chain()
        pending, seen = [seed.id], {seed.id}
        while pending:
            storage = pending.pop()
            cuts = self._cuts_around(storage, chain)
            if cuts is None:
                continue
            chain.wide.add(storage)
            chain.cuts |= cuts
            for at, cut in cuts.items():
                for name, axes in self._operands(at, cut):
                    other = draft.storage(name)
                    if axes and other.id not in seen and elements(other) >= _WIDE * elements(seed):
                        seen.add(other.id)
                        pending.append(other.id)
        self._add_statistics(chain)
        for at, cut in chain.cuts.items():
            operands = self._operands(at, cut)
            name, axes = next(operand for operand in operands if operand[1])
            chain.units = gcd(chain.units, self._rows(name, axes))
            wide = {draft.storage(name).id for name, _ in operands} & chain.wide
            chain.pressure = max(chain.pressure, sum(draft.buffers[s].size or 0 for s in wide))
        return chain

    def _cuts_around(self, storage: str, chain: Chain) -> dict[int, Cut] | None:
        """How each operator that touches the storage is cut, if all can be."""
        draft = self._draft
        if storage in draft.kept or storage not in draft.producer:
            return None
        if draft.buffers[storage].offset is not None:
            return None
        cuts = {}
        for at in [draft.producer[storage], *draft.readers.get(storage, ())]:
            if not only_views(draft, draft.ops[at]):
                options = [chain.cuts[at]] if at in chain.cuts else self._options(at)
                cut = next((cut for cut in options if self._reads_by_rows(at, cut, storage)), None)
                if cut is None:
                    return None
                cuts[at] = cut
        return cuts

    def _add_statistics(self, chain: Chain) -> None:
        """Left out, work on one number a row, as in a written-out softmax, would cut the chain."""
        draft, pending = self._draft, list(chain.cuts)
        while pending:
            at = pending.pop()
            for name, axes in zip(
                results_of(draft, draft.ops[at]), chain.cuts[at].outputs, strict=True
            ):
                if not axes or elements(draft.buffers[name]) != self._rows(name, axes):
                    continue
                for reader in set(draft.readers.get(name, ())).difference(chain.cuts):
                    for cut in self._options(reader):
                        operands = [pair for pair in self._operands(reader, cut) if pair[1]]
                        narrow = all(
                            elements(draft.buffers[n]) == self._rows(n, a) for n, a in operands
                        )
                        if narrow and self._reads_by_rows(reader, cut, name):
                            chain.cuts[reader] = cut
                            pending.append(reader)
                            break

    def _is_worthwhile(self, chain: Chain, seed: BufferRecord) -> bool:
        """What is joined again at its end must be well below what it splits."""
        draft = self._draft
        joined = (
            elements(draft.buffers[name])
            for at, cut in chain.cuts.items()
            for name, axes in zip(results_of(draft, draft.ops[at]), cut.outputs, strict=True)
            if axes and name not in chain.wide
        )
        return chain.units > 1 and max(joined, default=0) < _WIDE * elements(seed)

    def _rows(self, name: str, axes: Axes) -> int:
        return prod(size for size, _ in _long_axes(self._draft.buffers[name], axes))

    def _operands(self, at: int, cut: Cut) -> list[tuple[str, Axes]]:
        op = self._draft.ops[at]
        names = [*arguments_of(op), *results_of(self._draft, op)]
        return list(zip(names, cut.inputs + cut.outputs, strict=True))

    def _reads_by_rows(self, at: int, cut: Cut, storage: str) -> bool:
        draft = self._draft
        uses = [use for use in self._operands(at, cut) if draft.storage(use[0]).id == storage]
        # A workspace is no operand, and has no rows.
        return bool(uses) and all(spans_storage(draft, name, axes) for name, axes in uses)

    def _options(self, at: int) -> list[Cut]:
        if at not in self._cuts:
            try:
                self._cuts[at] = list(self._possible_cuts(at))
            except (LookupError, TypeError):  # a file's arguments are not the operator's own
                self._cuts[at] = []
        return self._cuts[at]

    def _possible_cuts(self, at: int) -> Iterator[Cut]:
        draft, op = self._draft, self._draft.ops[at]
        inputs = [draft.buffers[name] for name in arguments_of(op)]
        outputs = [draft.buffers[name] for name in results_of(draft, op)]
        if op.arguments is None or op.updates or not op.recomputable or "out" in op.arguments:
            return
        if any(b.shape is None or 0 in b.shape or not b.dtype for b in inputs + outputs):
            return
        if any(buffer.view_of for buffer in outputs):
            return
        if op.name.endswith("_") and draft.extent(inputs[0].id) != outputs[0].size:
            return  # it writes a slice of its storage
        shapes = [[buffer.shape or () for buffer in buffers] for buffers in (inputs, outputs)]
        for cut in rowwise.cuts(op.name, op.arguments, shapes[0], shapes[1], op.elementwise):
            operands = [(name, axes) for name, axes in self._operands(at, cut) if axes]
            made = zip(outputs, cut.outputs, strict=True)
            if (
                len({self._rows(name, axes) for name, axes in operands}) == 1
                and all(_are_one_axis(draft.buffers[name], axes) for name, axes in operands)
                and all(spans_storage(draft, buffer.id, axes) for buffer, axes in made if axes)
            ):
                yield cut


def _are_one_axis(buffer: BufferRecord, axes: Axes) -> bool:
    pairs = pairwise(_long_axes(buffer, axes))
    return all(outer == size * stride for (_, outer), (size, stride) in pairs)


def find_chains(draft: Draft) -> list[Chain]:
    """The chains of a trace, which share no operator. It edits the draft, harmlessly."""
    forget_shape_reads(draft)
    return list(_Finder(draft).chains())
