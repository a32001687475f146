import pytest
from hypothesis import given
from hypothesis import strategies as st

from planner.strategies.recompute.bound import recompute_bound
from planner.strategies.recompute.floor import memory_floor, scheduler_for
from planner.strategies.solving import make_request
from tests.support import corpus, generated, plain_recompute
from tests.support.recomputing import budgets_of, result_of, small_graph
from tests.support.traces import op, trace_of


def live(trace, budget=None):
    return make_request(trace, budget, budget_on="live")


def saved_through_a_view(**fields):
    sizes = {"a": 100, "wide": 100, "small": 0, "out": 0}
    return trace_of(
        [
            *({"id": name, "size": size} for name, size in sizes.items()),
            {"id": "v", "view_of": "a"},
        ],
        [
            op("make", "", "a", cost=1000, **fields),
            op("view", "a", "v", cost=10),
            op("widen", "", "wide"),
            op("shrink", "wide", "small"),
            op("use", "v small", "out"),
        ],
    )


@pytest.mark.parametrize(("budget", "bound"), [(200, 0), (150, 505), (100, 1010), (99, None)])
def test_a_worked_example(budget, bound):
    found = recompute_bound(live(saved_through_a_view(), budget))
    assert found == (None if bound is None else pytest.approx(bound, abs=6))


def test_a_run_once_output_raises_the_floor():
    request = live(saved_through_a_view(recomputable=False), 199)
    assert memory_floor(request) == (200, 2)
    assert recompute_bound(request) is None


def test_the_floor_holds_the_smaller_of_a_random_tensor_and_what_is_made_from_it():
    sizes = {"noise": 30, "a": 40, "wide": 100, "out": 0}
    trace = trace_of(
        [{"id": name, "size": size} for name, size in sizes.items()],
        [
            op("rand", "", "noise", recomputable=False),
            op("scale", "noise", "a"),
            op("widen", "", "wide"),
            op("use", "a", "out"),
        ],
    )
    assert memory_floor(live(trace)) == (130, 2)


@pytest.mark.parametrize("seed", range(20))
def test_it_is_never_above_the_true_optimum(seed):
    trace = small_graph(seed)
    for share in (70, 80, 90):
        budget = trace.live_bytes * share // 100
        best = plain_recompute.optimum(trace, budget)
        assert best is None or recompute_bound(live(trace, budget)) <= best


@given(generated.op_traces(), st.integers(50, 100), st.sampled_from(["arena", "live"]))
def test_no_plan_beats_it_whatever_the_views_and_updates(trace, share, budget_on):
    result = result_of(trace, "remat:effort=0.05", f"{share}%", budget_on)
    reached = result.live_bytes if budget_on == "live" else result.peak_bytes
    assert scheduler_for(live(trace)).recorded_loads().max() == trace.lower_bound_bytes(1)
    assert (
        recompute_bound(make_request(trace, reached, budget_on=budget_on)) <= result.recompute_cost
    )


@pytest.mark.parametrize("name", corpus.files("dtr"))
def test_it_is_at_least_the_published_bound(name):
    trace = corpus.load(name)
    for budget in budgets_of(name):
        bound = recompute_bound(live(trace, budget["budget_bytes"]))
        if budget["budget_bytes"] < memory_floor(live(trace)).bytes:
            assert bound is budget["best_online_cost"] is None
        else:
            assert bound >= budget["lower_bound_cost"] * (1 - 1e-6)
            assert budget["best_online_cost"] is None or bound <= budget["best_online_cost"]
