"""`pack` beside omnimalloc, on the same problems in the same run."""

import pytest

from planner.core.lifetimes import Lifetimes
from planner.strategies.placement.pack import pack_schedule
from planner.strategies.solving import make_request
from tests.support import corpus, packing, problems

omnimalloc = pytest.importorskip("omnimalloc")

ROUNDS = 3  # each side is timed as the best of this many


def default_peer():
    omnimalloc.set_max_threads(1)
    return omnimalloc.allocators.OmniAllocator()


def searching_peer(seconds):
    """With fewer than eight threads it seldom aims at the lower bound."""
    omnimalloc.set_max_threads(8)
    return omnimalloc.allocators.SupermallocAllocator(timeout=seconds, num_threads=8)


def allocations_of(trace):
    blocks = Lifetimes(trace, trace.alignment).blocks
    rows = zip(blocks.size.tolist(), blocks.start.tolist(), blocks.end.tolist(), strict=True)
    return [omnimalloc.Allocation(number, *row) for number, row in enumerate(rows) if row[0]]


def race(gates, what, traces, peer, speed_up):
    requests, inputs = list(map(make_request, traces)), list(map(allocations_of, traces))
    answers, ours = gates.ours(lambda: list(map(pack_schedule, requests)), ROUNDS)
    layouts, theirs = gates.other(
        lambda: [omnimalloc.allocate(rows, peer) for rows in inputs], ROUNDS
    )

    bounds = [trace.lower_bound_bytes() for trace in traces]
    our_arenas = [answer.plan.peak_bytes for answer in answers]
    their_arenas = [max(row.offset + row.size for row in layout) for layout in layouts]
    for name, arenas, seconds in (("pack", our_arenas, ours), ("peer", their_arenas, theirs)):
        worst = max(arena / bound for arena, bound in zip(arenas, bounds, strict=True))
        gates.show(f"{what}, {name}: at worst {worst:.5f} of the bound, {seconds:.4f} s in all")
    ratios = [mine / other for mine, other in zip(our_arenas, their_arenas, strict=True)]
    gates.at_most(f"{what}, pack's arena over the peer's at worst", max(ratios), 1)
    gates.at_least(f"{what}, pack's speed-up over the peer", theirs / ours, speed_up)


def test_generated_training_steps(gates):
    buffers = gates.size(5000, 200)
    traces = [make(buffers) for make in (problems.deep_step, problems.micro_batches)]
    race(gates, "generated steps", traces, default_peer(), speed_up=20)


def test_generated_tight_problems(gates):
    traces = [problems.jigsaw(gates.size(200, 30), seed) for seed in range(6)]
    race(gates, "generated tight problems", traces, searching_peer(gates.size(1, 0.1)), speed_up=10)


def test_tight_problems(gates):
    traces = [corpus.load(name) for name in packing.TIGHT[: gates.size(None, 1)]]
    race(gates, "A to H but D", traces, searching_peer(gates.size(5, 0.1)), speed_up=10)


def test_the_loose_problem(gates):
    race(gates, "D", [corpus.load(packing.LOOSE)], searching_peer(gates.size(5, 0.1)), speed_up=3)


@pytest.mark.parametrize("name", ["G_1", "resnet50", "pangu_2.6B"])
def test_model_graphs(gates, name):
    trace = corpus.load(f"lifetimes/{gates.size(name, 'G_1')}.csv")
    race(gates, name, [trace], default_peer(), speed_up=2)


def test_snapshots(gates):
    names = [name for name in corpus.EXPECTED if name.startswith("snapshots/")]
    smallest = ["snapshots/liger_ce_cold.pickle"]
    traces = [corpus.load(name) for name in gates.size(names or smallest, smallest)]
    race(gates, "snapshots", traces, default_peer(), speed_up=20)
