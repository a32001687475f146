"""Choosing the modules to checkpoint, by an integer program that the exact model then corrects.

What each module saves at each moment nearly adds up. The program assumes that it does, at the few
moments that have been over the budget so far, and is solved again until none is.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from planner.passes.checkpointing import Checkpointing, Prediction
from planner.passes.module_calls import ancestry

_LEAST_SAVING = 0.0005  # of the peak; a module that saves less is not worth a line of advice
_MODULE_PENALTY = 0.0003  # of the step's cost, so that a short list wins over one that is as cheap
_ROUNDS, _NODES, _GAP = 40, 200, 0.01  # counted work, so the advice is the same on every run
_MOMENTS_PER_ROUND = 6


class Search:
    def __init__(self, model: Checkpointing, modules: list[str]) -> None:
        self._model, self._base = model, model.load([])
        self._unit = float(self._base.max())
        changes = {}
        for name in modules:
            if model.segments(name):
                change = (model.load([name]) - self._base) / self._unit
                if change.min() <= -_LEAST_SAVING:
                    changes[name] = change.astype(np.float32)
        self.names, self._changes = list(changes), list(changes.values())
        self._costs = np.array([self._cost(name) for name in self.names]) / max(model.trace.cost, 1)
        self._moments = {int(self._base.argmax())}

    def cheapest(self, limit: int, most_cost: int | None) -> Prediction | None:
        return self._solve(limit, most_cost)

    def leanest(self, most_cost: int | None) -> Prediction:
        found = self._solve(None, most_cost) or self._model.predict([])
        return self.pruned(found, found.peak_bytes)

    def pruned(self, found: Prediction, limit: int) -> Prediction:
        """Without the modules that the limit does not need, the dearest tried first."""
        kept = set(found.modules)
        for name in sorted(found.modules, key=self._cost, reverse=True):
            if self._model.load(kept - {name}).max() <= limit:
                kept.remove(name)
        return self._model.predict(kept)

    def rank(self, found: Prediction) -> float:
        return found.recompute_overhead + _MODULE_PENALTY * len(found.modules)

    def _cost(self, name: str) -> int:
        return sum(segment.cost for segment in self._model.segments(name) or ())

    def _solve(self, limit: int | None, most_cost: int | None) -> Prediction | None:
        """Without a limit, for the least peak."""
        errors: dict[int, float] = defaultdict(float)  # by how much the sum has been too low
        best = None
        for _ in range(_ROUNDS if self.names else 0):
            if (answer := self._solve_once(limit, most_cost, errors)) is None:
                break
            chosen, supposed_peak = answer
            load = self._model.load(self.names[at] for at in chosen)
            found = self._model.predict(self.names[at] for at in chosen)
            is_affordable = most_cost is None or found.recompute_cost <= most_cost
            if is_affordable and (best is None or found.peak_bytes < best.peak_bytes):
                best = found
            over = np.flatnonzero(
                load > (supposed_peak * (1 + _GAP / 10) if limit is None else limit)
            )
            if not len(over):
                break
            for stretch in np.array_split(over, min(_MOMENTS_PER_ROUND, len(over))):
                moment = int(stretch[load[stretch].argmax()])
                summed = sum(float(self._changes[at][moment]) for at in chosen)
                error = (load[moment] - self._base[moment]) / self._unit - summed
                is_new = moment not in self._moments
                errors[moment] = 0 if is_new else max(error, errors[moment]) + 1e-5
                self._moments.add(moment)
        return best if best and (limit is None or best.peak_bytes <= limit) else None

    def _solve_once(
        self, limit: int | None, most_cost: int | None, errors: dict[int, float]
    ) -> tuple[list[int], float] | None:
        """The columns are one switch for each module, and the peak as a share of the recorded."""
        import highspy

        solver: Any = highspy.Highs()
        options = {"output_flag": False, "mip_max_nodes": _NODES, "mip_rel_gap": _GAP}
        for option, value in options.items():
            solver.setOptionValue(option, value)
        count = len(self.names)
        columns = np.arange(count + 1, dtype=np.int32)
        highest = np.inf if limit is None else limit / self._unit
        solver.addVars(count + 1, np.zeros(count + 1), np.append(np.ones(count), highest))
        solver.changeColsIntegrality(count, columns[:-1], np.ones(count, np.uint8))
        prices = np.append(self._costs + _MODULE_PENALTY, 0)
        solver.changeColsCost(count + 1, columns, columns == count if limit is None else prices)

        def at_most(weights: Any, bound: float) -> None:
            used = np.flatnonzero(weights).astype(np.int32)
            solver.addRow(-np.inf, bound, len(used), used, np.asarray(weights, float)[used])

        for moment in sorted(self._moments):
            weights = [*(change[moment] for change in self._changes), -1]
            at_most(weights, -self._base[moment] / self._unit - errors[moment])
        if most_cost is not None:
            at_most(self._costs, most_cost / max(self._model.trace.cost, 1))
        column_of = {name: at for at, name in enumerate(self.names)}
        for name in self.names:  # one checkpoint inside another would repeat its module twice
            nest = np.array([column_of[o] for o in ancestry(name) if o in column_of], np.int32)
            if len(nest) > 1:
                solver.addRow(-np.inf, 1, len(nest), nest, np.ones(len(nest)))

        solver.run()
        if solver.getInfo().primal_solution_status != highspy.kSolutionStatusFeasible:
            return None
        *switches, peak = solver.getSolution().col_value
        return [at for at, switch in enumerate(switches) if switch > 0.5], peak * self._unit
