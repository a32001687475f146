"""What holds for every strategy, present and future."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import planner
from planner.strategies.registry import strategies
from tests.support import generated, plans
from tests.support.traces import trace_of

PLANNERS = {name: found for name, found in strategies().items() if found.role != "allocator"}


def quick(name):
    return f"{name}:effort=0.02" if "effort=" in PLANNERS[name].options.describe() else name


@pytest.mark.parametrize("name", PLANNERS)
@given(data=st.data(), share=st.integers(30, 110), budget_on=st.sampled_from(["arena", "live"]))
def test_the_plan_passes_the_verifier_and_replay(name, data, share, budget_on):
    recomputes = PLANNERS[name].role == "recompute"
    trace = data.draw(generated.op_traces() if recomputes else generated.traces())
    report = planner.evaluate(trace, quick(name), f"{share}%", budget_on=budget_on, replay="off")
    [summary] = report.traces
    [result] = summary.results
    if recomputes and result.status == "no-plan":
        return
    assert result.status in ("ok", "over-budget"), result.reason
    counted = result.live_bytes if budget_on == "live" else result.peak_bytes
    assert (counted <= summary.budget_bytes) == (result.status == "ok")
    if not (result.recomputed_ops or result.plan.reordered):
        assert result.peak_bytes >= summary.lower_bound_bytes
    assert planner.replay(trace, result.plan, "host").ok


@settings(max_examples=settings().max_examples // 4)
@given(generated.traces())
def test_plans_are_repeatable_and_pass_a_second_opinion(trace):
    first, second = (
        planner.evaluate(trace, map(quick, PLANNERS), "70%", replay="off", jobs=jobs).traces[0]
        for jobs in (1, 2)
    )
    for one, other in zip(first.results, second.results, strict=True):
        assert one.status == other.status
        if one.plan:
            assert one.plan.placements == other.plan.placements
            assert plans.second_opinion(trace, one.plan)["recompute_cost"] == one.recompute_cost


@pytest.mark.parametrize("name", [n for n, s in PLANNERS.items() if s.role == "placement"])
def test_streams_can_be_kept_apart(name):
    buffers = [
        {"id": f"b{i}", "size": 8, "start": i, "end": i + 1, "stream": i % 2} for i in range(4)
    ]
    offsets = planner.solve(trace_of(buffers), name, separate_streams=True).offset.tolist()
    assert set(offsets[::2]).isdisjoint(offsets[1::2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("firstfit", "did you mean 'first-fit'?"),
        ("pack:efort=2", "did you mean 'effort'?"),
        ("pack:effort", "effort=VALUE"),
        ("pack:effort=lots", "effort=lots: expected float"),
        ("pack:effort=-1", "effort=-1: expected float >= 0"),
        ("dtr:cost=byte", "did you mean 'bytes'?"),
        ("dtr:eviction_threshold=1,5GiB", "unknown option '5GiB'"),
        ("naive:fast=1", "there are none"),
    ],
)
def test_a_slip_gets_a_suggestion(text, message):
    with pytest.raises(planner.InputError) as raised:
        planner.solve(trace_of([]), text)
    assert message in str(raised.value)
