"""The outcome of a comparison. docs/compare.md describes each field."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.execution.replay.replaying import Replay
from planner.strategies.solving import Status
from planner.strategies.strategy import BudgetOn, Request, Role

Costs = Literal["measured", "measured-with-launch", "estimated"]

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
    overhead: float | None = None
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
    costs: Costs | None
    cost_model: str | None
    unsplit_cost: int | None
    unsplit_live_bytes: int | None
    alignment: int
    live_bytes: int
    lower_bound_bytes: int
    recorded_reserved_bytes: int | None
    modelled_reserved_bytes: int | None = None
    budget_bytes: int | None
    budget_on: BudgetOn
    bound_cost: int | None = None
    bound_overhead: float | None = None
    chosen: str | None
    replay: Replay | None = None
    notes: list[str]
    results: list[Result]
    request: Request = field(repr=False, metadata=_NOT_SAVED)

    @property
    def trace(self) -> Trace:
        return self.request.trace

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
    def shown_plan(self) -> Plan | None:
        """The plan to draw: the chosen one, or else the smallest."""
        return self.plan or (smallest.plan if (smallest := self.smallest) else None)

    @property
    def best_recompute(self) -> Result | None:
        """Of the recompute strategies, the cheapest that met its aim, or else the smallest."""

        def rank(result: Result) -> tuple[float, ...]:
            size = (result.live_bytes if self.budget_on == "live" else result.peak_bytes) or 0
            missed = max(size - (result.target_bytes or size), 0)
            return missed, result.overhead or 0, size

        planned = (r for r in self.results if r.role == "recompute" and r.status == "ok")
        return min(planned, key=rank, default=None)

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

    def to_dict(self) -> dict[str, Any]:
        saved: dict[str, Any] = _as_dict(self)
        return saved


def overhead_curve(points: Sequence[TraceReport], strategy: str) -> list[tuple[int, float]]:
    """(budget in bytes, overhead) wherever the strategy fits."""
    return [
        (point.budget_bytes or 0, point[strategy].overhead or 0)
        for point in points
        if point[strategy].status == "ok"
    ]


def _as_dict(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_dict(item) for item in value]
    if isinstance(value, TraceReport | Result):
        saved = (each.name for each in fields(value) if each.metadata.get("saved", True))
        return {name: _as_dict(getattr(value, name)) for name in saved}
    return asdict(value) if isinstance(value, Replay) else value
