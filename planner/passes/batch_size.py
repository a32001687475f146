"""The trace of a step at any batch size, from recordings of it at two."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from numbers import Integral
from typing import Any

import numpy as np

from planner.core.columns import NONE, UNSET, Column, Lists, column
from planner.core.errors import InputError, quote
from planner.core.records import BufferRecord
from planner.core.tables import Buffers, Ops
from planner.core.trace import Trace
from planner.core.units import MAX_BYTES
from planner.passes.baseline import BEFORE_SPLIT
from planner.passes.layouts import span_bytes

_SAME_IN_BUFFERS = ("view_of", "overwrites", "external", "keep", "alignment")


class BatchModel:
    """`BatchModel({8: trace_at_8, 16: trace_at_16}).at(64)` is the trace at 64."""

    def __init__(self, recordings: dict[int, Trace]) -> None:
        if len(recordings) != 2:
            raise InputError("it takes recordings at exactly two different batch sizes")
        self._batches = sorted(map(_checked, recordings))
        self._small, self._large = small, large = [recordings[batch] for batch in self._batches]
        if difference := _difference(small, large):
            raise InputError(f"the two recordings differ in structure: {difference}")
        if (small.buffers.offset != NONE).any() or (large.buffers.offset != NONE).any():
            raise InputError("fixed offsets cannot be carried to another batch size")
        if large.buffers.size.sum() <= small.buffers.size.sum():
            raise InputError(
                f"the recording at batch {self._batches[1]} is no larger than the one at batch "
                f"{self._batches[0]}; are the batch sizes given in the order of the recordings?"
            )

    def at(self, batch: int) -> Trace:
        batch = _checked(batch)
        small, large, b = self._small, self._large, self._large.buffers
        size = self._scaled(small.buffers.size, b.size, batch)
        room = size[large.storage]
        offset = np.minimum(self._scaled(small.buffers.view_offset, b.view_offset, batch), room)
        extent = np.minimum(self._scaled(_extents(small), _extents(large), batch), room - offset)
        whole = (small.buffers.view_size == UNSET) & (b.view_size == UNSET)
        buffers = replace(
            b,
            size=size,
            view_offset=column(offset),
            view_size=column(np.where(whole, UNSET, extent)),
        )
        buffers = self._with_shapes(buffers, np.where(b.view_of == NONE, size, extent), batch)
        arguments = self._scaled_details(small.ops.arguments, large.ops.arguments, batch)
        lost = set(b.shape).difference(buffers.shape)
        # Without its operands' shapes, nobody can tell whether an operator may work in place.
        known = [
            lost.isdisjoint([*i, *o])
            for i, o in zip(large.ops.inputs, large.ops.outputs, strict=True)
        ]
        ops = replace(
            large.ops,
            cost=self._scaled(small.ops.cost, large.ops.cost, batch),
            elementwise=column(large.ops.elementwise * np.array(known, dtype=np.int64)),
            arguments=arguments,
        )
        stale = ("input_shape", BEFORE_SPLIT)
        source = {key: value for key, value in large.source.items() if key not in stale}
        return Trace(
            buffers,
            ops,
            name=f"{large.name}@{batch}",
            alignment=large.alignment,
            device=large.device,
            source=source | {"batch": batch, "scaled_from": self._batches, "costs": "estimated"},
        )

    def _with_shapes(self, buffers: Buffers, spans: Column, batch: int) -> Buffers:
        """A shape is kept where it fits the bytes that its buffer now has."""
        small, large = self._small.buffers, self._large.buffers
        shapes = self._scaled_details(small.shape, large.shape, batch)
        strides = self._scaled_details(small.strides, large.strides, batch)
        for row, shape in list(shapes.items()):
            scaled = BufferRecord(
                "", shape=shape, strides=strides.get(row), dtype=large.dtype.get(row)
            )
            has_strides = row in strides or not (row in small.strides or row in large.strides)
            if not has_strides or min(shape, default=0) < 0 or span_bytes(scaled) > spans[row]:
                del shapes[row]
        return replace(
            buffers, shape=shapes, strides={r: s for r, s in strides.items() if r in shapes}
        )

    def _scaled_details(
        self, at_small: Mapping[int, Any], at_large: Mapping[int, Any], batch: int
    ) -> dict[int, Any]:
        """Those of a field's values that are constant, or whose whole numbers follow the batch."""
        small, large = self._batches

        def scaled(low: Any, high: Any) -> Any:
            if low == high or batch == large:
                return high
            if isinstance(low, dict) and isinstance(high, dict) and low.keys() == high.keys():
                return {key: scaled(low[key], high[key]) for key in high}
            if isinstance(low, list | tuple) and isinstance(high, list | tuple):
                return type(high)(scaled(*pair) for pair in zip(low, high, strict=True))
            if type(low) is type(high) is int:
                is_square = low * large**2 == high * small**2
                line = low + Fraction((high - low) * (batch - small), large - small)
                value = Fraction(high * batch**2, large**2) if is_square else line
                if value.denominator == 1:
                    return int(value)
            raise ValueError

        details = {}
        for row in at_large.keys() & at_small.keys():
            with suppress(ValueError):
                details[row] = scaled(at_small[row], at_large[row])
        return details

    def _scaled(self, at_small: Column, at_large: Column, batch: int) -> Column:
        """A line through the two values, unless they are exactly as the batch squared."""
        small, large = self._batches
        low, high = at_small.astype(object), at_large.astype(object)  # products pass 64 bits
        values = low - (high - low) * (small - batch) // (large - small)
        square = low * large**2 == high * small**2
        values = np.where(square, -(-high * batch**2 // large**2), values)
        # Shrinking with the batch is noise, or another algorithm's workspace: assume the worse.
        if batch != large:
            values = np.where(high < low, low, values)
        if values.max(initial=0) > MAX_BYTES:
            raise InputError(f"the sizes overflow at batch {batch}")
        return column(np.maximum(values, 0))


def _checked(batch: int) -> int:
    if not isinstance(batch, Integral) or batch < 1:
        raise InputError(f"a batch size is a whole number from 1 up, not {quote(batch)}")
    return int(batch)


def _extents(trace: Trace) -> Column:
    b = trace.buffers
    return np.where(b.view_size == UNSET, b.size[trace.storage] - b.view_offset, b.view_size)


def _difference(one: Trace, other: Trace) -> str | None:
    """The first thing that two recordings of the same step would have in common, and do not."""
    for at, names in enumerate(zip(one.ops.names, other.ops.names, strict=False)):
        if names[0] != names[1]:
            return f"operator {at} is {quote(names[0])} in one and {quote(names[1])} in the other"
    counts: dict[str, tuple[Buffers | Ops, Buffers | Ops]] = {
        "operators": (one.ops, other.ops),
        "buffers": (one.buffers, other.buffers),
    }
    for what, (ours, theirs) in counts.items():
        if len(ours) != len(theirs):
            return f"one has {len(ours)} {what} and the other {len(theirs)}"
    for field in ("inputs", "outputs", "updates"):
        lists: list[Lists] = [getattr(trace.ops, field) for trace in (one, other)]
        for at, (these, those) in enumerate(zip(*lists, strict=True)):
            if these != those:
                return f"operator {at} ({quote(one.ops.names[at])}) has other {field}"

    columns = {f: [getattr(t.buffers, f) for t in (one, other)] for f in _SAME_IN_BUFFERS}
    if not one.ops:
        columns["lifetime"] = [_event_order(one.buffers), _event_order(other.buffers)]
    for field, (left, right) in columns.items():
        if (left != right).any():
            row = int(np.argmax(left != right)) % len(one.buffers)
            return f"buffer {quote(one.buffers.ids[row])} differs in its {field}"
    return None


def _event_order(buffers: Buffers) -> Column:
    """The starts and then the ends, as ranks, since two recordings need not share a clock."""
    return np.unique(np.concatenate([buffers.start, buffers.end]), return_inverse=True)[1]
