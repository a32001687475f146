from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import planner
from planner import InputError, InvalidPlanError
from tests.support import generated, plans
from tests.support.plans import edited, lay_out
from tests.support.traces import op, spans, tiny, trace_of


def figures_or_none(trace, plan):
    try:
        figures = vars(planner.verify(trace, plan))
    except InvalidPlanError:
        return None
    return {name: figures[name] for name in ("peak_bytes", "live_bytes", "recompute_cost")}


@settings(max_examples=4 * settings().max_examples)
@given(generated.traces(), st.data())
def test_agrees_with_the_rules_in_plain_python(trace, data):
    plan = lay_out(trace, data.draw(plans.schedules(trace)))
    for candidate in [plan, *(data.draw(plans.nudged(plan)) for _ in range(6))]:
        figures = figures_or_none(trace, candidate)
        assert figures == plans.second_opinion(trace, candidate)
        if figures:
            assert planner.replay(trace, candidate, "host").ok


def test_figures_of_the_documented_example():
    trace = tiny()
    assert (trace.live_bytes, trace.lower_bound_bytes(), trace.cost) == (5632, 5632, 2302)
    assert lay_out(trace).placements == [
        ("x", 0, 4, 0),
        ("a", 0, 2, 1024),
        ("b", 1, 4, 1024),
        ("y", 3, 4, 5120),
    ]
    repeated = planner.verify(trace, lay_out(trace, [0, 1, 0, 1, 2, 3]))
    assert (repeated.recompute_cost, repeated.recomputed_ops) == (1600, 2)


@pytest.mark.parametrize(
    ("column", "row", "value", "message"),
    [
        ("offset", 3, 5119, "'y' overlaps 'b' at step 3 (operator 3, 'linear')"),
        ("offset", 2, 1025, "'b' overlaps 'a' at step 1 (operator 1, 'relu_')"),
        ("offset", 3, 5121, "'y', placed at step 3 (operator 3, 'linear'), ends past the arena"),
        ("offset", 0, -1, "'x', placed at step 0 (operator 0, 'conv'), lies below the arena"),
        ("offset", 0, 2**63 - 1, "ends past the arena"),
        ("end", 2, 3, "step 3 (operator 3, 'linear') reads 'flat', which is not in memory"),
        ("end", 0, 2, "'x' must be held at step 2"),
        ("start", 1, 1, "'a' needs one placement for each run"),
        ("buffer", 1, 3, "'flat' is placed at step 0"),
        ("schedule", 1, 2, "step 1 (operator 2, 'view') runs before an earlier operator"),
        ("schedule", 1, 9, "step 1 names an operator that the trace lacks"),
    ],
)
def test_a_fault_names_its_buffers_and_step(column, row, value, message):
    trace = tiny()
    with pytest.raises(InvalidPlanError) as raised:
        planner.verify(trace, edited(lay_out(trace), column, row, value))
    assert message in str(raised.value)


def test_fixed_offsets_and_own_alignment_are_enforced():
    trace = trace_of(
        [
            {"id": "a", "size": 3, "start": 0, "end": 1, "offset": 0},
            {"id": "b", "size": 3, "start": 0, "end": 1, "alignment": 4},
        ]
    )
    plan = replace(lay_out(trace), peak_bytes=100)
    with pytest.raises(InvalidPlanError, match=r"'b'.* is not aligned"):
        planner.verify(trace, plan)
    plan = edited(plan, "offset", 1, 4)
    assert planner.verify(trace, plan).live_bytes == 6
    with pytest.raises(InvalidPlanError, match=r"'a'.* is not at its fixed offset"):
        planner.verify(trace, edited(plan, "offset", 0, 1))


def test_external_buffers_count_but_are_not_placed():
    buffers = [{"id": "w", "size": 10, "external": True}, {"id": "y", "size": 1}]
    trace = trace_of(buffers, [op("f", "w", "y")], alignment=8)
    plan = planner.solve(trace)
    assert (plan.peak_bytes, plan.placements) == (24, [("y", 0, 1, 0)])
    assert (trace.live_bytes, planner.verify(trace, plan).live_bytes) == (11, 11)


def test_a_plan_for_another_trace_is_refused():
    plan = planner.solve(spans((8, 0, 1)))
    for check in (planner.verify, planner.replay):
        with pytest.raises(InputError, match="another trace"):
            check(spans((8, 0, 2)), plan)
