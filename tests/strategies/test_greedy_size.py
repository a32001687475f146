import numpy as np
import pytest
from hypothesis import assume, given

import planner
from planner.core.errors import NotApplicableError
from tests.support import corpus, packing, problems
from tests.support.packing import box_lists, packed, trace_of_boxes
from tests.support.traces import spans


def offsets(trace):
    return packed(trace, "greedy-size").plan.offset.tolist()


def test_the_gap_below_the_first_live_buffer_is_used():
    assert offsets(spans((4096, 0, 2), (3072, 1, 3), (2048, 2, 4))) == [0, 4096, 0]


def test_one_byte_decides_which_is_larger():
    assert offsets(spans((2**40, 0, 1), (2**40 + 1, 0, 1))) == [2**40 + 1, 0]


@given(box_lists(30, ruled=True))
def test_it_follows_the_plain_rule(boxes):
    assume(not packing.fixed_offsets_clash(boxes))
    assert offsets(trace_of_boxes(boxes)) == packing.greedy_by_size(boxes)


@pytest.mark.parametrize("make", [problems.deep_step, problems.micro_batches, problems.scattered])
def test_it_follows_the_plain_rule_on_longer_traces(make):
    trace = make(1200)
    assert offsets(trace) == packing.greedy_by_size(packing.boxes_of(trace))


def test_it_declines_rather_than_stall():
    start = np.arange(4000)
    size = np.random.default_rng(0).integers(1, 2**20, len(start))
    trace = problems.from_columns(start, start + 2000, size)
    with pytest.raises(NotApplicableError, match="greedy-size:effort=N"):
        planner.solve(trace, "greedy-size:effort=0.002")
    assert planner.solve(trace, "greedy-size").peak_bytes >= trace.live_bytes


def test_it_agrees_with_a_peers_greedy_by_size():
    name = "lifetimes/Y_1.csv"
    trace, peer = corpus.load(name), corpus.EXPECTED[name]["best_peer"]
    assert peer["name"] == "greedy_by_size"
    assert packed(trace, "greedy-size").plan.peak_bytes == peer["peak_bytes"]
