"""What runs when, and what is copied to the host and back: a plan before it has addresses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from planner.core.columns import Column, column
from planner.core.errors import InvalidPlanError, quote

Direction = Literal["host", "device"]
DIRECTIONS: tuple[Direction, ...] = ("host", "device")


class Transfer(NamedTuple):
    """A copy that is issued before step `start` and awaited before step `end`."""

    buffer: str
    to: Direction
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class Schedule:
    steps: Column  # operators; a repeat is a recomputation
    transfers: tuple[Transfer, ...] = ()
    link_bytes_per_second: int | None = None
    on_host: tuple[str, ...] = ()  # sources that start and finish there

    @classmethod
    def of(cls, steps: "ScheduleLike") -> "Schedule":
        return steps if isinstance(steps, Schedule) else cls(column(steps))

    def same_as(self, other: "Schedule") -> bool:
        same_copies = (self.transfers, self.on_host) == (other.transfers, other.on_host)
        return np.array_equal(self.steps, other.steps) and same_copies

    @property
    def version(self) -> int:
        """The lowest plan version that can hold it."""
        return 3 if self.on_host else 2 if self.transfers or is_reordered(self.steps) else 1

    def tables(self, ids: Sequence[str]) -> tuple[Column, Column]:
        """Its transfers and its sources on the host, for compiled code."""
        return transfer_table(self.transfers, ids), host_rows(self.on_host, ids)


ScheduleLike = Schedule | Column


def is_reordered(steps: Column) -> bool:
    """Whether some operator first runs before one that was recorded earlier."""
    return bool((np.diff(np.maximum.accumulate(steps), prepend=-1) > 1).any())


class _FromTable(tuple[Transfer, ...]):
    """Transfers that keep their table, since a search hands them back to compiled code often."""

    table: Column
    ids: Sequence[str]


def transfer_table(transfers: Sequence[Transfer], ids: Sequence[str]) -> Column:
    """The transfers for compiled code: rows of buffer, direction, start and end."""
    if isinstance(transfers, _FromTable) and transfers.ids is ids:
        return transfers.table
    row_of = {name: row for row, name in enumerate(ids)} if transfers else {}
    rows = []
    for name, to, start, end in transfers:
        if name not in row_of:
            raise InvalidPlanError(f"{quote(name)} is transferred, but is not in the trace")
        if to not in DIRECTIONS:
            raise InvalidPlanError(f"{quote(name)} is sent to {quote(to)}, not host or device")
        rows.append((row_of[name], DIRECTIONS.index(to), start, end))
    return column(rows).reshape(-1)


def host_rows(on_host: Sequence[str], ids: Sequence[str]) -> Column:
    wanted = set(on_host)
    row_of = {name: row for row, name in enumerate(ids) if name in wanted} if wanted else {}
    for name in on_host:
        if name not in row_of:
            raise InvalidPlanError(f"{quote(name)} is on the host, but is not in the trace")
    return column([row_of[name] for name in on_host])


def transfers_in(table: Column, ids: Sequence[str]) -> tuple[Transfer, ...]:
    """The reverse of `transfer_table`."""
    rows, ways, starts, ends = table.reshape(-1, len(Transfer._fields)).T.tolist()
    names, directions = map(ids.__getitem__, rows), map(DIRECTIONS.__getitem__, ways)
    transfers = _FromTable(map(Transfer._make, zip(names, directions, starts, ends, strict=True)))
    transfers.table, transfers.ids = column(table), ids
    return transfers
