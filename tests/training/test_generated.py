"""Generated models, with writes in place, several calls, accumulation and outside losses."""

import os

import pytest

import planner

torch = pytest.importorskip("torch")

from tests.support.budgets import least_for, peak_of, within  # noqa: E402
from tests.support.compiling import CHEAP  # noqa: E402
from tests.support.generated_models import Model, train  # noqa: E402

SEEDS = range(int(os.environ.get("PLANNER_EXAMPLES", "100")) // 25)


@pytest.mark.cuda
@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_keeps_to_any_budget_from_its_least_with_the_plain_results(seed):
    plain_peak, expected = peak_of(lambda: train(seed, lambda model, _: model, "cuda"))
    made, model = [], Model(seed)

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
        # A graph sums its own gradients of a tied weight first, as under `torch.compile`.
        is_reordered = is_split or (model.calls > 1 and model.head.weight is model.embedding.weight)
        tolerance = {"rtol": 1e-4, "atol": 1e-5} if is_reordered else {"rtol": 0, "atol": 0}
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
