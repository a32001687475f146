"""What `sweep` says: a row for each budget."""

from collections.abc import Iterator, Sequence

from planner.core.units import format_bytes
from planner.report.render.comparison import cost_caveat
from planner.report.render.document import Cell, Document, Heading, Paragraph, Row, Table
from planner.report.results import Result, TraceReport


def describe(points: Sequence[TraceReport]) -> Document:
    first = points[0]
    counted = "the packed arena" if first.budget_on == "arena" else "live bytes"
    peak = first.unsplit_live_bytes or first.live_bytes
    yield Heading(first.name)
    yield Paragraph(
        f"Overhead by budget on {counted}; the live peak is {format_bytes(peak)}", "faint"
    )
    bounded = any(point.bound_overhead is not None for point in points)
    names = [result.strategy for result in first.results] + ["bound"] * bounded
    rows: list[Row] = [
        [
            format_bytes(point.budget_bytes or 0),
            f"{(point.budget_bytes or 0) / (peak or 1):.0%}",
            *(_cell(result, result.strategy == point.chosen) for result in point.results),
            *[_percent(point.bound_overhead)] * bounded,
        ]
        for point in points
    ]
    yield Table(">" * (2 + len(names)), rows, ["budget", "of peak", *names])
    footnotes = list(_first_failures(points))
    if bounded:
        footnotes.append("The bound is for plans in the recorded order, without offloading.")
    if caveat := cost_caveat(first):
        footnotes.append(f"The {caveat}.")
    yield from (Paragraph(line, "faint", indented=True) for line in footnotes)


def _first_failures(points: Sequence[TraceReport]) -> Iterator[str]:
    for results in zip(*(point.results for point in points), strict=True):
        for point, result in zip(points, results, strict=True):
            if result.status != "ok":
                budget = format_bytes(point.budget_bytes or 0)
                yield f"{result.strategy} at {budget}: {result.reason}"
                break


def _percent(overhead: float | None) -> str:
    return "-" if overhead is None else f"{overhead:.1%}"


def _cell(result: Result, chosen: bool) -> Cell:
    if result.status == "invalid":
        return Cell("invalid", "bad")
    overhead = result.overhead if result.status == "ok" else None
    return Cell(_percent(overhead), "strong" if chosen else "plain")
