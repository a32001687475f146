"""Running an eager PyTorch step within a plan."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, get_args

from planner.core.budget import Budget
from planner.core.errors import InputError, import_extra, quote, suggest
from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.strategies.registry import choose
from planner.training.eager.memory_use import MemoryUse

if TYPE_CHECKING:
    from planner.training.eager.lowering.program import Program
    from planner.training.eager.planned_step import PlannedStep

Mode = Literal["inference", "training"]


class OptimizedStep:
    """Call it as you would the step.

    `memory`, `trace` and `plan` are for calls like its latest, and are None before the first.
    """

    def __init__(self, step: Callable[..., Any], planned: "PlannedStep") -> None:
        self.__wrapped__ = step
        self._planned: PlannedStep | None = planned
        self._last_program: Program | None = None
        self._one_at_a_time = threading.RLock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._one_at_a_time:
            if self._planned is not None:
                return self._planned.run(args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __repr__(self) -> str:
        if self._planned is None:
            return "<a step whose plan was removed>"
        return repr(memory) if (memory := self.memory) else "<a step that has no plan yet>"

    @property
    def memory(self) -> MemoryUse | None:
        return program.memory if (program := self._program()) else None

    @property
    def trace(self) -> Trace | None:
        return program.trace if (program := self._program()) else None

    @property
    def plan(self) -> Plan | None:
        return program.plan if (program := self._program()) else None

    def remove(self) -> None:
        """Free the arena. Later calls run the plain step."""
        with self._one_at_a_time:
            self._last_program, self._planned = self._program(), None

    def _program(self) -> "Program | None":
        with self._one_at_a_time:
            return self._planned.program if self._planned else self._last_program


def optimize(
    step: Callable[..., Any],
    /,
    *,
    strategy: str | None = None,
    budget: int | str | None = None,
    mode: Mode | None = None,
) -> OptimizedStep:
    """Return a callable that records its first call of `step`, and runs later ones within a plan.

    `budget` is bytes or a share of the plain step's peak, such as "50%". `strategy` defaults to
    `remat` with a budget and to `pack` without. `mode` defaults to inference for a step that builds
    a graph and never calls backward.
    """
    import_extra("torch", "torch")
    from planner.training.eager.planned_step import PlannedStep

    if not callable(step):
        raise InputError(f"optimize takes a function or a module, not {type(step).__name__}")
    if mode not in (None, *get_args(Mode)):
        raise InputError(f"unknown mode {quote(mode)}; {suggest(str(mode), get_args(Mode))}")
    strategy = strategy or ("pack" if budget is None else "remat")
    choose(strategy)  # these fail before the step has run
    limit = None if budget is None else Budget.parse(budget)
    if isinstance(step, OptimizedStep):
        step = step.__wrapped__
    return OptimizedStep(step, PlannedStep(step, strategy, limit, mode))
