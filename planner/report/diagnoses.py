"""`explain`, `tune` and `diff`: what the diagnosis finds, as results that print themselves."""

from planner.core.trace import Trace
from planner.diagnosis.difference import DifferenceData, find_difference
from planner.diagnosis.explaining import find_explanation, load_any_state
from planner.diagnosis.results import ExplanationData, TuningData
from planner.diagnosis.tuning import find_settings
from planner.formats.files import StrPath
from planner.formats.loading import as_trace
from planner.report.render import difference, explanation, tuning
from planner.report.render.terminal import as_text


class Explanation(ExplanationData):
    def __str__(self) -> str:
        return as_text(explanation.describe(self)).rstrip()


class Tuning(TuningData):
    def __str__(self) -> str:
        return as_text(tuning.describe(self)).rstrip()


class Difference(DifferenceData):
    def __str__(self) -> str:
        return as_text(difference.describe(self)).rstrip()


def explain(
    trace: Trace | StrPath,
    at: int | str | None = None,
    *,
    capacity: int | str | None = None,
    top: int = 8,
) -> Explanation:
    """The allocator's memory at a point: `oom`, `peak`, `reserved`, `start`, `end` or a time.

    The default is the last failed request, or else the peak of live bytes. Lists have `top` rows.
    """
    return Explanation(**vars(find_explanation(_any_state(trace), at, capacity, top)))


def tune(
    trace: Trace | StrPath, capacity: int | str | None = None, *, jobs: int | None = None
) -> Tuning:
    """The settings under which PyTorch's allocator reserves least, among those that survive."""
    return Tuning(**vars(find_settings(as_trace(trace), capacity, jobs)))


def diff(before: Trace | StrPath, after: Trace | StrPath) -> Difference:
    """How the live peak changed, by source line, module and kind."""
    return Difference(**vars(find_difference(_any_state(before), _any_state(after))))


def _any_state(trace: Trace | StrPath) -> Trace:
    return trace if isinstance(trace, Trace) else load_any_state(trace)
