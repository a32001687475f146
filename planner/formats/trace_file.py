"""The project's own trace format."""

import re
from typing import Any

import msgspec

from planner.core.errors import InputError
from planner.core.history import History, HistoryRecord
from planner.core.records import (
    BufferRecord,
    OpRecord,
    Record,
    buffer_records,
    op_records,
    tabulate,
)
from planner.core.trace import Trace
from planner.formats import typed_json
from planner.formats.files import InputFile
from planner.formats.reader import Reader

FORMAT, VERSION = "planner-trace", 1


class TraceDocument(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format: str
    version: int
    name: str | None = None
    alignment: int = 1
    device: str | None = None
    source: dict[str, Any] = {}
    recorded_reserved_bytes: int | None = None
    meta: Any = None
    buffers: list[BufferRecord]
    ops: list[OpRecord] = []
    history: HistoryRecord | None = None


class _Span(Record):
    id: str
    size: int
    start: int
    end: int


class _SpansDocument(TraceDocument, kw_only=True):
    """The largest traces are bare lifetimes, and narrow records halve the work of reading them."""

    buffers: list[_Span]  # type: ignore[assignment]


def _recognises(file: InputFile) -> bool:
    return bool(re.search(r'"format"\s*:\s*"planner-', file.head_text, re.IGNORECASE))


def _read(file: InputFile, device: str | None) -> Trace:
    document = typed_json.decode(file.utf8(), TraceDocument, FORMAT, VERSION, _SpansDocument)
    if not 0 <= (document.recorded_reserved_bytes or 0) < 2**63:
        raise InputError("recorded_reserved_bytes: it is negative or overflows 64 bits")
    buffers, ops = tabulate(document.buffers, document.ops)
    history = document.history
    return Trace(
        buffers,
        ops,
        name=document.name or file.name,
        alignment=document.alignment,
        device=document.device,
        source=document.source,
        meta=document.meta,
        recorded_reserved_bytes=document.recorded_reserved_bytes,
        history=None if history is None else History.from_record(history, buffers),
    )


def encode(trace: Trace) -> bytes:
    document = TraceDocument(
        format=FORMAT,
        version=VERSION,
        name=trace.name,
        alignment=trace.alignment,
        device=trace.device,
        source=dict(trace.source),
        recorded_reserved_bytes=trace.recorded_reserved_bytes,
        meta=trace.meta,
        buffers=buffer_records(trace.buffers),
        ops=op_records(trace.ops, trace.buffers.ids),
        history=None if trace.history is None else trace.history.to_record(),
    )
    return typed_json.encode(document, tables=("buffers", "ops"))


READER = Reader("planner traces (JSON)", _recognises, _read)
