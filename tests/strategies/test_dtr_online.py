import pytest
from hypothesis import given
from hypothesis import strategies as st

import planner
from tests.support import corpus, plain_recompute
from tests.support.recomputing import budgets_of, chain_training, result_of
from tests.support.training import residual_training

FAILURES = {"thrash": "it thrashed", "oom": "it ran out of memory"}


@pytest.mark.parametrize("name", corpus.files("dtr"))
def test_it_gives_the_result_of_the_papers_simulator(name):
    for budget in budgets_of(name):
        for heuristic, expected in budget["simrd"].items():
            strategy = f"dtr-online:heuristic={heuristic}"
            result = result_of(corpus.load(name), strategy, budget["budget_bytes"])
            assert result.recompute_cost == expected["recompute_cost"], (heuristic, budget["ratio"])
            if expected["status"] == "ok":
                assert result.status == "ok"
            else:
                assert result.reason.startswith(FAILURES[expected["status"]])


@given(st.integers(12, 40), st.integers(0, 1000), st.integers(55, 110))
def test_it_follows_the_rule_exactly(layers, seed, share):
    trace = residual_training(layers, seed)
    budget = trace.live_bytes * share // 100
    result = result_of(trace, "dtr-online:max_overhead=100", budget)
    assert result.plan.schedule.tolist() == plain_recompute.dtr_online(trace, budget)


def test_the_overhead_at_which_it_gives_up_is_an_option():
    trace = residual_training(40)
    overhead = result_of(trace, "dtr-online", "40%").recompute_overhead
    assert result_of(trace, f"dtr-online:max_overhead={overhead * 1.01}", "40%").status == "ok"
    with pytest.raises(planner.BudgetError, match="thrashed"):
        planner.solve(trace, f"dtr-online:max_overhead={overhead * 0.99}", "40%", budget_on="live")


def test_random_choices_follow_the_seed():
    trace, strategy = residual_training(40), "dtr-online:heuristic=random,max_overhead=100"
    costs = [result_of(trace, f"{strategy},seed={s}", "70%").recompute_cost for s in (1, 1, 2)]
    assert costs[0] == costs[1] != costs[2]


def test_a_long_chain_is_sampled_and_says_so():
    result = result_of(chain_training(40_000), "dtr-online:max_overhead=10", "50%")
    assert result.status == "ok"
    assert "random sample" in result.note
