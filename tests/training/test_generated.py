"""Generated models, with writes in place, several calls, accumulation and outside losses."""

import os

import pytest

import planner

torch = pytest.importorskip("torch")

from tests.support.budgets import least_for, peak_of, within  # noqa: E402
from tests.support.compiling import CHEAP  # noqa: E402
from tests.support.generated_models import train  # noqa: E402

SEEDS = range(int(os.environ.get("PLANNER_EXAMPLES", "100")) // 25)


@pytest.mark.cuda
@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_keeps_to_any_budget_from_its_least_with_the_plain_results(seed):
    def compiled(model, _):
        """The order in which a tied weight's gradients are summed depends on the graphs."""
        for unit in model.blocks if len(model.blocks) > 4 else [model]:
            unit.compile(**CHEAP)
        return model

    plain_peak, expected = peak_of(lambda: train(seed, compiled, "cuda"))
    made = []

    def trained(budget):
        def wrap(model, optimizer):
            made[:] = [planner.compile(model, budget, optimizer=optimizer, **CHEAP)]
            return made[0]

        return train(seed, wrap, "cuda"), made.pop().is_split

    least = least_for(trained)
    made.clear()
    for budget in (least, (least + plain_peak) // 2, max(least, 2 * plain_peak)):
        with within(budget, capped=False):
            found, is_split = trained(budget)
        tolerance = {"rtol": 1e-4, "atol": 1e-5} if is_split else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(found, expected, **tolerance)


@pytest.mark.parametrize("seed", [100 + seed for seed in SEEDS[::2]])
def test_the_most_that_can_be_split_gives_the_unsplit_results_at_any_length(seed):
    lengths = (64, 50, 41)
    expected = train(seed, lambda model, _: model, "cpu", lengths)

    def trained(budget):
        def wrap(model, optimizer):
            return planner.compile(model, budget, optimizer=optimizer, dynamic=True, **CHEAP)

        return train(seed, wrap, "cpu", lengths)

    torch.testing.assert_close(trained(least_for(trained)), expected, rtol=1e-4, atol=1e-5)
