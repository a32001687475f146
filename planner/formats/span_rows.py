"""The largest JSON traces are bare lifetimes. Read in batches, they need half the memory."""

from array import array
from operator import attrgetter
from typing import Annotated

import msgspec

from planner.core.records import Record
from planner.core.tables import Buffers

_BATCH_ROWS = 512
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
    try:
        unread = msgspec.json.decode(rows, type=list[msgspec.Raw])
    except msgspec.DecodeError:
        return None
    unread.reverse()  # so that each batch is let go of once it is read
    while batch := unread[: -_BATCH_ROWS - 1 : -1]:
        del unread[-_BATCH_ROWS:]
        try:
            spans = _BATCH.decode(b"[%b]" % b",".join(batch))
        except msgspec.DecodeError:
            return None
        ids += map(attrgetter("id"), spans)
        for name, values in columns.items():
            values.fromlist(list(map(attrgetter(name), spans)))
    return Buffers.of(ids, None, **columns)
