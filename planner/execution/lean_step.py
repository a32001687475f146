"""Running a real PyTorch step inside a planned arena."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, get_args

from planner.core.budget import Budget
from planner.core.errors import InputError, import_extra, quote, suggest
from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.execution.memory_use import MemoryUse
from planner.strategies.registry import choose

if TYPE_CHECKING:
    from planner.execution.pytorch.repertoire import Repertoire

Mode = Literal["inference", "training"]


class LeanStep:
    """Call it as you would the step. `memory`, `trace` and `plan` are those of its latest call."""

    memory: MemoryUse
    trace: Trace
    plan: Plan

    def __init__(self, step: Callable[..., Any], repertoire: "Repertoire") -> None:
        self.__wrapped__ = step
        self._repertoire: Repertoire | None = repertoire
        self._one_at_a_time = threading.RLock()
        self._describe(repertoire)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._one_at_a_time:
            if (repertoire := self._repertoire) is not None:
                result = repertoire.run(args, kwargs)
                self._describe(repertoire)
                return result
        return self.__wrapped__(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.memory) if self._repertoire else f"<removed plan of {self.trace.name}>"

    def remove(self) -> None:
        """Free the arena. Later calls run the plain step."""
        with self._one_at_a_time:
            self._repertoire = None

    def _describe(self, repertoire: "Repertoire") -> None:
        self.memory, layout = repertoire.current.memory, repertoire.current.layout
        self.trace, self.plan = layout.trace, layout.plan


def optimize(
    step: Callable[..., Any],
    /,
    *example_args: Any,
    strategy: str | None = None,
    budget: int | str | None = None,
    mode: Mode | None = None,
    **example_kwargs: Any,
) -> LeanStep:
    """Rehearse `step`, undo its effects, and return a callable that runs it within a plan.

    `budget` is bytes or a share of the plain step's peak, such as "50%". `strategy` defaults to
    `remat` with a budget and to `pack` without. `mode` defaults to inference for a step that builds
    a graph and never calls backward.
    """
    import_extra("torch", "torch")
    from planner.execution.pytorch.repertoire import Repertoire

    if not callable(step):
        raise InputError(f"optimize takes a function or a module, not {type(step).__name__}")
    if mode not in (None, *get_args(Mode)):
        raise InputError(f"unknown mode {quote(mode)}; {suggest(str(mode), get_args(Mode))}")
    strategy = strategy or ("pack" if budget is None else "remat")
    choose(strategy)  # these fail before the step has run
    limit = None if budget is None else Budget.parse(budget)
    if isinstance(step, LeanStep):
        step = step.__wrapped__
    repertoire = Repertoire(step, strategy, limit, mode)
    repertoire.prepare(example_args, example_kwargs)
    return LeanStep(step, repertoire)
