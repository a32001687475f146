"""Plan GPU memory from real allocation traces, and prove the plan by replaying it."""

from pkgutil import extend_path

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
from planner.diagnosis.advice import advise
from planner.execution.cupy_allocator import PlanDepartureWarning, PlannedAllocator
from planner.execution.lean_step import optimize
from planner.execution.pytorch.compile import compile
from planner.execution.replay.replaying import replay
from planner.execution.tensor_pool.pool import TensorPool
from planner.formats.loading import load
from planner.formats.plan_file import load_plan
from planner.formats.saving import save
from planner.passes import BatchModel, apply_passes
from planner.recording.cupy_tape import CupyTape
from planner.recording.pytorch.tape import Tape
from planner.report.batch_search import largest_batch
from planner.report.diagnoses import diff, explain, tune
from planner.report.evaluation import evaluate
from planner.report.outcomes import Report
from planner.report.sweeping import sweep
from planner.strategies.registry import strategy
from planner.strategies.solving import solve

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
