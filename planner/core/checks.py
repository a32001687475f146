"""The rules of a valid trace. Compiled code indexes freely because these have passed."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from planner.core.columns import NONE, UNSET, Column, Lists
from planner.core.errors import InputError, RowError, quote, suggest
from planner.core.tables import KINDS, OP_LISTS, PHASES, Buffers, Ops
from planner.core.units import MAX_BYTES, format_bytes

MAX_ALIGNMENT = 2**30
MAX_TIME = 2**62
_TOO_LARGE = f"above the limit of {format_bytes(MAX_BYTES)}"

Mask = NDArray[np.bool_]
Cause = str | Callable[[int], str]


def check_alignment(alignment: int) -> None:
    if not isinstance(alignment, Integral) or not 1 <= alignment <= MAX_ALIGNMENT:
        raise InputError(f"alignment must be from 1 to {MAX_ALIGNMENT}, not {quote(alignment)}")


def _refuse(table: Buffers | Ops, faulty: Mask, cause: Cause, rows: Column | None = None) -> None:
    """Report the first faulty entry; `rows` maps entries to table rows where they differ."""
    if not faulty.any():
        return
    entry = int(faulty.argmax())
    row = entry if rows is None else int(rows[entry])
    text = cause if isinstance(cause, str) else cause(entry)
    if isinstance(table, Buffers):
        raise RowError("buffers", row, table.ids[row], text)
    raise RowError("ops", row, table.names[row], text)


def _passes_limit(values: NDArray[Any]) -> Mask:
    return np.cumsum(values, dtype=np.float64) > MAX_BYTES


def check_columns(buffers: Buffers, ops: Ops) -> None:
    """Each value is in its range."""
    b = buffers
    hashes = np.sort(np.fromiter(map(hash, b.ids), np.int64, len(b)))  # faster than a set
    if (hashes[1:] == hashes[:-1]).any():
        first_use: dict[str, int] = {}
        for row, name in enumerate(b.ids):
            if first_use.setdefault(name, row) != row:
                raise RowError("buffers", row, name, "this id is repeated")
    _refuse(b, b.size < 0, lambda row: f"size {b.size[row]} is negative")
    _refuse(b, b.size > MAX_BYTES, lambda row: f"size {b.size[row]} is {_TOO_LARGE}")
    _refuse(b, _passes_limit(b.size), f"the sum of sizes overflows here: it is {_TOO_LARGE}")
    _refuse(b, (b.offset < NONE) | (b.offset > MAX_BYTES), "offset is negative or too large")
    unusable = (b.alignment < 1) | (b.alignment > MAX_ALIGNMENT)
    _refuse(b, unusable, f"alignment must be from 1 to {MAX_ALIGNMENT}")
    _refuse(b, (b.kind < 0) | (b.kind >= len(KINDS)), "unknown kind")
    for name in ("start", "end"):
        time = getattr(b, name)
        _refuse(b, (time != UNSET) & (abs(time) > MAX_TIME), f"{name} is beyond ±2^62")
    for name in ("view_of", "overwrites"):
        target = getattr(b, name)
        _refuse(b, (target < NONE) | (target >= len(b)), f"{name} names no buffer")

    _refuse(ops, ops.cost < 0, lambda row: f"cost {ops.cost[row]} is negative")
    _refuse(ops, _passes_limit(ops.cost), "the sum of costs overflows here: it is above 2^60 ns")
    _check_details(b, ops)
    for name in OP_LISTS:
        lists: Lists = getattr(ops, name)
        unknown = (lists.values < 0) | (lists.values >= len(b))
        _refuse(ops, unknown, f"{name} names no buffer", lists.owners())


def _check_details(b: Buffers, ops: Ops) -> None:
    for row, shape in b.shape.items():
        if min(shape, default=0) < 0:
            raise RowError("buffers", row, b.ids[row], f"shape {list(shape)} has a negative length")
    for row, strides in b.strides.items():
        if len(strides) != len(b.shape.get(row, ())):
            raise RowError("buffers", row, b.ids[row], "strides and shape differ in length")
    for row, phase in ops.phase.items():
        if phase not in PHASES:
            cause = f"unknown phase {quote(phase)}; {suggest(phase, PHASES)}"
            raise RowError("ops", row, ops.names[row], cause)


def check_relations(buffers: Buffers, ops: Ops, storage: Column, producer: Column) -> None:
    """The rows agree with one another."""
    b = buffers
    _check_views(b, storage)
    misplaced = (b.offset != NONE) & (b.external != 0)
    _refuse(b, misplaced, "an external buffer has no placement, so it cannot have an offset")
    if (b.offset != NONE).any():
        unaligned = (b.offset != NONE) & (b.offset % b.alignment != 0)
        _refuse(b, unaligned, "its offset is not a multiple of its alignment")
    _refuse(b, (b.overwrites != NONE) & (producer == NONE), "only an output can overwrite")
    if ops:
        _check_dataflow(b, ops, storage, producer)
        _check_overwrites(b, ops, storage, producer)
        _check_recorded_times(b, ops, storage, producer)
    else:
        _check_spans(b)


def _check_views(b: Buffers, storage: Column) -> None:
    view = b.view_of != NONE
    partial = (b.view_offset != 0) | (b.view_size != UNSET)
    _refuse(b, partial & ~view, "view_offset and view_size need view_of")
    if not view.any():
        return
    _refuse(b, view[storage], "its chain of view_of is a circle")
    _refuse(b, view & (b.size != 0), "a view has no size of its own; did you mean view_size?")
    own_place = (b.external != 0) | (b.offset != NONE) | (b.overwrites != NONE) | (b.alignment != 1)
    _refuse(b, view & own_place, "external, offset, alignment and overwrites belong on its storage")
    extent = np.where(b.view_size == UNSET, 0, b.view_size)
    _refuse(b, (b.view_offset < 0) | (extent < 0), "view_offset or view_size is negative")
    _refuse(
        b,
        view & (extent > b.size[storage] - b.view_offset),
        lambda row: f"it does not fit inside {quote(b.ids[storage[row]])}",
    )


def _check_spans(b: Buffers) -> None:
    needs_span = (b.view_of == NONE) & (b.external == 0)
    has_start, has_end = b.start != UNSET, b.end != UNSET
    incomplete = (needs_span | has_start | has_end) & ~(has_start & has_end) & (b.external == 0)
    _refuse(b, incomplete, "without ops, every buffer needs a start and an end")
    _refuse(
        b,
        has_start & has_end & (b.end <= b.start),
        lambda row: (
            f"its lifetime [{b.start[row]}, {b.end[row]}) is empty: the end must be after the start"
        ),
    )


def _keys(lists: Lists, buffers: int) -> Column:
    """One number for each (operator, buffer) pair."""
    return lists.owners() * buffers + lists.values


def _check_dataflow(b: Buffers, ops: Ops, storage: Column, producer: Column) -> None:
    def refuse_entry(lists: Lists, faulty: Mask, cause: str) -> None:
        def describe(entry: int) -> str:
            return cause.format(quote(b.ids[lists.values[entry]]))

        _refuse(ops, faulty, describe, lists.owners())

    made, read, updated = ops.outputs.values, ops.inputs.values, ops.updates.values
    twice = np.bincount(made, minlength=len(b))[made] > 1
    refuse_entry(ops.outputs, twice, "{} is written more than once")
    written = np.maximum(producer, producer[storage])
    early = written[read] >= ops.inputs.owners()
    refuse_entry(ops.inputs, early, "it reads {} before it is written")
    early = producer[storage[made]] > producer[made]
    refuse_entry(ops.outputs, early, "it makes the view {} before its storage is written")
    _refuse(b, (b.external != 0) & (producer != NONE), "an output cannot be external")

    inputs = _keys(ops.inputs, len(b))
    unread = ~np.isin(_keys(ops.updates, len(b)), inputs)
    refuse_entry(ops.updates, unread, "it updates {}, which is not among its inputs")
    refuse_entry(
        ops.updates,
        producer[storage[updated]] != NONE,
        "it updates {}, which is not a source; write a new version that overwrites it instead",
    )
    if len(ops.saves.values):
        operands = np.concatenate([inputs, _keys(ops.outputs, len(b))])
        foreign = ~np.isin(_keys(ops.saves, len(b)), operands)
        refuse_entry(ops.saves, foreign, "it saves {}, which is neither its input nor its output")


def _check_overwrites(b: Buffers, ops: Ops, storage: Column, producer: Column) -> None:
    rows = np.flatnonzero(b.overwrites != NONE)
    target = b.overwrites[rows]
    unread = ~np.isin(producer[rows] * len(b) + target, _keys(ops.inputs, len(b)))
    for faulty, cause in [
        (unread, "its operator does not read"),
        (b.size[rows] != b.size[storage[target]], "has another size"),
    ]:
        if faulty.any():
            name = quote(b.ids[target[faulty.argmax()]])
            _refuse(b, faulty, f"it overwrites {name}, which {cause}", rows)


def _check_recorded_times(b: Buffers, ops: Ops, storage: Column, producer: Column) -> None:
    source = (b.view_of == NONE) & (producer == NONE)
    has_start, has_end = b.start != UNSET, b.end != UNSET
    outside = has_start & ((b.start < 0) | (b.start > len(ops)))
    _refuse(b, outside, f"with ops, start is an operator's index: from 0 to {len(ops)}")
    moved = has_start & (producer != NONE) & (b.start != producer)
    _refuse(b, moved, lambda row: f"an output starts at its operator, which is {producer[row]}")
    born = np.where(source & has_start, b.start, np.maximum(producer, 0))
    _refuse(b, has_end & (b.end <= born) & (b.end < len(ops)), "it ends before it is made")

    uses = np.concatenate([ops.inputs.values, ops.outputs.values])
    user = np.concatenate([ops.inputs.owners(), ops.outputs.owners()])
    used = storage[uses]
    freed = b.end.copy()
    np.maximum.at(freed, storage, np.where(has_end[storage], b.end, UNSET))
    _refuse(
        ops,
        user < born[used],
        lambda use: f"it uses {quote(b.ids[uses[use]])} before its start, {born[used[use]]}",
        user,
    )
    _refuse(
        ops,
        has_end[used] & (user >= freed[used]),
        lambda use: f"it uses {quote(b.ids[uses[use]])} after its end, {freed[used[use]]}",
        user,
    )
