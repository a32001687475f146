"""What `evaluate` and `sweep` return: plain results, with the ways to print them."""

from dataclasses import dataclass
from typing import Any

from rich.text import Text

from planner.report.render import comparison, markup, spreadsheet, sweep
from planner.report.render.terminal import as_text
from planner.report.results import TraceReport, overhead_curve

_PER_BUDGET = ("budget_bytes", "bound_cost", "bound_overhead", "chosen", "results")
_PER_TRACE = (
    "path",
    "name",
    "device",
    "buffers",
    "ops",
    "cost",
    "costs",
    "cost_model",
    "alignment",
    "live_bytes",
    "lower_bound_bytes",
    "budget_on",
)


@dataclass(frozen=True)
class Report:
    traces: list[TraceReport]

    @property
    def ok(self) -> bool:
        """Every budget was met, and no plan was invalid."""
        return all(trace.ok for trace in self.traces)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"traces": [trace.to_dict() for trace in self.traces]}

    def to_markdown(self) -> str:
        return markup.as_markdown(comparison.describe(self.traces))

    def to_csv(self) -> str:
        return spreadsheet.as_csv(self.traces)

    def __str__(self) -> str:
        return as_text(comparison.describe(self.traces))

    def _repr_html_(self) -> str:
        return markup.as_html(comparison.describe(self.traces))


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
        return overhead_curve(self.points, strategy)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        points = [point.to_dict() for point in self.points]
        budgets = [{key: point[key] for key in _PER_BUDGET} for point in points]
        return {**{key: points[0][key] for key in _PER_TRACE}, "points": budgets}

    def to_csv(self) -> str:
        return spreadsheet.as_csv(self.points)

    def __str__(self) -> str:
        return as_text(sweep.describe(self.points), width=100)

    def __rich__(self) -> Text:
        return Text(str(self).rstrip())
