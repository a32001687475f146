"""Live bytes by source, in rows that tell the reader something."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from planner.core.columns import Column
from planner.core.units import format_bytes
from planner.diagnosis.results import Holder
from planner.diagnosis.sources import Origin, Sources, any_layer

# A row that holds most of the memory is split by library line, as under `trainer.train()`. One that
# holds nearly all is split by whatever else is known.
_MOST, _NEARLY_ALL = 0.5, 0.8


class _Blocks(NamedTuple):
    """Live blocks of one origin and size."""

    origin: Origin
    size: int
    number: int


@dataclass(frozen=True)
class _Row:
    members: list[_Blocks]
    library: str | None = None
    part: str | None = None

    @property
    def bytes(self) -> int:
        return sum(each.size * each.number for each in self.members)


def _like_modules(blocks: _Blocks) -> str | None:
    return blocks.origin.module and any_layer(blocks.origin.module)


# The share above which a row is split, by what, and the field of the row that shows it.
_SPLITS: list[tuple[float, Callable[[_Blocks], str | None], str | None]] = [
    (_MOST, lambda blocks: blocks.origin.library, "library"),
    (_NEARLY_ALL, lambda blocks: blocks.origin.inside, None),
    (_NEARLY_ALL, _like_modules, "part"),
    (_NEARLY_ALL, lambda blocks: f"blocks of {format_bytes(blocks.size)}", "part"),
]


def find_holders(sources: Sources, buffers: Column, sizes: Column) -> list[Holder]:
    """Largest first."""
    pairs = np.stack([sources.origin_of[buffers], sizes], axis=1)
    pairs, numbers = np.unique(pairs, axis=0, return_counts=True)
    origins = {number: sources.origin(number) for number in set(pairs[:, 0].tolist())}
    everything = [
        _Blocks(origins[origin], size, number)
        for (origin, size), number in zip(pairs.tolist(), numbers.tolist(), strict=True)
    ]
    by_source = _grouped(everything, lambda blocks: (blocks.origin.source, blocks.origin.kind))
    rows, total = list(map(_Row, by_source.values())), int(sizes.sum())
    for share, key, field in _SPLITS:
        for row in [row for row in rows if row.bytes > share * total]:
            if len(parts := _grouped(row.members, key)) > 1:
                rows.remove(row)
                for value, members in parts.items():
                    rows.append(replace(row, members=members, **({field: value} if field else {})))
    return sorted(map(_holder, rows), key=lambda holder: -holder.live_bytes)


def _grouped(
    members: list[_Blocks], key: Callable[[_Blocks], Hashable]
) -> dict[Any, list[_Blocks]]:
    groups = defaultdict(list)
    for blocks in members:
        groups[key(blocks)].append(blocks)
    return groups


def _holder(row: _Row) -> Holder:
    inside: Counter[str | None] = Counter()
    for origin, size, number in row.members:
        inside[origin.inside if row.library else origin.library or origin.inside] += size * number
    origin = row.members[0].origin
    return Holder(
        source=row.library or origin.source,
        kind=origin.kind,
        inside=inside.most_common(1)[0][0],
        live_bytes=row.bytes,
        blocks=sum(blocks.number for blocks in row.members),
        called_from=origin.source if row.library else None,
        part=row.part,
    )
