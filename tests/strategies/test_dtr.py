import pytest
from hypothesis import given
from hypothesis import strategies as st

import planner
from planner.strategies.recompute.dtr import DtrOptions, evict
from planner.strategies.recompute.floor import memory_floor
from planner.strategies.solving import make_request
from tests.support import corpus, plain_rules
from tests.support.training import residual_training


@given(st.integers(1, 12), st.integers(0, 1000), st.floats(0.45, 1.1))
def test_one_pass_follows_the_rule_exactly(layers, seed, share):
    trace = residual_training(layers, seed)
    threshold = int(trace.live_bytes * share)
    schedule = evict(make_request(trace), DtrOptions(evictee_minimum_size=0), threshold)
    assert schedule.tolist() == plain_rules.dtr(trace, threshold)


def test_path_counts_past_the_range_of_a_double_still_evict():
    trace = residual_training(2000)
    assert planner.solve(trace, "dtr", "50%").peak_bytes <= trace.live_bytes // 2


@pytest.mark.parametrize("name", corpus.files("dtr"))
def test_logs_fit_60_percent(name):
    trace = corpus.load(name)
    plan = planner.solve(trace, "dtr", "60%")
    assert plan.peak_bytes <= 0.6 * trace.live_bytes
    assert planner.verify(trace, plan).recompute_cost < 0.15 * trace.cost
    assert planner.replay(trace, plan).ok


def test_nothing_is_recomputed_when_everything_fits():
    trace = residual_training(20)
    assert len(planner.solve(trace, "dtr", "150%").schedule) == len(trace.ops)


def test_a_missed_budget_says_what_was_reached():
    [result] = planner.evaluate(residual_training(20), "dtr", budget="15%").traces[0].results
    assert result.status == "over-budget"
    assert result.reason.startswith("reached ")
    assert result.recomputed_ops > 0


def test_each_setting_has_an_effect():
    trace, base = residual_training(40), "dtr:eviction_threshold=200KiB"
    settings = ["", ",cost=bytes", ",recomp_memory_factor=0", ",recomp_time_factor=0"]
    settings += [",evictee_minimum_size=5000", ",eviction_threshold=300KiB"]
    schedules = {tuple(planner.solve(trace, base + setting).schedule) for setting in settings}
    assert len(schedules) == len(settings)


def test_it_says_when_the_minimum_size_exempts_everything():
    report = planner.evaluate(residual_training(20), "dtr:evictee_minimum_size=1MiB", "50%")
    assert "every tensor is below 1.00 MiB" in report.traces[0].results[0].note


def test_below_the_floor_it_reaches_as_far_as_at_the_floor():
    trace = residual_training(20)
    floor = memory_floor(make_request(trace)).bytes
    at, below = (planner.evaluate(trace, "dtr", size).traces[0]["dtr"] for size in (floor, 1))
    assert below.peak_bytes == at.peak_bytes < trace.live_bytes
