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

    @classmethod
    def of(cls, steps: "ScheduleLike") -> "Schedule":
        return steps if isinstance(steps, Schedule) else cls(column(steps))

    def same_as(self, other: "Schedule") -> bool:
        return np.array_equal(self.steps, other.steps) and self.transfers == other.transfers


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


def transfers_in(table: Column, ids: Sequence[str]) -> tuple[Transfer, ...]:
    """The reverse of `transfer_table`."""
    rows = table.reshape(-1, len(Transfer._fields)).tolist()
    transfers = _FromTable(Transfer(ids[row], DIRECTIONS[to], *span) for row, to, *span in rows)
    transfers.table, transfers.ids = column(table), ids
    return transfers
