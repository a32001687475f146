"""The figures in docs/results.md. With -s, the slow test prints that page's table."""

from functools import cache
from statistics import mean

import pytest

from planner.strategies.recompute.bound import recompute_bound
from planner.strategies.solving import make_request
from tests.support import corpus
from tests.support.recomputing import budgets_of, result_of

LOGS = corpus.files("dtr")


@cache
def planned(name, budget_bytes, budget_on="live", strategy="remat"):
    return result_of(corpus.load(name), strategy, budget_bytes, budget_on)


def arena_surcharges(name, strategy):
    """What fitting the packed arena adds to the overhead at ratios 0.5 and 0.3."""
    for budget in budgets_of(name):
        if budget["ratio"] in (0.5, 0.3):
            size = budget["budget_bytes"]
            live, arena = (planned(name, size, on, strategy) for on in ("live", "arena"))
            assert arena.status == "ok"
            assert arena.peak_bytes <= size
            yield arena.recompute_overhead - live.recompute_overhead


@pytest.mark.parametrize("name", LOGS)
def test_a_tenth_of_the_effort_already_beats_every_online_heuristic(name):
    for budget in budgets_of(name):
        if budget["best_online_cost"] is not None:
            result = planned(name, budget["budget_bytes"], "live", "remat:effort=0.1")
            assert result.status == "ok"
            assert budget["lower_bound_cost"] <= result.recompute_cost < budget["best_online_cost"]


@pytest.mark.parametrize("name", LOGS)
def test_a_tenth_of_the_effort_fits_the_arena(name):
    assert mean(arena_surcharges(name, "remat:effort=0.1")) < 0.05


@cache
def least_cost(name, size):
    return recompute_bound(make_request(corpus.load(name), size, budget_on="live"))


def table_row(name):
    trace, cells = corpus.load(name), []
    for budget in budgets_of(name):
        result = planned(name, budget["budget_bytes"])
        bound = least_cost(name, budget["budget_bytes"])
        ours = result.recompute_cost if result.status == "ok" else None
        costs = bound, ours, budget["best_online_cost"]
        low, ours, online = ("-" if c is None else f"{100 * c / trace.cost:.1f}" for c in costs)
        cells.append("impossible" if bound is None else f"{low} / **{ours}** / {online}")
    return f"| {trace.name} | {' | '.join(cells)} |"


@pytest.mark.slow
def test_default_effort_on_every_budget():
    corpus.path("expected.json")
    savings, ceilings, solved = [], [], 0
    for name in LOGS:
        for budget in budgets_of(name):
            result = planned(name, budget["budget_bytes"])
            solved += result.status == "ok" and result.recompute_overhead < 1
            if budget["best_online_cost"] is not None:
                assert result.status == "ok"
                savings.append(1 - result.recompute_cost / budget["best_online_cost"])
                bound = least_cost(name, budget["budget_bytes"])
                ceilings.append(1 - bound / budget["best_online_cost"])
        print(table_row(name))
    surcharge = mean(each for name in LOGS for each in arena_surcharges(name, "remat"))
    print(f"saving: mean {mean(savings):.2%}, least {min(savings):.2%}; {solved} budgets solved")
    print(f"the bound allows a mean saving of {mean(ceilings):.2%}")
    print(f"the arena adds {100 * surcharge:.2f} points")
    assert min(savings) > 0
    assert mean(savings) >= 0.379
    assert solved >= 38
    assert surcharge <= 0.02
