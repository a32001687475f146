"""What a run-time allocator did while a trace was recorded."""

from dataclasses import dataclass

import msgspec

from planner.core.tables import Buffers


class HistoryRecord(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The `history` object of a trace file."""


@dataclass(frozen=True, eq=False)
class History:
    @classmethod
    def from_record(cls, record: HistoryRecord, buffers: Buffers) -> "History":
        return cls()

    def to_record(self) -> HistoryRecord:
        return HistoryRecord()
