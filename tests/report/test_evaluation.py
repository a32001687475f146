from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

import planner
from tests.support.traces import spans, tiny, trace_of
from tests.support.training import residual_training


def outcome(**how):
    traces = [tiny(), residual_training(10), spans((8, 0, 1))]
    report = planner.evaluate(traces, ["first-fit", "pack", "dtr"], "70%", **how)
    return [
        (result.strategy, result.status, result.plan and result.plan.placements)
        for trace in report.traces
        for result in trace.results
    ]


def test_threads_and_processes_give_the_same_report():
    with ProcessPoolExecutor(1, get_context("spawn")) as processes:
        assert outcome(jobs=1) == outcome(jobs=3) == outcome(executor=processes)


def test_a_dask_cluster_gives_the_same_report():
    distributed = pytest.importorskip("distributed")
    local = {"n_workers": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**local) as cluster, distributed.Client(cluster) as client:
        assert outcome(executor=client.get_executor()) == outcome(jobs=1)


def test_the_default_set_is_of_those_that_apply():
    fixed = trace_of([{"id": "a", "size": 1, "start": 0, "end": 1, "offset": 64}])
    with_ops, without, constrained = (
        {result.strategy for result in report.results}
        for report in planner.evaluate([tiny(), spans((8, 0, 1)), fixed]).traces
    )
    assert with_ops - without == {"dtr", "dtr-online", "remat", "joint"}
    assert without - constrained >= {"naive", "sharing", "first-fit"}


def test_a_strategy_that_was_asked_for_says_why_it_does_not_apply():
    [report] = planner.evaluate(spans((8, 0, 1)), "dtr").traces
    assert (report["dtr"].status, report.chosen, report.replay) == ("not-applicable", None, None)
    assert "no operators" in report["dtr"].reason


def test_an_allocator_model_is_never_chosen():
    trace = spans(*((2**21, step, step + 1) for step in range(20)))
    [report] = planner.evaluate(trace, ["cupy", "naive"]).traces
    assert report["cupy"].peak_bytes < report["naive"].peak_bytes
    assert report.chosen == "naive"


def test_a_budget_on_live_bytes_ignores_fragmentation():
    trace = spans((2, 0, 1), (4, 0, 3), (4, 1, 3))
    assert planner.solve(trace, "first-fit", 8, budget_on="live").peak_bytes == 10
    with pytest.raises(planner.BudgetError, match="reached 10 B, 2 B over the budget"):
        planner.solve(trace, "first-fit", 8)


def test_solve_recomputes_by_default_only_under_a_budget(tmp_path):
    planner.save(trace := residual_training(10), tmp_path / "t.json")
    assert planner.solve(tmp_path / "t.json").strategy == "pack"
    assert planner.solve(trace, budget=trace.live_bytes * 0.7).strategy == "remat"
    with pytest.raises(planner.InputError, match="alignment must be"):
        planner.solve(trace, alignment=2.5)
