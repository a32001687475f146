"""`joint` with weights and optimizer state on the host, and with more or less freedom."""

from dataclasses import replace
from itertools import product

import pytest

import planner
from planner.core.tables import KINDS
from planner.strategies.recompute.floor import operand_floor
from planner.strategies.registry import choose
from planner.strategies.solving import attempt, make_request
from tests.strategies.test_joint import added_time, random_requests
from tests.support import cli, plans
from tests.support.corpus import ROOT
from tests.support.traces import op, trace_of
from tests.support.training import training_with_weights

SWITCHES = ("reorder", "recompute", "offload", "host_sources")


def bytes_of(trace, kind):
    return int(trace.buffers.size[trace.buffers.kind == KINDS.index(kind)].sum())


def test_a_model_trains_in_a_fraction_of_its_weights_at_the_speed_of_the_link():
    trace = training_with_weights(60)
    weights, state = bytes_of(trace, "parameter"), bytes_of(trace, "optimizer-state")
    plan = planner.solve(trace, "joint:effort=0.2", weights // 2, link="1GB/s")
    figures = planner.verify(trace, plan)
    assert trace.cost + added_time(figures) <= 1.1 * (2 * weights + state)
    assert figures.host_bytes > weights // 2 + state
    assert planner.replay(trace, plan, "host", full_size=True).ok
    assert plans.second_opinion(trace, plan)["stall_cost"] == figures.stall_cost
    first_runs = [trace.ops.names[at] for at in dict.fromkeys(plan.schedule.tolist())]
    assert first_runs[-6:] == ["weight_backward", "input_backward", "update"] * 2


def test_a_fast_link_hides_all_but_the_first_fetch_and_the_last_send():
    trace = training_with_weights(60)
    plan = planner.solve(trace, "joint:effort=0.2", "30%", link="100GB/s")
    assert plan.on_host and added_time(planner.verify(trace, plan)) < 0.005 * trace.cost


@pytest.mark.parametrize("strategy", ["joint:host_sources=false", "joint:offload=false"])
def test_without_its_switch_the_sources_stay(strategy):
    trace = training_with_weights(6)
    assert planner.solve(trace, "joint", "40%", link="1GB/s").on_host
    with pytest.raises(planner.BudgetError, match="not found, but one may exist"):
        planner.solve(trace, strategy, "40%", link="1GB/s")
    assert not planner.solve(trace, strategy, "85%", link="1GB/s").on_host


def test_what_a_proof_of_impossibility_covers():
    trace = training_with_weights(6)
    with pytest.raises(planner.BudgetError, match="unless sources live on the host; -s joint"):
        planner.solve(trace, "joint", "40%")
    with pytest.raises(planner.BudgetError, match=r"proved impossible: every plan holds [^,]*\)$"):
        planner.solve(trace, "joint", "40%", link="1GB/s", host_budget=1000)
    floor = operand_floor(make_request(trace), host_sources=True).bytes
    with pytest.raises(planner.BudgetError, match=r"proved impossible: every plan holds [^,]*\)$"):
        planner.solve(trace, "joint", floor - 1, link="1GB/s")
    assert planner.solve(trace, "joint", floor, link="1GB/s").peak_bytes == floor


@pytest.mark.parametrize("spare", [1.15, 1.5])
def test_it_keeps_to_a_host_budget_that_cannot_take_all_the_sources(spare):
    trace = training_with_weights(40)
    sources = bytes_of(trace, "parameter") + bytes_of(trace, "optimizer-state")
    room = int(spare * 0.6 * sources)
    plan = planner.solve(trace, "joint:effort=0.1", sources // 2, link="5GB/s", host_budget=room)
    assert sources // 2 < planner.verify(trace, plan).host_bytes <= room


def test_a_workspace_that_no_operator_lists_stays_on_the_device():
    buffers = [{"id": kind, "size": 100, "kind": kind} for kind in ("workspace", "parameter")]
    trace = trace_of([*buffers, {"id": "y", "size": 8}], [op("f", "", "y")])
    assert planner.solve(trace, "joint", 108, link="1GB/s").on_host == ("parameter",)
    with pytest.raises(planner.BudgetError):
        planner.solve(trace, "joint", 107, link="1GB/s")


def test_a_view_that_outlives_an_update_holds_its_weight():
    """It cannot be made again, since its operator would then read a changed weight."""
    buffers = [{"id": "w", "size": 100}, {"id": "v", "view_of": "w"}, {"id": "big", "size": 100}]
    ops = [
        op("view", "w", "v"),
        op("step", "w", "", updates=["w"]),
        op("f", "", "big"),
        op("g", "v", ""),
    ]
    trace = trace_of(buffers, ops)
    with pytest.raises(planner.BudgetError):
        planner.solve(trace, "joint:reorder=false", 199, link="1GB/s")
    late = trace_of(buffers, [ops[1], ops[0], *ops[2:]])
    assert planner.solve(late, "joint:reorder=false", 100, link="1GB/s").schedule.tolist() == [
        0,
        1,
        2,
        1,
        3,
    ]


def standing(request, strategy):
    found = attempt(request, choose(strategy))
    assert found.status in ("ok", "over-budget"), found.reason
    if found.status == "ok":
        return 0, added_time(found.figures)
    return 1, found.figures.live_bytes if request.budget_on == "live" else found.figures.peak_bytes


def test_no_switch_and_no_link_makes_a_plan_worse():
    gains = 0
    for request in random_requests(range(1000, 1080)):
        standings = {}
        for values in product([True, False], repeat=len(SWITCHES)):
            switches = ",".join(
                f"{name}={str(on).lower()}" for name, on in zip(SWITCHES, values, strict=True)
            )
            standings[values] = standing(request, f"joint:effort=0.02,{switches}")
        for more, less in product(standings, repeat=2):
            if all(map(bool.__ge__, more, less)):
                assert standings[more] <= standings[less]
        unlinked = standing(replace(request, link=None, host_budget=None), "joint:effort=0.02")
        assert unlinked == standings[True, True, False, True]
        gains += standings[True, True, True, True] < standings[True, True, True, False]
    assert gains > 10


@pytest.mark.parametrize(
    ("name", "budget", "link"), [("vgg-a", "78%", "12GB/s"), ("alexnet", "80%", "25GB/s")]
)
def test_a_link_does_not_hurt_where_reordering_is_what_helps(name, budget, link):
    request = make_request(planner.load(ROOT / f"traces/{name}-train.json"), budget, link=link)
    without = standing(replace(request, link=None), "joint:effort=0.1")
    assert standing(request, "joint:effort=0.1") <= without


def test_a_few_large_storages_do_not_make_a_larger_budget_dearer():
    trace = planner.load(ROOT / "traces/alexnet-train.json")
    requests = [make_request(trace, f"{share}%", link="12GB/s") for share in (58, 62, 66, 70)]
    standings = [standing(request, "joint") for request in requests]
    assert standings == sorted(standings, reverse=True)


def test_llama_trains_in_15_percent_of_its_peak():
    path = ROOT / "traces/llama-train.json"
    trace = planner.load(path)
    run = cli.run(
        "compare",
        path,
        "--pass",
        "split",
        "-s",
        "joint",
        "--link",
        "25GB/s",
        "--budget",
        "15%",
        "--json",
    )
    [report] = run.json["traces"]
    assert (run.status, report["chosen"], report["replay"]["ok"]) == (0, "joint", True)
    streaming = (2 * bytes_of(trace, "parameter") + bytes_of(trace, "optimizer-state")) / 25
    assert (1 + report["results"][0]["overhead"]) * trace.cost <= 1.25 * streaming
