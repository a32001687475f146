"""A lower bound on the cost of recomputation, by linear programming.

At one operator, each earlier storage is held (k), or its producer runs again later (r), wherever
something needs it (n). docs/algorithms.md states the program.
"""

from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from numpy.typing import NDArray

from planner._native.cancel import raise_if_cancelled
from planner.core.columns import NONE, UNSET, Column
from planner.strategies.recompute.floor import memory_floor, scheduler_for, size_unit, target_bytes
from planner.strategies.strategy import Request

Floats = NDArray[np.float64]

_ROUNDING = 1e-13  # of the terms that are summed, far more than doubles lose on them
_SECONDS_BETWEEN_LOOKS = 0.05


class _Program:
    """Minimises `cost @ x` over `lower <= x <= upper` and rows that each say `sum >= least`."""

    def __init__(self, columns: int) -> None:
        self.cost, self.lower, self.upper = np.zeros(columns), np.zeros(columns), np.ones(columns)
        self.rows: list[tuple[Column, Floats, float]] = []

    def require(self, *terms: tuple[float, Column]) -> None:
        """For each position in the columns: the sum of factor times variable is not negative."""
        factors, columns = zip(*terms, strict=True)
        index = np.unique(np.column_stack(columns), axis=0)
        self.rows.append((index, np.broadcast_to(factors, index.shape), 0))

    def limit(self, columns: Column, weights: Floats, most: float) -> None:
        self.rows.append((columns[np.newaxis], -weights[np.newaxis], -most))

    def proved_by(self, multipliers: Floats, cost: Floats) -> float:
        """Any multipliers of the rows prove a bound, so no error of the solver can overstate it."""
        reduced, magnitude, constant = cost.copy(), np.abs(cost), 0.0
        ends = np.cumsum([len(index) for index, _, _ in self.rows])
        parts = np.split(np.maximum(multipliers, 0), ends[:-1])
        for (index, values, least), part in zip(self.rows, parts, strict=True):
            terms = (values * part[:, np.newaxis]).ravel()
            reduced -= np.bincount(index.ravel(), terms, len(cost))
            magnitude += np.bincount(index.ravel(), np.abs(terms), len(cost))
            constant += least * part.sum()
        least_terms = np.minimum(reduced * self.lower, reduced * self.upper)
        return float(constant + least_terms.sum() - _ROUNDING * (magnitude.sum() + abs(constant)))

    def minimum(self, time_limit: float | None) -> float | None:
        """None if nothing satisfies the rows. When time runs out, what is proved so far."""
        import highspy

        solver = highspy.Highs()
        solver.setOptionValue("output_flag", False)
        # It takes quadratic time on the budget's long row, and cannot be interrupted.
        solver.setOptionValue("presolve", "off")
        solver.setOptionValue("time_limit", time_limit or np.inf)
        solver.addVars(len(self.cost), self.lower, self.upper)
        solver.changeColsCost(len(self.cost), np.arange(len(self.cost), dtype=np.int32), self.cost)
        for index, values, least in self.rows:
            count, width = index.shape
            bounds = np.full(count, least, float), np.full(count, np.inf)
            starts = np.arange(count, dtype=np.int32) * width
            solver.addRows(
                count, *bounds, index.size, starts, index.astype(np.int32).ravel(), values.ravel()
            )
        _run_until_cancelled(solver)
        if solver.getModelStatus() == highspy.HighsModelStatus.kInfeasible:
            _, _, ray = solver.getDualRay()
            return None if self.proved_by(np.array(ray), 0 * self.cost) > 0 else 0
        solution = solver.getSolution()
        if not solution.dual_valid:
            return 0
        return max(self.proved_by(np.array(solution.row_dual), self.cost), 0)


def _run_until_cancelled(solver: Any) -> None:
    """The solver gets a thread of its own, so that this one can see Ctrl-C."""
    solver.HandleUserInterrupt = True
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(solver.run)
        try:
            while wait([running], timeout=_SECONDS_BETWEEN_LOOKS).not_done:
                raise_if_cancelled()
        finally:
            solver.cancelSolve()
        running.result()


def _least_cost_across(request: Request, at: int, budget: int) -> int | None:
    trace, unit = request.trace, size_unit(request)
    b, ops, storage, producer = trace.buffers, trace.ops, trace.storage, trace.producer
    size = -(-b.size // unit) * unit
    buffers = np.arange(len(b))
    held, needed, rerun = buffers, len(b) + buffers, 2 * len(b) + np.arange(len(ops))
    program = _Program(2 * len(b) + len(ops))
    source = (producer == NONE) & (storage == buffers)
    born = np.where(source, np.where(b.external != 0, 0, np.maximum(b.start, 0)), producer)
    earlier = born < at

    reader, read = ops.inputs.owners(), ops.inputs.values
    program.lower[needed[read[reader > at]]] = 1
    program.lower[needed[b.keep != 0]] = 1
    skipped = np.isin(reader * len(b) + read, ops.updates.owners() * len(b) + ops.updates.values)
    again = (reader < at) & ~skipped
    program.require((1, needed[read[again]]), (-1, rerun[reader[again]]))
    program.upper[rerun] = scheduler_for(request).deadlines() > at
    program.cost[rerun] = ops.cost / (scale := max(trace.cost / len(ops), 1))

    # A view needs its storage, and is itself made again unless that storage is held.
    views = np.flatnonzero(storage != buffers)
    program.require((1, needed[storage[views]]), (-1, needed[views]))
    made = np.flatnonzero(earlier & (producer != NONE))
    program.require((1, held[storage[made]]), (1, rerun[producer[made]]), (-1, needed[made]))
    program.require((1, held[source & earlier]), (-1, needed[source & earlier]))

    lasts = (b.external != 0) | (b.end == UNSET) | (b.end > min(at, len(ops) - 1))
    present = (born == at) | (source & earlier & lasts)
    free = ~earlier | (storage != buffers)
    operands = storage[read[reader == at]]
    overwritten = b.overwrites[(producer == at) & (b.overwrites != NONE)]
    overwritten = storage[overwritten][~source[storage[overwritten]]]
    present[np.setdiff1d(operands, overwritten)] = True
    room = budget - int(size[present].sum())
    counted = ~present & ~free
    typical = max(float(size[counted].mean()), 1) if counted.any() else 1
    program.limit(held[counted], size[counted] / typical, (room + 0.5) / typical)

    least = program.minimum(request.time_limit)
    return None if least is None else int(least * scale + 0.5)


def recompute_bound(request: Request) -> int | None:
    """Of plans in the recorded order without transfers, none within the budget recomputes for
    fewer nanoseconds. None if there is no such plan. A time limit may weaken the bound.
    """
    budget = target_bytes(request)
    loads = scheduler_for(request).recorded_loads()
    if loads.max() <= budget:
        return 0
    if budget < memory_floor(request).bytes:
        return None
    return _least_cost_across(request, int(loads.argmax()), budget)
