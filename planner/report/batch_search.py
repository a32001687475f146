"""The largest batch that each strategy fits into a budget."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

from planner.core.parallel import run_all
from planner.core.units import parse_bytes
from planner.passes.batch_size import BatchModel
from planner.strategies.registry import Choice, choose, strategies
from planner.strategies.solving import Attempt, attempt, make_request
from planner.strategies.strategy import BudgetOn, Planned, Simulated

_DEFAULTS = ("naive", "sharing", "first-fit", "pack", "torch", "remat")
_LOOK_AHEAD = 16


@dataclass(frozen=True)
class LargestBatch:
    """`batch` is None, with a `reason`, where not even a batch of 1 fits."""

    strategy: str
    batch: int | None
    peak_bytes: int | None = None
    recompute_overhead: float | None = None
    reason: str | None = None


def largest_batch(
    model: BatchModel,
    budget: int | str,
    strategies: Iterable[str] | str | None = None,
    *,
    budget_on: BudgetOn = "arena",
    alignment: int | None = None,
    jobs: int | None = None,
) -> list[LargestBatch]:
    """For each strategy, a batch whose verified plan fits, while that of the next does not."""
    texts = [strategies] if isinstance(strategies, str) else strategies or _defaults(model)
    work = [
        (model, choose(text), parse_bytes(budget), budget_on, alignment)
        for text in dict.fromkeys(texts)
    ]
    return run_all(_search, work, description="Searching", jobs=jobs)


def _defaults(model: BatchModel) -> list[str]:
    trace = model.at(1)
    applies = {"placement": True, "recompute": bool(trace.ops), "allocator": trace.alignment > 1}
    known = strategies()
    return [name for name in _DEFAULTS if name in known and applies[known[name].role]]


def _search(
    model: BatchModel, choice: Choice, budget: int, budget_on: BudgetOn, alignment: int | None
) -> LargestBatch:
    role = choice.strategy.role

    @cache
    def outcome(batch: int) -> Attempt:
        # Given a capacity, an allocator frees its cache and tries again, as it would in a real run.
        capacity = budget if role == "allocator" and budget_on == "arena" else None
        request = make_request(
            model.at(batch), budget, budget_on=budget_on, alignment=alignment, capacity=capacity
        )
        return attempt(request, choice)

    def fits(batch: int) -> bool:
        return outcome(batch).status == "ok"

    def within_bound(batch: int) -> bool:
        unit = 1 if budget_on == "live" else alignment
        return model.at(batch).lower_bound_bytes(unit) <= budget

    ceiling = _last_true(within_bound, 1)  # of what fits without recomputation
    if role == "recompute":
        batch = _last_true(fits, max(ceiling, 1))
    else:
        batch = _last_true(lambda batch: batch <= ceiling and fits(batch), max(ceiling, 1))
        # Fragmentation is erratic, so a somewhat larger batch may fit after one that does not.
        while ahead := next(filter(fits, range(min(batch + _LOOK_AHEAD, ceiling), batch, -1)), 0):
            batch = ahead

    result = outcome(max(batch, 1))
    if result.status != "ok":
        return LargestBatch(choice.text, None, reason=f"at batch 1: {result.reason}")
    if isinstance(result.answer, Simulated):
        return LargestBatch(choice.text, batch, result.answer.reserved_bytes)
    assert isinstance(result.answer, Planned) and result.figures
    overhead = result.figures.recompute_cost / max(model.at(batch).cost, 1)
    return LargestBatch(choice.text, batch, result.figures.peak_bytes, overhead)


def _last_true(holds: Callable[[int], bool], guess: int) -> int:
    """A number for which it holds while it fails for the next; 0 if it fails for 1."""
    low, high = 0, guess
    while holds(high):
        low, high = high, 2 * high
    return low + bisect_left(range(low + 1, high), True, key=lambda number: not holds(number))
