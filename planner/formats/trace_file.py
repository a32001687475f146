"""The project's own trace format."""

from typing import Any

import msgspec

from planner.core.errors import InputError
from planner.core.history import History, HistoryRecord
from planner.core.records import BufferRecord, OpRecord, buffer_records, op_records, tabulate
from planner.core.tables import Buffers, Ops
from planner.core.trace import Trace
from planner.formats import typed_json
from planner.formats.files import InputFile
from planner.formats.reader import Reader
from planner.formats.span_rows import read_spans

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


class _SpansDocument(TraceDocument, kw_only=True):
    buffers: msgspec.Raw  # type: ignore[assignment]
    ops: tuple[()] = ()  # type: ignore[assignment]
    history: None = None


def _recognises(file: InputFile) -> bool:
    stated = (value for key, value in file.json_fields() if key.lower() == "format")
    return any(str(value).lower().startswith("planner-") for value in stated)


def _decode(data: bytes) -> tuple[TraceDocument, Buffers, Ops]:
    bare = typed_json.decode_exact(data, _SpansDocument, FORMAT, VERSION)
    if bare is not None and (buffers := read_spans(bare.buffers)) is not None:
        bare.buffers = msgspec.Raw()  # it kept the file's bytes alive
        return bare, buffers, Ops.of([])
    document = typed_json.decode(data, TraceDocument, FORMAT, VERSION)
    del data, bare  # the tables need the room
    return document, *tabulate(document.buffers, document.ops)


def _read(file: InputFile, device: str | None) -> Trace:
    document, buffers, ops = _decode(file.utf8())
    if not 0 <= (document.recorded_reserved_bytes or 0) < 2**63:
        raise InputError("recorded_reserved_bytes: it is negative or overflows 64 bits")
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
