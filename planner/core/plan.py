"""What every strategy returns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from planner.core.columns import Column, column
from planner.core.errors import InputError, InvalidPlanError, quote
from planner.core.schedule import Schedule, Transfer, host_rows, is_reordered, transfer_table
from planner.core.trace import Trace


class Placement(NamedTuple):
    buffer: str
    start: int
    end: int
    offset: int


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Plan:
    """A schedule, and an offset for each copy of each buffer. The placements are columns."""

    trace: str | None  # the digest of the trace that it was made for
    strategy: str = ""
    peak_bytes: int
    alignment: int
    schedule: Column
    ids: Sequence[str]
    buffer: Column  # indices into `ids`
    start: Column
    end: Column
    offset: Column
    version: int = 1  # whose rules it follows: 2 allows reordering and transfers, 3 `on_host`
    transfers: tuple[Transfer, ...] = ()
    link_bytes_per_second: int | None = None
    on_host: tuple[str, ...] = ()  # sources that start and finish there
    device: str | None = None
    meta: Any = None
    placement_meta: Mapping[int, Any] = field(default_factory=dict)
    transfer_meta: Mapping[int, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("schedule", "buffer", "start", "end", "offset"):
            object.__setattr__(self, name, column(getattr(self, name)))
        if not len(self.buffer) == len(self.start) == len(self.end) == len(self.offset):
            raise InvalidPlanError("the columns of the placements differ in length")
        if len(self.buffer) and not 0 <= self.buffer.min() <= self.buffer.max() < len(self.ids):
            raise InvalidPlanError("a placement names no buffer")
        if not (0 < self.alignment <= 2**30 and 0 <= self.peak_bytes <= 2**62):
            raise InvalidPlanError("the plan's alignment or peak_bytes is out of range")
        if self.transfers and not 0 < (self.link_bytes_per_second or 0) <= 2**62:
            raise InvalidPlanError("a plan with transfers needs a positive link_bytes_per_second")

    def __repr__(self) -> str:
        return f"<Plan {self.strategy!r}: {self.peak_bytes} bytes, {len(self.buffer)} placements>"

    @property
    def placements(self) -> list[Placement]:
        return list(map(Placement._make, self.rows()))

    @property
    def reordered(self) -> bool:
        """Whether first runs leave the recorded order."""
        return is_reordered(self.schedule)

    @property
    def unplaced(self) -> Schedule:
        """Its steps and transfers, without the addresses."""
        return Schedule(self.schedule, self.transfers, self.link_bytes_per_second, self.on_host)

    @cached_property
    def transfer_table(self) -> Column:
        return transfer_table(self.transfers, self.ids)

    @cached_property
    def on_host_rows(self) -> Column:
        return host_rows(self.on_host, self.ids)

    def require_recorded_order(self, consumer: str) -> None:
        """For whatever follows the recorded program step by step, and copies nothing."""
        if (version := self.unplaced.version) > 1:
            uses_host = self.transfers or self.on_host
            does = "copies buffers to the host" if uses_host else "reorders operators"
            raise InputError(
                f"{consumer} cannot follow this plan, which {does} (plan version {version}); "
                "make the plan with pack or remat, which keep the recorded order"
            )

    def rows(self) -> Iterator[tuple[str, int, int, int]]:
        names = map(self.ids.__getitem__, self.buffer.tolist())
        return zip(names, self.start.tolist(), self.end.tolist(), self.offset.tolist(), strict=True)

    def bound_to(self, trace: Trace) -> "Plan":
        """The same plan, with `buffer` counting the trace's own rows."""
        if self.trace is not None and self.trace != trace.digest:
            raise InputError(f"the plan was made for another trace than {quote(trace.name)}")
        if self.ids is trace.buffers.ids:
            return self
        row_of = {name: row for row, name in enumerate(trace.buffers.ids)}
        rows = column([row_of.get(name, -1) for name in self.ids])[self.buffer]
        if (rows < 0).any():
            unknown = self.ids[self.buffer[rows.argmin()]]
            raise InvalidPlanError(f"{quote(unknown)} is placed, but is not in the trace")
        return replace(self, ids=trace.buffers.ids, buffer=rows)
