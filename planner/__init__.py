"""Plan GPU memory from real allocation traces, and prove the plan by replaying it."""

from importlib import import_module as _import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING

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
from planner.execution.cupy_allocator import PlanDepartureWarning, PlannedAllocator
from planner.execution.replay.replaying import replay
from planner.execution.tensor_pool.pool import TensorPool
from planner.formats.loading import load
from planner.formats.plan_file import load_plan
from planner.formats.saving import save
from planner.passes import BatchModel
from planner.recording.cupy_tape import CupyTape
from planner.recording.pytorch.tape import Tape
from planner.report.batch_search import largest_batch
from planner.report.evaluation import evaluate
from planner.report.outcomes import Report
from planner.report.sweeping import sweep
from planner.strategies.passing import apply_passes
from planner.strategies.registry import strategy
from planner.strategies.solving import solve
from planner.training.api import compile
from planner.training.eager.api import optimize

# These are loaded at their first use, so that a program that only plans starts sooner.
_DEFERRED = {
    "advise": "planner.diagnosis.advice",
    "diff": "planner.report.diagnoses",
    "explain": "planner.report.diagnoses",
    "tune": "planner.report.diagnoses",
}
if TYPE_CHECKING:
    from planner.diagnosis.advice import advise
    from planner.report.diagnoses import diff, explain, tune
else:

    def __getattr__(name: str) -> object:
        if name not in _DEFERRED:
            raise AttributeError(f"module 'planner' has no attribute {name!r}")
        return getattr(_import_module(_DEFERRED[name]), name)

    def __dir__() -> list[str]:
        return [*globals(), *_DEFERRED]


__all__ = [
    "BatchModel",
    "Blocks",
    "BudgetError",
    "CupyTape",
    "InputError",
    "InvalidPlanError",
    "NotApplicableError",
    "Plan",
    "PlanDepartureWarning",
    "PlannedAllocator",
    "PlannerError",
    "Report",
    "Tape",
    "TensorPool",
    "Trace",
    "advise",
    "apply_passes",
    "compile",
    "diff",
    "evaluate",
    "explain",
    "largest_batch",
    "load",
    "load_plan",
    "optimize",
    "replay",
    "save",
    "solve",
    "strategy",
    "sweep",
    "tune",
    "verify",
]
