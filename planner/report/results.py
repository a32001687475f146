"""The outcome of a comparison. docs/report.md describes each field."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.execution.replay.replaying import Replay
from planner.strategies.solving import Status
from planner.strategies.strategy import BudgetOn, Role

_NOT_SAVED = {"saved": False}


@dataclass(frozen=True, kw_only=True)
class Result:
    """One strategy on one trace."""

    strategy: str
    role: Role
    status: Status
    reason: str | None = None
    peak_bytes: int | None = None
    live_bytes: int | None = None
    recompute_cost: int | None = None
    recompute_overhead: float | None = None
    recomputed_ops: int | None = None
    stall_cost: int | None = None
    host_bytes: int | None = None
    seconds: float
    target_bytes: int | None = None
    optimal: bool | None = None
    reproduced: bool | None = None
    note: str | None = None
    plan: Plan | None = field(default=None, repr=False, metadata=_NOT_SAVED)


@dataclass(frozen=True, kw_only=True)
class TraceReport:
    """Every strategy on one trace."""

    path: str | None
    name: str
    device: str | None
    buffers: int
    ops: int
    cost: int
    alignment: int
    live_bytes: int
    lower_bound_bytes: int
    recorded_reserved_bytes: int | None
    budget_bytes: int | None
    budget_on: BudgetOn
    bound_cost: int | None = None
    bound_overhead: float | None = None
    chosen: str | None
    replay: Replay | None = None
    notes: list[str]
    results: list[Result]
    trace: Trace = field(repr=False, metadata=_NOT_SAVED)

    def __getitem__(self, strategy: str) -> Result:
        return {result.strategy: result for result in self.results}[strategy]

    @property
    def plan(self) -> Plan | None:
        """The chosen plan."""
        return None if self.chosen is None else self[self.chosen].plan

    @property
    def smallest(self) -> Result | None:
        """The result with the smallest plan, whether it fits or not."""
        planned = (result for result in self.results if result.plan)
        return min(planned, key=lambda r: (r.peak_bytes, r.strategy != "pack"), default=None)

    @property
    def fits(self) -> bool:
        """Whether there is no budget, or something met it."""
        if self.budget_bytes is None or self.chosen is not None:
            return True
        only_models = all(result.role == "allocator" for result in self.results)
        return only_models and any(result.status == "ok" for result in self.results)

    @property
    def ok(self) -> bool:
        valid = all(result.status != "invalid" for result in self.results)
        return valid and self.fits and (self.replay is None or self.replay.ok)


@dataclass(frozen=True)
class Report:
    traces: list[TraceReport]

    @property
    def ok(self) -> bool:
        """Every budget was met, and no plan was invalid."""
        return all(trace.ok for trace in self.traces)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"traces": [_as_dict(trace) for trace in self.traces]}

    def to_markdown(self) -> str:
        from planner.report.tables import as_markdown

        return as_markdown(self)

    def to_csv(self) -> str:
        from planner.report.tables import as_csv

        return as_csv(self)

    def __str__(self) -> str:
        from planner.report.tables import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from planner.report.tables import as_html

        return as_html(self)


def _as_dict(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_dict(item) for item in value]
    if isinstance(value, TraceReport | Result):
        saved = (each.name for each in fields(value) if each.metadata.get("saved", True))
        return {name: _as_dict(getattr(value, name)) for name in saved}
    return asdict(value) if isinstance(value, Replay) else value
