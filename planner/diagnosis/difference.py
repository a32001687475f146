"""Why the peak differs between two recordings. docs/out-of-memory.md lists the fields."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from planner.core.trace import Trace
from planner.diagnosis import holdings
from planner.diagnosis.sources import any_layer, sources_of


@dataclass(frozen=True, kw_only=True)
class Side:
    path: str | None
    name: str
    device: str | None
    live_bytes: int
    recorded_reserved_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Change:
    """What one place holds at each peak. A field that is unknown or summed over is None."""

    line: str | None = None
    module: str | None = None
    kind: str | None = None
    before_bytes: int
    after_bytes: int
    growth_bytes: int


@dataclass(frozen=True, kw_only=True)
class DifferenceData:
    before: Side
    after: Side
    growth_bytes: int
    changes: list[Change]  # these sum to `growth_bytes`, and so does each list below
    by_line: list[Change]
    by_module: list[Change]
    by_kind: list[Change]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self)


class _Place(NamedTuple):
    line: str | None = None
    module: str | None = None
    kind: str | None = None


def find_difference(before: Trace, after: Trace) -> DifferenceData:
    old, new = _held_at_peak(before), _held_at_peak(after)
    old = _following_edits(old, new)

    def by(field: str) -> list[Change]:
        def key(place: _Place) -> _Place:
            return _Place(**{field: getattr(place, field)})

        return _changes(_summed(old, key), _summed(new, key))

    return DifferenceData(
        before=_side(before),
        after=_side(after),
        growth_bytes=after.live_bytes - before.live_bytes,
        changes=_changes(old, new),
        by_line=by("line"),
        by_module=_layers_together(by("module")),
        by_kind=by("kind"),
        notes=list(_notes(before, after)),
    )


def _side(trace: Trace) -> Side:
    return Side(
        path=trace.path,
        name=trace.name,
        device=trace.device,
        live_bytes=trace.live_bytes,
        recorded_reserved_bytes=trace.recorded_reserved_bytes,
    )


def _held_at_peak(trace: Trace) -> Counter[_Place]:
    held, size, sources = holdings.as_recorded(trace), trace.buffers.size, sources_of(trace)
    live = held.at(held.peak_time(size))
    numbers, group = np.unique(sources.origin_of[live], return_inverse=True)
    totals = np.zeros(len(numbers), np.int64)
    np.add.at(totals, group, size[live])
    places: Counter[_Place] = Counter()
    for origin, total in zip(map(sources.origin, numbers.tolist()), totals.tolist(), strict=True):
        kind = None if origin.kind == "unknown" else origin.kind
        places[_Place(origin.line, origin.module, kind)] += total
    return places


def _summed(held: Counter[_Place], key: Callable[[_Place], _Place]) -> Counter[_Place]:
    totals: Counter[_Place] = Counter()
    for place, size in held.items():
        totals[key(place)] += size
    return totals


def _following_edits(old: Counter[_Place], new: Counter[_Place]) -> Counter[_Place]:
    """`old`, with each line that has only moved under its new name.

    It has moved if another folder's file has it, or if it holds as much at another line number.
    """

    def without_folder(place: _Place, size: int) -> Hashable:
        return place._replace(line=(place.line or "").rpartition("/")[2])

    def without_number(place: _Place, size: int) -> Hashable:
        return size, without_folder(place._replace(line=re.sub(r":\d+", "", place.line or "")), 0)

    renamed: dict[_Place, _Place] = {}
    for likeness in (without_folder, without_number):
        unmatched, taken = defaultdict(list), set(renamed.values())
        for place, size in new.items():
            if place not in old and place not in taken:
                unmatched[likeness(place, size)].append(place)
        for place, size in old.items():
            alike = unmatched[likeness(place, size)]
            if alike and place not in new and place not in renamed:
                renamed[place] = alike.pop(0)
    return _summed(old, lambda place: renamed.get(place, place))


def _changes(old: Counter[_Place], new: Counter[_Place]) -> list[Change]:
    changes = [
        Change(
            **place._asdict(),
            before_bytes=old[place],
            after_bytes=new[place],
            growth_bytes=new[place] - old[place],
        )
        for place in new | old
        if new[place] != old[place]
    ]
    return sorted(changes, key=_largest_first)


def _largest_first(change: Change) -> tuple[int, int]:
    return -abs(change.growth_bytes), -change.growth_bytes


def _layers_together(changes: list[Change]) -> list[Change]:
    """Layers that all changed by the same amount are one row."""
    alike = defaultdict(list)
    for change in changes:
        alike[change.module and any_layer(change.module)].append(change)
    merged = []
    for module, group in alike.items():
        if len(group) > 1 and len({change.growth_bytes for change in group}) == 1:
            before, after = sum(c.before_bytes for c in group), sum(c.after_bytes for c in group)
            group = [
                Change(
                    module=module,
                    before_bytes=before,
                    after_bytes=after,
                    growth_bytes=after - before,
                )
            ]
        merged += group
    return sorted(merged, key=_largest_first)


def _notes(before: Trace, after: Trace) -> Iterable[str]:
    recorders = [trace.source.get("recorder") for trace in (before, after)]
    if recorders[0] != recorders[1]:
        yield (
            f"the two come from different recorders ({recorders[0]} and {recorders[1]}), "
            "which name places and count bytes in different ways"
        )
    elif before.source.get("partial") != after.source.get("partial"):
        yield "only one of the two starts mid-run, so its earlier blocks may have no source line"
