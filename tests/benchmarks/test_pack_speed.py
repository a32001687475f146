"""The packers against plain Python, and their growth with size."""

import pytest

import planner
from planner.strategies.registry import choose
from planner.strategies.solving import make_request
from tests.support import corpus, packing, problems
from tests.support.processes import measured_python

SHAPES = [problems.deep_step, problems.micro_batches]


def planning(trace, strategy):
    request, choice = make_request(trace), choose(strategy)
    _ = trace.digest
    return lambda: choice.strategy.run(request, choice.options).plan


@pytest.mark.parametrize(
    ("strategy", "rule"), [("pack", packing.skyline), ("greedy-size", packing.greedy_by_size)]
)
def test_against_plain_python(gates, strategy, rule):
    trace = problems.micro_batches(gates.size(10_000, 300))
    boxes = packing.boxes_of(trace)
    plan, ours = gates.ours(planning(trace, strategy), rounds=3)
    offsets, plain = gates.other(lambda: rule(boxes), rounds=3)
    assert plan.peak_bytes <= packing.arena_of(boxes, offsets)
    gates.at_least(f"{strategy}, speed-up over plain Python on 10,000 buffers", plain / ours, 30)


@pytest.mark.parametrize("make", SHAPES)
@pytest.mark.parametrize("strategy", ["pack", "greedy-size"])
def test_growth(gates, strategy, make):
    trace = make(gates.size(1_000_000, 2000))
    plan, large = gates.ours(planning(trace, strategy), rounds=2)
    _, small = gates.other(planning(make(gates.size(100_000, 200)), strategy), rounds=2)
    what, ratio = f"{strategy}, {trace.name}", plan.peak_bytes / trace.live_bytes
    gates.show(f"{what}, a million buffers: {ratio:.5f} of the bound, {large:.2f} s")
    gates.at_most(f"{what}, growth from 100,000 buffers to a million", large / small, 15)
    assert strategy != "pack" or ratio <= 1.001


def test_the_largest_published_problem(gates):
    """It has too many overlapping pairs for the peer, so greedy-size is the yardstick."""
    trace = corpus.load("lifetimes/Y_1.csv")
    plan, ours = gates.ours(planning(trace, "pack"))
    _, greedy = gates.other(planning(trace, "greedy-size"), rounds=5)
    gates.show(f"Y_1, pack: {plan.peak_bytes / trace.live_bytes:.5f} of the bound, {ours:.3f} s")
    gates.at_least("Y_1, pack's speed-up over greedy-size", greedy / ours, 1)


def test_more_effort(gates):
    trace = corpus.load(packing.LOOSE)
    plan, seconds = gates.ours(planning(trace, f"pack:effort={gates.size(10, 0.01)}"), rounds=1)
    ratio = plan.peak_bytes / trace.live_bytes
    gates.at_most(f"D, pack:effort=10, in {seconds:.2f} s, arena over the bound", ratio, 1.05)


PACKING = """
import sys
from planner.strategies.placement.pack import pack_schedule
from planner.strategies.solving import make_request
from tests.support import problems

pack_schedule(make_request(getattr(problems, sys.argv[1])(int(sys.argv[2]))))
"""


@pytest.mark.parametrize("make", SHAPES)
def test_memory(gates, make):
    arguments = ["-c", PACKING, make.__name__, gates.size(1_000_000, 2000)]
    (_, memory), _ = gates.ours(lambda: measured_python(*arguments), rounds=1)
    what = f"pack, {make.__name__}, MB for a whole process with a million buffers"
    gates.at_most(what, memory / 1e6, 300)


def test_memory_from_a_file(gates, tmp_path):
    path = tmp_path / "trace.json"
    planner.save(problems.deep_step(gates.size(1_000_000, 2000)), path)
    code = "import planner, sys; planner.solve(planner.load(sys.argv[1]), 'pack')"
    (_, memory), _ = gates.ours(lambda: measured_python("-c", code, path), rounds=1)
    gates.at_most("pack, MB to load, plan and verify a million buffers of JSON", memory / 1e6, 300)
