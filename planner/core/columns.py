"""Read-only int64 columns, which cross into C++ without a copy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

Column = NDArray[np.int64]

NONE = -1  # no index, no fixed offset
UNSET = -(2**63)  # no time given


def column(values: ArrayLike) -> Column:
    """A read-only int64 view of `values`, which the caller must not change afterwards."""
    view = np.asarray(values, dtype=np.int64).view()
    view.flags.writeable = False
    return view


def constant(value: int, rows: int) -> Column:
    """A column that takes no memory."""
    return np.broadcast_to(np.int64(value), (rows,))


@dataclass(frozen=True, eq=False)
class Lists:
    """A list of indices for each row: row r is `values[offsets[r] : offsets[r + 1]]`."""

    offsets: Column
    values: Column

    def __post_init__(self) -> None:
        for name in ("offsets", "values"):
            object.__setattr__(self, name, column(np.ascontiguousarray(getattr(self, name))))

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> "Lists":
        return cls.from_lengths(list(map(len, rows)), list(chain.from_iterable(rows)))

    @classmethod
    def from_lengths(cls, lengths: ArrayLike, values: ArrayLike) -> "Lists":
        return cls(np.concatenate([[0], np.cumsum(column(lengths))]), column(values))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Column:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __iter__(self) -> Iterator[list[int]]:
        values = self.values.tolist()
        return (values[first:last] for first, last in pairwise(self.offsets.tolist()))

    @cached_property
    def each_sorted(self) -> "Lists":
        return Lists(self.offsets, self.values[np.lexsort((self.values, self.owners()))])

    def owners(self) -> Column:
        """The row that each of `values` belongs to."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))
