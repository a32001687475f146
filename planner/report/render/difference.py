"""What `diff` says."""

from collections.abc import Iterator, Sequence

from planner.core.units import format_bytes
from planner.diagnosis.difference import Change, DifferenceData
from planner.report.render.document import Document, Heading, Paragraph, Row, Table
from planner.report.render.explanation import notes, place


def describe(shown: DifferenceData, top: int = 8) -> Document:
    before, after, growth = shown.before, shown.after, shown.growth_bytes
    share = f" ({growth / before.live_bytes:+.1%})" if before.live_bytes else ""
    change = f"{'grew' if growth > 0 else 'fell'} by {format_bytes(abs(growth))}{share}"
    yield Heading(f"The live peak {change if growth else 'is unchanged'}")
    rows = [
        (
            label,
            format_bytes(side.live_bytes),
            format_bytes(side.recorded_reserved_bytes) if side.recorded_reserved_bytes else "-",
            side.path or side.name,
        )
        for label, side in (("before", before), ("after", after))
    ]
    yield Table("<>><", rows, ("", "live", "reserved", ""))
    if not shown.changes:
        yield Paragraph("Every source line, module and kind holds as much as it did.")
    for field, heading, changes in groupings(shown):
        yield Heading(f"By {heading}")
        yield Table(">>><", list(_rows(changes, field, top)), ("change", "before", "after", ""))
    yield from notes(shown.notes)


def groupings(shown: DifferenceData) -> Iterator[tuple[str, str, list[Change]]]:
    """The field, the name and the changes of each grouping that the traces know something of."""
    for field, heading, changes in [
        ("line", "source line or operator", shown.by_line),
        ("module", "module", shown.by_module),
        ("kind", "kind", shown.by_kind),
    ]:
        if any(getattr(change, field) for change in changes):
            yield field, heading, changes


def label(change: Change, field: str) -> str:
    name: str = getattr(change, field) or f"(no {field})"
    return place(name, 40) if field == "line" else name


def _rows(changes: Sequence[Change], field: str, top: int) -> Iterator[Row]:
    def figures(some: Sequence[Change]) -> tuple[str, str, str]:
        before, after = sum(c.before_bytes for c in some), sum(c.after_bytes for c in some)
        growth = "+" * (after > before) + format_bytes(after - before)
        return growth, format_bytes(before), format_bytes(after)

    yield from ((*figures([change]), label(change, field)) for change in changes[:top])
    if rest := changes[top:]:
        yield *figures(rest), f"the other {len(rest):,}"
