"""Plan GPU memory from real allocation traces, and prove the plan by replaying it."""

from importlib import import_module
from pkgutil import extend_path
from typing import Any

# After `pip install .`, Python started in the checkout finds this folder, which has no binaries.
__path__ = extend_path(__path__, __name__)

from planner.core.errors import (
    BudgetError,
    InputError,
    InvalidPlanError,
    NotApplicableError,
    PlannerError,
)
from planner.core.lifetimes import Blocks
from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.core.verify import verify
from planner.execution.replaying import replay
from planner.formats.loading import load
from planner.formats.plan_file import load_plan
from planner.formats.saving import save
from planner.report.evaluation import evaluate
from planner.report.results import Report
from planner.strategies.registry import strategy
from planner.strategies.solving import solve

__all__ = [
    "Blocks",
    "BudgetError",
    "InputError",
    "InvalidPlanError",
    "NotApplicableError",
    "Plan",
    "PlannerError",
    "Report",
    "Trace",
    "evaluate",
    "load",
    "load_plan",
    "replay",
    "save",
    "solve",
    "strategy",
    "verify",
]

# Imported on first use, because some of them import PyTorch.
_ON_DEMAND = {
    "Tape": "planner.recording.tape",
    "TensorPool": "planner.recording.tensor_pool",
    "optimize": "planner.execution.lean_step",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'planner' has no attribute {name!r}")
    return getattr(import_module(_ON_DEMAND[name]), name)
