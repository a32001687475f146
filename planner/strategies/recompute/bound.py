"""A lower bound on the cost of recomputation, by linear programming.

At one operator, each earlier storage is held (k), or its producer runs again later (r), wherever
something needs it (n). docs/recomputation.md states the program.
"""

import numpy as np
from numpy.typing import NDArray

from planner.core.columns import NONE, UNSET, Column
from planner.core.errors import PlannerError
from planner.strategies.recompute.floor import memory_floor, scheduler_for, size_unit, target_bytes
from planner.strategies.strategy import Request

Floats = NDArray[np.float64]

_TOLERANCE = 1e-7  # of the bound, given up so that rounding in the solver cannot overstate it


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

    def minimum(self) -> float | None:
        import highspy

        solver = highspy.Highs()
        solver.setOptionValue("output_flag", False)
        solver.addVars(len(self.cost), self.lower, self.upper)
        solver.changeColsCost(len(self.cost), np.arange(len(self.cost), dtype=np.int32), self.cost)
        for index, values, least in self.rows:
            count, width = index.shape
            bounds = np.full(count, least, float), np.full(count, np.inf)
            starts = np.arange(count, dtype=np.int32) * width
            solver.addRows(
                count, *bounds, index.size, starts, index.astype(np.int32).ravel(), values.ravel()
            )
        solver.run()
        status = solver.getModelStatus()
        if status == highspy.HighsModelStatus.kInfeasible:
            return None
        if status != highspy.HighsModelStatus.kOptimal:
            raise PlannerError(f"HiGHS found no bound: {solver.modelStatusToString(status)}")
        return float(solver.getObjectiveValue())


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

    least = program.minimum()
    return None if least is None else int(least * scale * (1 - _TOLERANCE) + 0.5)


def recompute_bound(request: Request) -> int | None:
    """No plan within the budget recomputes for fewer nanoseconds. None if there is no plan."""
    budget = target_bytes(request)
    loads = scheduler_for(request).recorded_loads()
    if loads.max() <= budget:
        return 0
    if budget < memory_floor(request).bytes:
        return None
    return _least_cost_across(request, int(loads.argmax()), budget)
