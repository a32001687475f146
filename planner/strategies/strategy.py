"""What a strategy is told, what it answers, and what a module defines in order to add one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.strategies.options import Options

BudgetOn = Literal["arena", "live"]
Role = Literal["placement", "recompute", "allocator"]


@dataclass(frozen=True)
class Request:
    trace: Trace
    alignment: int
    budget: int | None = None  # bytes, external buffers included
    budget_on: BudgetOn = "arena"
    time_limit: float | None = None  # seconds; the only way that the clock may affect a plan
    capacity: int | None = None  # the device's size, for allocator models
    separate_streams: bool = False
    link: int | None = None  # bytes a second in each direction; None forbids offloading
    host_budget: int | None = None  # the most bytes that may be on the host at once

    @property
    def arena_budget(self) -> int | None:
        """The bytes that a packer may use, where the budget limits the arena."""
        if self.budget is None or self.budget_on != "arena":
            return None
        return self.budget - self.trace.external_bytes(self.alignment)


@dataclass(frozen=True)
class Planned:
    """A strategy's best plan, which may be over budget. Only the verifier measures it."""

    plan: Plan
    target_bytes: int | None = None  # what it aimed at, where the user gave no budget
    optimal: bool | None = None  # no smaller arena exists for this schedule
    note: str | None = None


@dataclass(frozen=True)
class Simulated:
    """What a run-time allocator would reserve."""

    reserved_bytes: int
    live_bytes: int
    failure: str | None = None  # why the run would not survive
    reproduced: bool | None = None  # whether the model gives the recording back, if there is one
    note: str | None = None


@dataclass(frozen=True)
class Strategy:
    """`run` takes a request and an instance of `options`.

    It raises NotApplicableError to decline a trace, and BudgetError when it has no plan at all.
    """

    name: str
    role: Role
    summary: str
    run: Callable[[Request, Any], Planned | Simulated]
    options: type[Options] = Options
    built_in: bool = True
    reorders: bool = False  # its plans may be of version 2. It builds on remat, so start it last
