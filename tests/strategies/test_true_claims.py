"""What is called impossible or a bound must hold, and no valid plan may be thrown away."""

from dataclasses import replace
from random import Random

import pytest

import planner
from planner.core.columns import column
from planner.strategies.recompute.bound import recompute_bound
from planner.strategies.recompute.floor import memory_floor, operand_floor
from planner.strategies.solving import make_request
from tests.support import corpus, plain_recompute, reordering
from tests.support.plans import edited, lay_out
from tests.support.recomputing import result_of, small_graph
from tests.support.traces import op, trace_of
from tests.support.training import residual_training


@pytest.mark.parametrize("fixed", ["old", "new"])
def test_a_write_can_be_in_place_when_one_side_has_a_fixed_offset(fixed):
    buffers = {
        "old": {"id": "old", "size": 64},
        "new": {"id": "new", "size": 64, "overwrites": "old"},
    }
    buffers[fixed]["offset"] = 0
    trace = trace_of(list(buffers.values()), [op("f", "", "old"), op("g_", "old", "new")])
    shared = replace(
        edited(edited(lay_out_freely(trace), "offset", 0, 0), "offset", 1, 0), peak_bytes=64
    )
    assert planner.verify(trace, shared).peak_bytes == 64
    request = make_request(trace, 64)
    assert memory_floor(request).bytes == operand_floor(request).bytes == 64
    assert recompute_bound(request) == 0


def lay_out_freely(trace):
    free = replace(trace, buffers=replace(trace.buffers, offset=column([-1] * len(trace.buffers))))
    return replace(lay_out(free), trace=trace.digest)


def test_no_valid_plan_lies_below_the_floor_that_speaks_of_it():
    for trace, plan in reordering.valid_plans(range(600)):
        request, live = (
            make_request(trace, budget_on="live"),
            planner.verify(trace, plan).live_bytes,
        )
        assert live >= operand_floor(request).bytes
        assert live >= memory_floor(request).bytes or plan.version == 2


@pytest.mark.parametrize("seed", range(15))
def test_the_bound_holds_whatever_the_range_of_costs_and_sizes(seed):
    rng, trace = Random(seed), small_graph(seed)
    cost = [rng.choice([1, 3, 10**9, 10**10 + 1]) for _ in trace.ops.names]
    size = [each * rng.choice([1, 1, 10**9]) for each in trace.buffers.size.tolist()]
    trace = replace(
        trace,
        ops=replace(trace.ops, cost=column(cost)),
        buffers=replace(trace.buffers, size=column(size)),
    )
    for saving in (1, 5, 10**9):
        budget = max(trace.live_bytes - saving, 0)
        best = plain_recompute.optimum(trace, budget)
        assert best is None or recompute_bound(make_request(trace, budget)) <= best


def test_a_bound_that_is_cut_short_is_still_a_bound():
    trace = residual_training(2000)
    whole, short = (recompute_bound(make_request(trace, "30%", time_limit=t)) for t in (None, 1e-3))
    assert 0 <= short < whole


def test_the_impossible_message_names_the_operator_its_module_and_line():
    buffers = [{"id": name, "size": 100} for name in "ab"]
    trace = trace_of(buffers, [op("mm", "a", "b", module="model.head", line="train.py:41")])
    with pytest.raises(planner.BudgetError) as raised:
        planner.solve(trace, "remat", 199)
    assert "operator 0 ('mm' in 'model.head', from 'train.py:41')" in str(raised.value)
    assert "split" not in str(raised.value)
    assert planner.solve(trace, "remat", raised.value.least_bytes).peak_bytes == 200


def test_it_says_where_a_split_would_lower_the_floor():
    trace = planner.load(corpus.ROOT / "traces/gpt2-train.json")
    assert "--pass split" in result_of(trace, "checkpoint", "30%").reason


def test_a_rival_is_kept_when_the_search_makes_fixed_offsets_clash():
    """Repeating `a` is cheapest, but then it needs its fixed bytes while `late` has them."""
    buffers = [{"id": "a", "size": 10, "offset": 0}, {"id": "late", "size": 10, "offset": 0}]
    buffers += [{"id": name, "size": 100} for name in ("saved", "wide")]
    ops = [op("a", "", "a"), op("save", "a", "saved"), op("widen", "", "wide")]
    ops += [op("late", "", "late"), op("use", "saved late")]
    for strategy in ("remat", "joint:reorder=false"):
        result = result_of(trace_of(buffers, ops), strategy, 110, "arena")
        assert result.plan is not None, result.reason


def test_offsets_that_look_like_a_schedule_are_not_taken_for_one():
    trace = trace_of([{"id": n, "size": 8} for n in "ab"], [op("f", "", "a"), op("g", "a", "b")])
    result = result_of(trace, lambda trace: [0, 1])
    assert (result.status, "ambiguous" in result.reason) == ("invalid", True)
