"""Applying passes so that a split loses no plan. Only the strategies can tell whether it would."""

from collections.abc import Sequence
from dataclasses import replace

from planner import passes
from planner.core.budget import BudgetLike
from planner.core.trace import Trace
from planner.passes.registry import pass_names
from planner.strategies.recompute.floor import operand_floor, target_bytes
from planner.strategies.registry import choose
from planner.strategies.solving import attempt, make_request


def apply_passes(trace: Trace, names: Sequence[str], budget: BudgetLike | None = None) -> Trace:
    """Run the named passes in order. The result's `source["passes"]` lists them.

    Only `split` uses the budget. It leaves the trace whole if `remat` or `joint` would meet the
    budget only so.
    """
    transformed = passes.apply_passes(trace, names, budget)
    whole = None if budget is None else without_split(trace, names, transformed)
    return whole if whole and _loses_a_plan(transformed, whole, budget) else transformed


def without_split(trace: Trace, names: Sequence[str], transformed: Trace) -> Trace | None:
    """What the other passes alone make of the trace, if that differs."""
    if "split" not in pass_names(names):
        return None
    whole = passes.apply_passes(trace, [name for name in pass_names(names) if name != "split"])
    if whole.digest == transformed.digest:
        return None
    note = "nothing was split: a plan for this budget was found only without"
    source = {**whole.source, "passes": transformed.source["passes"]}
    return replace(whole, notes=(*whole.notes, note), source=source)


def _loses_a_plan(split: Trace, whole: Trace, budget: BudgetLike | None) -> bool:
    with_it, without = make_request(split, budget), make_request(whole, budget)
    limit = target_bytes(without)
    if operand_floor(without).bytes <= limit:
        for choice in map(choose, ("remat", "joint")):
            if attempt(with_it, choice).status == "ok":
                return False
            if attempt(without, choice).status == "ok":
                return True
    # With a link, the operands of one operator decide what can be met.
    return any(
        operand_floor(without, host_sources).bytes
        <= limit
        < operand_floor(with_it, host_sources).bytes
        for host_sources in (False, True)
    )
