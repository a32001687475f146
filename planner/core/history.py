"""What a run-time allocator did while a trace was recorded. docs/formats.md lists the fields.

Times are those of the buffers: 0 is before the recording, and each event takes one step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import chain
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np

from planner._native.snapshot import segments_held
from planner.core.columns import NONE, Column, Lists, column, constant
from planner.core.errors import InputError
from planner.core.tables import Buffers
from planner.core.units import MAX_BYTES

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_BYTES)]
Index = Annotated[int, msgspec.Meta(ge=NONE, le=MAX_BYTES)]


class Action(IntEnum):
    segment_alloc = 0
    segment_free = 1
    segment_map = 2
    segment_unmap = 3
    oom = 4


class Frame(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    file: str = ""
    line: Count = 0
    function: str = ""


class Allocations(NamedTuple):
    """One row for each buffer."""

    address: Column
    block_size: Column  # the bytes that it occupied, or 0 if they were not recorded
    stack: Column  # or -1
    free_requested: Column  # its `end`, or earlier if another stream went on using it


class Segments(NamedTuple):
    """Memory held from the driver. An expandable segment has a row for each mapped range."""

    address: Column
    size: Column
    stream: Column
    pool: Column
    small: Column
    expandable: Column


class Events(NamedTuple):
    """Dealings with the driver, and failed requests, in order of time."""

    time: Column
    action: Column
    address: Column
    size: Column
    stream: Column
    pool: Column
    stack: Column  # or -1
    device_free: Column  # at a failed request, or -1
    forced: Column  # a release that a request made, as against empty_cache

    def of(self, *actions: Action) -> "Events":
        return self.where(np.isin(self.action, actions))

    def where(self, rows: Any) -> "Events":
        return Events(*(values[rows] for values in self))


class AllocationsRecord(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    address: list[Count]
    block_size: list[Count] = []
    stack: list[Index] = []
    free_requested: list[Count] = []


class SegmentRecord(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    address: Count
    size: Count
    stream: Count = 0
    pool: Count = 0
    small: bool = False
    expandable: bool = False


class EventRecord(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    time: Count
    action: Literal["segment_alloc", "segment_free", "segment_map", "segment_unmap", "oom"]
    address: Count = 0
    size: Count = 0
    stream: Count = 0
    pool: Count = 0
    stack: Index = NONE
    device_free: Index = NONE
    forced: bool = False


class HistoryRecord(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """The `history` object of a trace file."""

    finish: Count
    settings: str = ""
    pool_ids: list[tuple[int, int]] = []
    initial_segments: list[SegmentRecord] = []
    events: list[EventRecord] = []
    allocations: AllocationsRecord
    frames: list[Frame] = []
    stacks: list[list[Count]] = []
    meta: Any = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class History:
    finish: int  # the `end` of the buffers that were never freed
    allocations: Allocations
    initial_segments: Segments
    events: Events
    settings: str = ""  # as PYTORCH_CUDA_ALLOC_CONF states them
    pool_ids: Sequence[tuple[int, int]] = ()  # PyTorch's name for each `pool` number
    frames: Sequence[Frame] = ()
    stacks: Lists = Lists.of([])  # noqa: RUF009 (immutable); rows of `frames`, innermost first
    meta: Any = None

    @cached_property
    def reserved(self) -> Column:
        """The bytes held from the driver at the start, and then after each of `events`."""
        change = column([1, -1, 1, -1, 0])[self.events.action] * self.events.size
        return column(np.cumsum(np.concatenate([[self.initial_segments.size.sum()], change])))

    def reserved_at(self, times: Column) -> Column:
        return self.reserved[self.events.time.searchsorted(times, side="right")]

    def segments_at(self, time: int) -> Segments:
        past = self.events.where(self.events.time <= time)
        return Segments(*segments_held(self.initial_segments, past))

    @classmethod
    def from_record(cls, record: HistoryRecord, buffers: Buffers) -> "History":
        given, rows = record.allocations, len(buffers)
        history = cls(
            finish=record.finish,
            allocations=Allocations(
                column(given.address),
                column(given.block_size or constant(0, rows)),
                column(given.stack or constant(NONE, rows)),
                column(given.free_requested or buffers.end),
            ),
            initial_segments=_tabulate(Segments, record.initial_segments),
            events=_tabulate(Events, record.events),
            settings=record.settings,
            pool_ids=record.pool_ids,
            frames=record.frames,
            stacks=Lists.of(record.stacks),
            meta=record.meta,
        )
        history._check(buffers)
        return history

    def to_record(self) -> HistoryRecord:
        return HistoryRecord(
            finish=self.finish,
            settings=self.settings,
            pool_ids=list(self.pool_ids),
            initial_segments=_records(SegmentRecord, self.initial_segments),
            events=_records(EventRecord, self.events),
            allocations=AllocationsRecord(*(values.tolist() for values in self.allocations)),
            frames=list(self.frames),
            stacks=list(self.stacks),
            meta=self.meta,
        )

    def _check(self, buffers: Buffers) -> None:
        made, events, segments = self.allocations, self.events, self.initial_segments
        for name, values in made._asdict().items():
            if len(values) != len(buffers):
                raise InputError(
                    f"history.allocations.{name}: it has {len(values)} values "
                    f"for {len(buffers)} buffers"
                )
        start, end, asked = buffers.start, buffers.end, made.free_requested
        dealt = np.where(events.action == Action.oom, 0, events.size)
        for place, faulty, cause in [
            ("buffers", (buffers.view_of != NONE) | (buffers.external != 0), "a view or external"),
            ("buffers", (start < 0) | (end < 0) | (end > self.finish), "not within [0, finish]"),
            ("allocations.free_requested", (asked < start) | (asked > end), "outside its lifetime"),
            (
                "allocations.block_size",
                (made.block_size > 0) & (made.block_size < buffers.size),
                "below its buffer's size",
            ),
            ("allocations.block_size", _overflows(made.block_size), "where the sum overflows"),
            ("allocations.stack", made.stack >= len(self.stacks), "not a row of stacks"),
            ("events", events.stack >= len(self.stacks), "from a stack that is not in stacks"),
            ("events", np.diff(events.time, prepend=0) <= 0, "not later than the one before"),
            ("events", events.time >= self.finish, "not before finish"),
            ("events", _overflows(dealt), "where the sum of sizes overflows"),
            ("initial_segments", _overflows(segments.size), "where the sum of sizes overflows"),
            (
                "initial_segments",
                segments.address < np.append(0, segments.address + segments.size)[:-1],
                "not above the one before",
            ),
        ]:
            if faulty.any():
                raise InputError(f"history: {place}[{faulty.argmax()}] is {cause}")
        if (unknown := self.stacks.values >= len(self.frames)).any():
            row = self.stacks.owners()[unknown.argmax()]
            raise InputError(f"history: stacks[{row}] names a frame that is not in frames")


Table = TypeVar("Table", Segments, Events)
Row = TypeVar("Row", SegmentRecord, EventRecord)


def _overflows(sizes: Column) -> Any:
    return np.cumsum(sizes, dtype=np.float64) > MAX_BYTES


def _tabulate(table: type[Table], records: Sequence[msgspec.Struct]) -> Table:
    values = chain.from_iterable(map(msgspec.structs.astuple, records))
    numbers = column([Action[value] if isinstance(value, str) else value for value in values])
    return table(*numbers.reshape(len(records), len(table._fields)).T)


def _records(kind: type[Row], table: Segments | Events) -> list[Row]:
    columns = {name: values.tolist() for name, values in table._asdict().items()}
    for name in columns.keys() & {"small", "expandable", "forced"}:
        columns[name] = list(map(bool, columns[name]))
    if "action" in columns:
        columns["action"] = [Action(number).name for number in columns["action"]]
    return [kind(*row) for row in zip(*columns.values(), strict=True)]
