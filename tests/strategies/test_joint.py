"""What `joint` promises on any trace. test_joint_quality.py has its measured figures."""

from collections import Counter
from random import Random

import pytest

import planner
from planner.strategies.recompute.floor import memory_floor, operand_floor
from planner.strategies.registry import choose
from planner.strategies.solving import attempt, make_request
from tests.support import plans, reordering
from tests.support.layered import layered_graph
from tests.support.traces import op, trace_of
from tests.support.training import residual_training


def sized(**sizes):
    return [{"id": name, "size": size} for name, size in sizes.items()]


def added_time(figures):
    return figures.recompute_cost + figures.stall_cost


def random_requests(seeds):
    for seed in seeds:
        rng = Random(seed)
        trace = reordering.program(seed, rng.choice([8, 14, 40]), weights=rng.choice([0, 4]))
        link = rng.choice([None, 10**9, 10**11])
        host_budget = rng.choice([None, None, 100, 1200]) if link else None
        budget_on = rng.choice(["arena", "live"])
        floor = operand_floor(make_request(trace, budget_on=budget_on), bool(link)).bytes
        budget = rng.randint(floor, max(floor, trace.lower_bound_bytes()))
        yield make_request(trace, budget, budget_on=budget_on, link=link, host_budget=host_budget)


def test_on_random_programs_its_plans_are_valid_and_never_worse_than_remat():
    seen = Counter()
    for request in random_requests(range(300)):
        joint, remat = (attempt(request, choose(f"{s}:effort=0.05")) for s in ("joint", "remat"))
        assert joint.status in ("ok", "over-budget"), joint.reason
        plan, figures = joint.answer.plan, joint.figures
        assert planner.replay(request.trace, plan, "host", full_size=True).ok
        assert figures.peak_bytes >= operand_floor(request, bool(plan.on_host)).bytes
        assert figures.host_bytes <= (request.host_budget or figures.host_bytes)
        assert request.link or not (plan.transfers or plan.on_host)
        assert plan.version == (3 if plan.on_host else 1 + bool(plan.transfers or plan.reordered))
        if remat.status == "ok":
            assert joint.status == "ok"
            assert added_time(figures) <= added_time(remat.figures)
        seen.update(
            reordered=plan.reordered, offloads=bool(plan.transfers), on_host=bool(plan.on_host)
        )
        seen.update(rescued=joint.status != remat.status)
    assert min(seen.values()) > 20, seen


@pytest.mark.parametrize("switches", ["", "reorder=false", "recompute=false", "host_sources=false"])
def test_its_plans_pass_the_rules_in_plain_python(switches):
    for request in random_requests(range(300, 360)):
        found = attempt(request, choose(f"joint:effort=0.05,{switches}"))
        assert not (found.answer.plan.reordered and switches == "reorder=false")
        assert not (found.answer.plan.on_host and switches == "host_sources=false")
        theirs = plans.second_opinion(request.trace, found.answer.plan)
        assert theirs == {name: getattr(found.figures, name) for name in theirs}


def two_branches():
    """Both wide tensors are made before either is reduced, and neither can be made again."""
    ops = [op("p", "", "p", recomputable=False), op("q", "", "q", recomputable=False)]
    ops += [op("a", "p", "a"), op("b", "q", "b"), op("c", "a b", "c")]
    return trace_of(sized(p=100, q=100, a=1, b=1, c=1), ops)


def test_reordering_goes_below_the_floor_of_the_recorded_order():
    trace = two_branches()
    plan = planner.solve(trace, "joint", 102)
    assert (plan.schedule.tolist(), plan.version) == ([0, 2, 1, 3, 4], 2)
    assert memory_floor(make_request(trace)).bytes == 201
    with pytest.raises(planner.BudgetError, match="in the recorded order without offloading"):
        planner.solve(trace, "remat", 102)
    with pytest.raises(planner.BudgetError, match="not found, but one may exist"):
        planner.solve(trace, "joint", 101)
    with pytest.raises(planner.BudgetError, match="proved impossible: every plan holds") as raised:
        planner.solve(trace, "joint", 100)
    assert raised.value.least_bytes == 102


def waits_for_its_use():
    """`a` is dear and long unused. At 1 GB/s a copy of it takes 100 ns."""
    ops = [op("make", "", "a", 1000), op("f", "a", "b", 100), op("widen", "b", "wide", 5)]
    ops += [op("shrink", "wide", "c", 5), op("g", "c", "d", 100), op("use", "a d", "out", 1)]
    return trace_of(sized(a=100, b=1, wide=100, c=1, d=1, out=1), ops)


@pytest.mark.parametrize(
    ("strategy", "options", "repeats", "stall"),
    [
        ("joint", {}, 1000, 0),
        ("joint", {"link": "1GB/s"}, 0, 0),
        ("joint", {"link": "1GB/s", "host_budget": 100}, 0, 0),
        ("joint", {"link": "1GB/s", "host_budget": 99}, 1000, 0),
        ("joint", {"link": "500MB/s"}, 0, 200),
        ("joint", {"link": "100MB/s"}, 1000, 0),
        ("joint:recompute=false", {"link": "100MB/s"}, 0, 1800),
        ("joint:offload=false", {"link": "1GB/s"}, 1000, 0),
        (None, {"link": 10**9}, 0, 0),
    ],
)
def test_it_takes_the_cheaper_of_a_repeat_and_a_stall(strategy, options, repeats, stall):
    trace = waits_for_its_use()
    figures = planner.verify(trace, planner.solve(trace, strategy, 110, **options))
    assert (figures.recompute_cost, figures.stall_cost) == (repeats, stall)


def test_a_view_is_made_again_on_the_fetched_copy():
    buffers = [*sized(a=100, b=1, wide=100, c=1, out=1), {"id": "v", "view_of": "a"}]
    ops = [op("make", "", "a", 1000), op("view", "a", "v", 3), op("f", "v", "b", 100)]
    ops += [op("widen", "b", "wide"), op("shrink", "wide", "c"), op("use", "v c", "out")]
    plan = planner.solve(trace_of(buffers, ops), "joint", 110, link="1TB/s")
    assert plan.schedule.tolist() == [0, 1, 2, 3, 4, 1, 5]
    assert [(t.buffer, t.to) for t in plan.transfers] == [("a", "host"), ("a", "device")]


def test_each_switch_turns_its_technique_off():
    trace = layered_graph(60)

    def plan(switches):
        request = make_request(trace, "70%", budget_on="live", link="2GB/s")
        return attempt(request, choose(f"joint:effort=0.1,{switches}")).answer.plan

    in_order, on_device = plan("reorder=false"), plan("offload=false")
    assert in_order.transfers and not in_order.reordered
    assert on_device.reordered and not on_device.transfers
    only_moves = plan("recompute=false")
    assert len(only_moves.schedule) == len(trace.ops)
    assert only_moves.version == 2
    as_remat = plan("reorder=false,offload=false")
    remat = planner.solve(trace, "remat:effort=0.1", "70%", budget_on="live")
    assert as_remat.placements == remat.placements


def test_with_nothing_to_offload_it_still_keeps_the_order_if_told_to():
    request = make_request(two_branches(), 102, link="1GB/s", host_budget=0)
    assert not attempt(request, choose("joint:reorder=false")).answer.plan.reordered


@pytest.mark.parametrize("host_budget", [0, 20_000, 100_000])
def test_it_keeps_to_the_host_budget_and_uses_it(host_budget):
    trace = residual_training(60)
    plan = planner.solve(trace, "joint:effort=0.1", "40%", link="50GB/s", host_budget=host_budget)
    assert 0.8 * host_budget <= planner.verify(trace, plan).host_bytes <= host_budget


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"link": "fast"}, "is not a link speed"),
        ({"link": "0GB/s"}, "is not a link speed"),
        ({"link": "100Gb/s"}, "seems to count bits"),
        ({"host_budget": "1GiB"}, "needs a link speed"),
    ],
)
def test_a_wrong_link_is_refused(options, message):
    with pytest.raises(planner.InputError, match=message):
        planner.solve(two_branches(), "joint", 300, **options)
