"""The largest JSON traces are bare lifetimes. Read in batches, they need half the memory."""

import re
from array import array
from collections.abc import Iterator
from operator import attrgetter
from typing import Annotated

import msgspec

from planner.core.records import Record
from planner.core.tables import Buffers

_BATCH_BYTES = 2**15
_BETWEEN_ROWS = re.compile(rb"\}\s*(,)\s*\{")
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Span(Record):
    id: str
    size: _Count
    start: _Count
    end: _Count


_BATCH = msgspec.json.Decoder(list[_Span])


def read_spans(rows: msgspec.Raw) -> Buffers | None:
    """The table for a JSON array of spans, or None if it needs the general reader."""
    ids: list[str] = []
    columns = {name: array("q") for name in ("size", "start", "end")}
    for batch in _batches(memoryview(rows)):
        try:
            spans = _BATCH.decode(batch)
        except msgspec.DecodeError:
            return None
        ids += map(attrgetter("id"), spans)
        for name, values in columns.items():
            values.fromlist(list(map(attrgetter(name), spans)))
    return Buffers.of(ids, None, **columns)


def _batches(rows: memoryview) -> Iterator[bytes]:
    """Shorter arrays. A cut that falls inside a string leaves one that does not parse."""
    opening, first = b"", 0
    while cut := _BETWEEN_ROWS.search(rows, first + _BATCH_BYTES):
        yield opening + rows[first : cut.start(1)] + b"]"
        opening, first = b"[", cut.end(1)
    yield opening + rows[first:]
