"""The pass `split`: chains run a few rows at a time, and optimizers a parameter at a time."""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import NamedTuple

from planner._native import lifetimes
from planner._native.recompute import Scheduler
from planner.core.budget import Budget, BudgetLike
from planner.core.columns import Column, column
from planner.core.trace import Trace
from planner.passes.baseline import BEFORE_SPLIT, as_recorded
from planner.passes.editing import Draft
from planner.passes.splitting.chains import Chain, find_chains, forget_shape_reads
from planner.passes.splitting.ordering import split_chains
from planner.passes.splitting.updates import cut_by_parameter, cuttable

_PART_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)  # of the chain that needs most
_QUICK_EFFORT, _CAREFUL_EFFORT = 0.01, 0.3
_PACKING_ROOM = 0.99  # of the budget, since an arena is a little larger than its live bytes
# More parts must save this share of the step's time or, where no plan is in sight, of its memory.
_WORTH_TIME, _WORTH_MEMORY = 0.01, 0.03
_PATIENCE = 2  # counts in a row that bring no such gain


class _Standing(NamedTuple):
    fits: bool
    amount: float  # the time that a plan takes if one fits, and otherwise the memory it needs

    def beats(self, other: "_Standing", step_time: int) -> bool:
        if self.fits != other.fits:
            return self.fits
        worth = _WORTH_TIME * step_time if self.fits else _WORTH_MEMORY * other.amount
        return self.amount < other.amount - worth


def splittable(trace: Trace) -> Column:
    """The rows of the operators that the pass can split."""
    if not (trace.buffers.shape and trace.ops.arguments):
        return column([])
    draft = Draft(trace)
    by_rows = [at for chain in find_chains(draft) for at in chain.cuts]
    return column(sorted([*by_rows, *cuttable(draft)]))


def split(trace: Trace, budget: BudgetLike | None = None) -> Trace:
    """Split in the fewest parts that serve: more would not make a plan for `budget` cheaper.

    Without a budget, more would not lower the memory that a plan needs.
    """
    draft = Draft(trace)
    draft.need_operators()
    chains = find_chains(draft)
    has_updates = bool(cuttable(draft))
    if not chains and not has_updates:
        has_shapes = trace.buffers.shape and trace.ops.arguments
        why = "it has no chain that" if has_shapes else "it lacks the shapes that tell what"
        return replace(trace, notes=(*trace.notes, f"nothing was split: {why} works row by row"))
    recorded = as_recorded(trace)
    limit = None if budget is None else Budget.parse(budget).bytes_of(recorded.live_bytes)
    if limit is not None and trace.lower_bound_bytes() <= limit:
        return trace
    finish = _with_updates_cut if has_updates else lambda same: same
    by_rows, best = trace, finish(trace)
    standing, misses = _standing(best, limit), 0
    for rows in _candidates(trace, chains):
        candidate = finish(rows)
        if (new := _standing(candidate, limit)).beats(standing, recorded.cost):
            by_rows, best, standing, misses = rows, candidate, new, 0
        elif (misses := misses + 1) == _PATIENCE + (limit is not None and not standing.fits):
            break
    # An early update ends the repeats of all that read the weight, which can be dear.
    if best is not by_rows and _standing(by_rows, limit).beats(standing, recorded.cost):
        best = by_rows
    return best if best is trace or limit is None or _pays(best, trace, limit) else trace


def _with_updates_cut(trace: Trace) -> Trace:
    cut, operators = cut_by_parameter(trace)
    if not operators:
        return trace
    source = {
        **trace.source,
        BEFORE_SPLIT: as_recorded(trace)._asdict(),
        "split_by_parameter": operators,
    }
    return replace(cut, source=source)


def _pays(parted: Trace, whole: Trace, budget: int) -> bool:
    """A quick search does worst near a floor, which flatters a split, so look once more.

    A near tie goes to the split, whose smaller buffers pack more easily.
    """
    without = _standing(whole, budget, _CAREFUL_EFFORT)
    if not without.fits:
        return True
    with_it = _standing(parted, budget, _CAREFUL_EFFORT)
    return with_it.fits and with_it.amount < without.amount + _WORTH_TIME * whole.cost


def in_parts(trace: Trace, count: int) -> Trace:
    """The chain that needs most memory runs in `count` parts, and others in parts no larger."""
    draft = Draft(trace)
    return _split(draft, _counts(find_chains(draft), count))


def _counts(chains: list[Chain], most: int) -> list[tuple[Chain, int]]:
    highest = max((chain.pressure for chain in chains), default=1)
    counts = ((chain, min(ceil(chain.pressure * most / highest), chain.units)) for chain in chains)
    return [(chain, count) for chain, count in counts if count > 1]


def _candidates(trace: Trace, chains: list[Chain]) -> Iterator[Trace]:
    tried: list[tuple[Chain, int]] = []
    for most in _PART_COUNTS:
        if (counts := _counts(chains, most)) != tried:
            tried, draft = counts, Draft(trace)
            forget_shape_reads(draft)
            yield _split(draft, counts)


def _split(draft: Draft, counts: list[tuple[Chain, int]]) -> Trace:
    trace = draft.trace
    chains = [
        {"module": draft.ops[min(chain.cuts)].module, "operators": len(chain.cuts), "parts": count}
        for chain, count in counts
    ]
    split_chains(draft, counts)
    source = {**trace.source, BEFORE_SPLIT: as_recorded(trace)._asdict(), "split": chains}
    return replace(draft.finished(), source=source)


def _standing(trace: Trace, budget: int | None, effort: float = _QUICK_EFFORT) -> _Standing:
    scheduler = Scheduler(trace, trace.alignment)
    floor, unplanned = scheduler.floor()[0], trace.lower_bound_bytes()
    if budget is None:
        return _Standing(False, floor + unplanned)
    if unplanned <= budget:
        return _Standing(True, trace.cost)
    aim = int(budget * _PACKING_ROOM)
    if floor > aim:
        return _Standing(False, floor + unplanned)
    steps = scheduler.remat(aim, [], effort, 0, 0)
    peak = lifetimes.peak(trace, steps, trace.alignment, False) + trace.external_bytes(
        trace.alignment
    )
    return (
        _Standing(True, float(trace.ops.cost[steps].sum()))
        if peak <= aim
        else _Standing(False, peak)
    )
