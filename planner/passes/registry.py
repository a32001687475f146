"""The passes by name."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from planner.core.budget import Budget, BudgetLike
from planner.core.errors import InputError, quote, suggest
from planner.core.trace import Trace
from planner.passes.backward import derive_backward
from planner.passes.inference import drop_parameter_gradients, forward_only
from planner.passes.overwriting import in_place
from planner.passes.scratch import share_scratch
from planner.passes.splitting import split

PASSES: dict[str, Callable[[Trace], Trace]] = {
    "in-place": in_place,
    "share-scratch": share_scratch,
    "drop-parameter-gradients": drop_parameter_gradients,
    "forward-only": forward_only,
    "backward": derive_backward,
    "split": split,
}


def pass_names(names: Sequence[str]) -> list[str]:
    names = [names] if isinstance(names, str) else names
    names = [name.strip().replace("_", "-") for name in names]
    for name in names:
        if name not in PASSES:
            raise InputError(f"unknown pass {quote(name)}; {suggest(name, PASSES)}")
    return names


def apply_passes(trace: Trace, names: Sequence[str], budget: BudgetLike | None = None) -> Trace:
    """Run the named passes in order. The result's `source["passes"]` lists them.

    Only `split` uses the budget.
    """
    budget = None if budget is None else Budget.parse(budget)
    names = pass_names(names)
    if not names:
        return trace
    for name in names:
        try:
            trace = split(trace, budget) if name == "split" else PASSES[name](trace)
        except InputError as error:
            raise InputError(f"pass {name}: {error}") from None
    earlier = trace.source.get("passes")
    done = [*earlier, *names] if isinstance(earlier, list) else names
    return replace(trace, source={**trace.source, "passes": done})
