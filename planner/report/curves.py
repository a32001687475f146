"""The outcome of a sweep, as a table, JSON or CSV."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from planner.core.text import printable
from planner.core.units import format_bytes
from planner.report.results import Report, Result, TraceReport

_PER_BUDGET = ("budget_bytes", "bound_cost", "bound_overhead", "chosen", "results")
_PER_TRACE = (
    "path",
    "name",
    "device",
    "buffers",
    "ops",
    "cost",
    "alignment",
    "live_bytes",
    "lower_bound_bytes",
    "budget_on",
)
_NO_FIT = "-"


@dataclass(frozen=True)
class Sweep:
    """One report for each budget, largest first."""

    points: list[TraceReport]

    @property
    def ok(self) -> bool:
        """Some budget was met, and no plan was invalid."""
        statuses = {result.status for point in self.points for result in point.results}
        return "ok" in statuses and "invalid" not in statuses

    def curve(self, strategy: str) -> list[tuple[int, float]]:
        """(budget in bytes, overhead) wherever the strategy fits."""
        return [
            (point.budget_bytes or 0, point[strategy].recompute_overhead or 0)
            for point in self.points
            if point[strategy].status == "ok"
        ]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        points = Report(self.points).to_dict()["traces"]
        budgets = [{key: point[key] for key in _PER_BUDGET} for point in points]
        return {**{key: points[0][key] for key in _PER_TRACE}, "points": budgets}

    def to_csv(self) -> str:
        return Report(self.points).to_csv()

    def __rich__(self) -> Group:
        first = self.points[0]
        counted = "the packed arena" if first.budget_on == "arena" else "live bytes"
        facts = f"Recompute overhead by budget on {counted}; the live peak is "
        return Group(
            Text(printable(first.name), style="bold"),
            Text(facts + format_bytes(first.live_bytes), style="dim"),
            Padding(self._table(), (0, 0, 0, 2), expand=False),
            *(
                Padding(Text(printable(line), style="dim"), (0, 0, 0, 2), expand=False)
                for line in self._footnotes()
            ),
        )

    def __str__(self) -> str:
        stream = io.StringIO()
        Console(file=stream, width=100, force_jupyter=False, color_system=None).print(self)
        return "".join(f"{line.rstrip()}\n" for line in stream.getvalue().splitlines())

    def _table(self) -> Table:
        bounded = any(point.bound_overhead is not None for point in self.points)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
        names = [result.strategy for result in self.points[0].results]
        for heading in ["budget", "of peak", *names, *["bound"] * bounded]:
            table.add_column(Text(printable(heading)), justify="right", overflow="fold")
        for point in self.points:
            budget = point.budget_bytes or 0
            cells = [_cell(result, result.strategy == point.chosen) for result in point.results]
            cells += [Text(_percent(point.bound_overhead))] * bounded
            table.add_row(format_bytes(budget), f"{budget / (point.live_bytes or 1):.0%}", *cells)
        return table

    def _footnotes(self) -> Iterator[str]:
        """Why each strategy first fails."""
        for results in zip(*(point.results for point in self.points), strict=True):
            for point, result in zip(self.points, results, strict=True):
                if result.status != "ok":
                    budget = format_bytes(point.budget_bytes or 0)
                    yield f"{result.strategy} at {budget}: {result.reason}"
                    break


def _percent(overhead: float | None) -> str:
    return _NO_FIT if overhead is None else f"{overhead:.1%}"


def _cell(result: Result, chosen: bool) -> Text:
    if result.status == "invalid":
        return Text("invalid", style="red")
    overhead = result.recompute_overhead if result.status == "ok" else None
    return Text(_percent(overhead), style="bold" if chosen else "")
