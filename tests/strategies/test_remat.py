import time
from dataclasses import replace

import pytest

import planner
from planner.core.columns import constant
from planner.strategies.recompute.floor import memory_floor
from planner.strategies.solving import make_request
from tests.support import corpus, plain_recompute
from tests.support.recomputing import RECORDED, chain_training, result_of, small_graph
from tests.support.traces import op, trace_of
from tests.support.training import residual_training


def how_often_optimal(seeds):
    met = cases = 0
    for trace in map(small_graph, seeds):
        floor = memory_floor(make_request(trace)).bytes
        for budget in range(floor, trace.live_bytes, 2):
            best = plain_recompute.optimum(trace, budget)
            result = result_of(trace, "remat", budget)
            if result.status == "ok":
                assert best is not None and result.recompute_cost >= best
            cases += best is not None
            met += result.status == "ok" and result.recompute_cost == best
    print(f"remat met the optimum in {met} of {cases} cases")
    return met, cases


def test_it_meets_the_optimum_on_small_graphs():
    met, cases = how_often_optimal(range(40))
    assert met >= 0.98 * cases > 100


@pytest.mark.slow
def test_it_meets_the_optimum_on_many_small_graphs():
    met, cases = how_often_optimal(range(300))
    assert met >= 0.98 * cases > 800


@pytest.mark.parametrize("name", RECORDED)
@pytest.mark.parametrize(
    ("budget", "budget_on"), [(None, "arena"), ("40%", "arena"), ("80%", "live")]
)
def test_it_is_never_worse_than_dtr_or_checkpoint(name, budget, budget_on):
    strategies = ["remat:effort=0.05", "dtr", "checkpoint"]
    path = corpus.ROOT / "traces" / name
    [report] = planner.evaluate(path, strategies, budget, budget_on=budget_on, jobs=1).traces
    ours, *others = report.results
    limit = report.budget_bytes or ours.target_bytes

    def standing(result):
        counted = result.live_bytes if budget_on == "live" else result.peak_bytes
        return max(counted, limit), result.recompute_cost

    assert standing(ours) <= min(map(standing, others))
    assert planner.replay(report.trace, ours.plan, "host").ok


def test_views_and_in_place_writes_are_redone_in_order():
    buffers = [
        {"id": "a", "size": 100},
        {"id": "left", "view_of": "a"},
        {"id": "a2", "size": 100, "overwrites": "a"},
        {"id": "flat", "view_of": "a2"},
        {"id": "wide", "size": 100},
        {"id": "out", "size": 0},
    ]
    ops = [op("make", "", "a"), op("slice", "a", "left"), op("relu_", "a left", "a2")]
    ops += [op("view", "a2", "flat"), op("widen", "", "wide"), op("use", "flat", "out")]
    plan = planner.solve(trace_of(buffers, ops), "remat", 100)
    assert plan.schedule.tolist() == [0, 1, 2, 3, 4, 0, 1, 2, 3, 5]


def test_a_tensor_can_be_remade_just_before_its_weight_changes():
    sizes = {"w": 1, "a": 100, "wide": 100, "out": 0}
    ops = [op("make", "w", "a"), op("widen", "", "wide"), op("step", "w", updates=["w"])]
    trace = trace_of(
        [{"id": n, "size": s} for n, s in sizes.items()], [*ops, op("use", "a", "out")]
    )
    assert planner.solve(trace, "remat", 101).schedule.tolist() == [0, 1, 0, 2, 3]


def test_a_trace_without_costs_repeats_few_operators():
    timed = residual_training(30)
    untimed = replace(timed, ops=replace(timed.ops, cost=constant(0, len(timed.ops))))
    ours, theirs = (result_of(untimed, name, "60%") for name in ("remat", "checkpoint"))
    assert ours.status == "ok"
    assert ours.recomputed_ops < theirs.recomputed_ops


def test_effort_and_seed_decide_the_plan():
    trace = residual_training(100)
    texts = ["effort=0", "effort=0.1", "effort=0.1", "effort=0.1,seed=1"]
    none, some, again, other = (result_of(trace, f"remat:{text}", "12%") for text in texts)
    assert some.plan.placements == again.plan.placements != other.plan.placements
    assert some.recompute_cost < none.recompute_cost


def test_a_time_limit_stops_the_search():
    began = time.process_time()
    result = result_of(residual_training(200), "remat:effort=1e6", "12%", "arena", time_limit=0.3)
    assert result.plan is not None
    assert time.process_time() - began < 30  # without the limit it would take days


def test_a_chain_of_a_million_operators():
    result = result_of(chain_training(500_000), "remat:effort=0.01", "1%", "arena")
    assert result.status == "ok"
    assert result.recompute_overhead < 0.51
