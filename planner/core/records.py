"""Buffers and operators one at a time, as files and recorders state them, to and from tables."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, TypeVar

import msgspec
import numpy as np

from planner.core.columns import Column, Lists, column
from planner.core.errors import RowError, quote, suggest
from planner.core.tables import (
    BUFFER_DEFAULTS,
    BUFFER_DETAILS,
    KINDS,
    OP_DEFAULTS,
    OP_DETAILS,
    OP_LISTS,
    Buffers,
    Ops,
)


class Record(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    pass


class BufferRecord(Record):
    id: str
    size: int | None = None
    kind: str = KINDS[0]
    start: int | None = None
    end: int | None = None
    view_of: str | None = None
    view_offset: int = 0
    view_size: int | None = None
    overwrites: str | None = None
    offset: int | None = None
    alignment: int = 1
    external: bool = False
    keep: bool = False
    requires_grad: bool = False
    stream: int = 0
    pool: int = 0
    shape: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None
    dtype: str | None = None
    meta: Any = None


class OpRecord(Record):
    name: str = ""
    inputs: list[str] = []
    outputs: list[str] = []
    cost: int = 0
    recomputable: bool = True
    updates: list[str] = []
    repeat_skips_updates: bool = False
    elementwise: bool = False
    saves: list[str] = []
    random: bool = False
    module: str | None = None
    line: str | None = None
    phase: str | None = None
    overload: str | None = None
    arguments: dict[str, Any] | None = None
    meta: Any = None


_RECORDS_IN_CACHE = 512
_REFERENCES = ("view_of", "overwrites")
AnyRecord = TypeVar("AnyRecord", BufferRecord, OpRecord)


def _defaults(kind: type[Record]) -> dict[str, Any]:
    return {field.name: field.default for field in msgspec.structs.fields(kind)}


def _given_fields(records: Sequence[Record]) -> dict[str, list[Any]]:
    """The values of each field that some record sets."""
    given: dict[str, list[Any]] = {}
    defaults = _defaults(type(records[0])) if records else {}
    for first in range(0, len(records), _RECORDS_IN_CACHE):
        rows = map(msgspec.structs.astuple, records[first : first + _RECORDS_IN_CACHE])
        for (name, default), values in zip(defaults.items(), zip(*rows, strict=True), strict=True):
            if name not in given and values.count(default) != len(values):
                given[name] = [default] * first
            if name in given:
                given[name] += values
    return given


class _Tabulator:
    """Turns the fields of one table's records into columns."""

    def __init__(self, table: str, records: Sequence[Record], name_field: str) -> None:
        self.table, self.given = table, _given_fields(records)
        self.names: list[str] = self.given.get(name_field, [""] * len(records))

    def fault(self, row: int, cause: str) -> RowError:
        return RowError(self.table, row, self.names[row], cause)

    def details(self, names: Sequence[str]) -> dict[str, Any]:
        return {
            name: {row: v for row, v in enumerate(self.given.get(name, [])) if v is not None}
            for name in names
        }

    def integers(self, name: str, values: list[Any], absent: int) -> Column:
        try:
            try:
                numbers, left_out = column(values), 0
            except TypeError:
                numbers = column([absent if value is None else value for value in values])
                left_out = values.count(None)
        except OverflowError:
            row = next(row for row, v in enumerate(values) if v and not -(2**63) <= v < 2**63)
            raise self.fault(row, f"{name} {quote(values[row])} overflows 64 bits") from None
        if absent < 0 and (numbers == absent).sum() > left_out:  # it would pass for left out
            raise self.fault(values.index(absent), f"{name} {absent} is negative")
        return numbers

    def coded(self, name: str, values: list[Any], codes: dict[Any, int]) -> Column:
        try:
            return column(list(map(codes.__getitem__, values)))
        except KeyError as error:
            [word] = error.args
            cause = f"unknown kind {quote(word)}; {suggest(word, KINDS)}"
            if name != "kind":
                cause = f"{name} names the unknown id {quote(word)}"
            raise self.fault(values.index(word), cause) from None

    def lists(self, name: str, row_of: dict[Any, int]) -> Lists:
        rows = self.given.get(name, [])
        try:
            values = list(map(row_of.__getitem__, chain.from_iterable(rows)))
        except KeyError as error:
            [word] = error.args
            row = next(row for row, ids in enumerate(rows) if word in ids)
            raise self.fault(row, f"{name} names the unknown id {quote(word)}") from None
        return Lists.from_lengths(list(map(len, rows)), values)


def tabulate(buffers: Sequence[BufferRecord], ops: Sequence[OpRecord] = ()) -> tuple[Buffers, Ops]:
    """The tables of a trace: `Trace(*tabulate(buffers, ops))`."""
    table = _Tabulator("buffers", buffers, "id")
    ids = table.names
    fields = {name: values for name, values in table.given.items() if name in BUFFER_DEFAULTS}
    if "size" not in fields or None in fields["size"]:
        for row, buffer in enumerate(buffers):
            if buffer.size is None and buffer.view_of is None:
                raise table.fault(row, "it needs a size, or view_of")

    row_of: dict[str | None, int] = {None: -1}
    if ops or any(name in fields for name in _REFERENCES):
        row_of.update(zip(ids, range(len(ids)), strict=True))
    columns = {}
    for name, values in fields.items():
        if name in _REFERENCES:
            columns[name] = table.coded(name, values, row_of)
        elif name == "kind":
            columns[name] = table.coded(name, values, _kind_codes(values))
        else:
            columns[name] = table.integers(name, values, BUFFER_DEFAULTS[name])
    return Buffers.of(ids, **table.details(BUFFER_DETAILS), **columns), _tabulate_ops(ops, row_of)


def _kind_codes(words: list[str]) -> dict[str, int]:
    spellings = {word: "-".join(word.lower().replace("_", " ").split()) for word in set(words)}
    return {word: KINDS.index(kind) for word, kind in spellings.items() if kind in KINDS}


def _tabulate_ops(ops: Sequence[OpRecord], row_of: dict[str | None, int]) -> Ops:
    table = _Tabulator("ops", ops, "name")
    columns: dict[str, Column | Lists] = {name: table.lists(name, row_of) for name in OP_LISTS}
    for name, default in OP_DEFAULTS.items():
        if name in table.given:
            columns[name] = table.integers(name, table.given[name], default)
    details = table.details(OP_DETAILS)
    details["phase"] = {row: word.strip().lower() for row, word in details["phase"].items()}
    return Ops.of(table.names, **details, **columns)


def _set_fields(
    records: list[AnyRecord], table: Buffers | Ops, defaults: dict[str, int], ids: Sequence[str]
) -> list[AnyRecord]:
    record_defaults = _defaults(BufferRecord) | _defaults(OpRecord)
    for name, default in defaults.items():
        rows = np.flatnonzero(getattr(table, name) != default)
        values = getattr(table, name)[rows].tolist()
        if name in _REFERENCES or name == "kind":
            values = map((KINDS if name == "kind" else ids).__getitem__, values)
        elif isinstance(record_defaults[name], bool):
            values = map(bool, values)
        for row, value in zip(rows.tolist(), values, strict=True):
            setattr(records[row], name, value)
    for name in BUFFER_DETAILS if isinstance(table, Buffers) else OP_DETAILS:
        for row, value in getattr(table, name).items():
            setattr(records[row], name, value)
    return records


def buffer_records(buffers: Buffers) -> list[BufferRecord]:
    is_view = (buffers.view_of >= 0).tolist()
    records = [
        BufferRecord(name, None if view else 0)
        for name, view in zip(buffers.ids, is_view, strict=True)
    ]
    return _set_fields(records, buffers, BUFFER_DEFAULTS, buffers.ids)


def op_records(ops: Ops, ids: Sequence[str]) -> list[OpRecord]:
    records = [OpRecord(name) for name in ops.names]
    for name in OP_LISTS:
        for record, rows in zip(records, getattr(ops, name), strict=True):
            setattr(record, name, [ids[row] for row in rows])
    return _set_fields(records, ops, OP_DEFAULTS, ids)
