import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import assume, given

import planner
from planner._native.cancel import cancelled_by
from planner.core.errors import InputError, NotApplicableError
from tests.support import corpus, packing, problems
from tests.support.packing import Box, box_lists, packed, trace_of_boxes
from tests.support.traces import GiB, KiB, op, spans, trace_of

# No more than 5 bytes are ever live, and yet it needs 6.
KNOT = [(0, 3, 2), (0, 4, 3), (3, 8, 1), (3, 5, 1), (4, 8, 2), (4, 6, 1), (6, 11, 2), (8, 11, 3)]


def knot(scale=1):
    return [Box(start, end, size * scale) for start, end, size in KNOT]


def stubborn():
    """Its bound is out of reach, and so is a proof of that."""
    return problems.jigsaw(1500, missing=0.03)


def assert_at_the_bound(trace):
    answer = packed(trace)
    assert (answer.plan.peak_bytes, answer.optimal) == (trace.lower_bound_bytes(), True)


@given(box_lists(6))
def test_small_problems_match_exhaustive_search(boxes):
    answer = packed(trace_of_boxes(boxes))
    assert (answer.plan.peak_bytes, answer.optimal) == (packing.smallest_arena(boxes), True)


@given(box_lists(6, ruled=True))
def test_so_do_those_with_fixed_offsets_and_alignments(boxes):
    assume(not packing.fixed_offsets_clash(boxes))
    answer = packed(trace_of_boxes(boxes))
    assert (answer.plan.peak_bytes, answer.optimal) == (packing.smallest_arena(boxes), True)


def brimful(rng, ruled):
    """Every step holds the same bytes, so that nearly any wrong move shows."""
    steps, full = rng.randint(3, 6) if ruled else rng.randint(6, 14), rng.randint(4, 8)
    boxes, load = [], [0] * steps
    for step in range(steps):
        while load[step] < full:
            end, size = min(step + rng.randint(1, 5), steps), rng.randint(1, full - load[step])
            boxes.append(Box(step, end, size, -1, rng.choice([1, 1, 1, 2, 3]) if ruled else 1))
            load[step:end] = [bytes_ + size for bytes_ in load[step:end]]
    if ruled and rng.random() < 0.5:
        boxes[-1] = boxes[-1]._replace(fixed=rng.randrange(3) * boxes[-1].alignment)
    return boxes


@pytest.mark.parametrize(("ruled", "draws"), [(False, 4000), (True, 200)])
def test_proofs_that_the_bound_is_out_of_reach_hold(ruled, draws):
    rng, proofs = random.Random(0), 0
    for boxes in (brimful(rng, ruled) for _ in range(draws)):
        trace = trace_of_boxes(boxes)
        answer = packed(trace)
        if answer.optimal and answer.plan.peak_bytes > trace.live_bytes:
            assert not packing.fits(boxes, answer.plan.peak_bytes - 1), boxes
            proofs += 1
    assert proofs >= 10


@pytest.mark.parametrize("scale", [1, 1000, 40 * GiB])
def test_an_arena_above_the_bound_is_proved_optimal(scale):
    trace = trace_of_boxes(knot(scale))
    answer = packed(trace)
    assert (trace.live_bytes, answer.plan.peak_bytes) == (5 * scale, 6 * scale)
    assert answer.optimal
    assert not packed(trace, "pack:effort=0").optimal


def test_a_proof_about_the_peak_holds_for_the_whole_trace():
    rest = [box._replace(size=1) for box in packing.boxes_of(problems.scattered(3000))]
    rest = [box._replace(start=box.start + 10, end=box.end + 12) for box in rest]
    answer = packed(trace_of_boxes(knot(1000) + rest))
    assert (answer.plan.peak_bytes, answer.optimal) == (6000, True)


def test_no_proof_rests_on_which_writes_are_in_place():
    """Written over `a`, `b` would need no bytes of its own."""
    buffers = [{"id": "a", "size": 8, "offset": 0}, {"id": "b", "size": 8, "overwrites": "a"}]
    answer = packed(trace_of(buffers, [op("f", "", "a"), op("g", "a", "b")]))
    assert answer.optimal == (answer.plan.peak_bytes == 8)


def test_repeated_steps_are_placed_above_whatever_spans_each():
    steps = [
        box._replace(start=box.start + 20 * step, end=box.end + 20 * step)
        for step in range(50)
        for box in knot()
    ]
    answer = packed(trace_of_boxes([*steps, Box(0, 1000, 7), Box(200, 400, 11)]))
    assert (answer.plan.peak_bytes, answer.optimal) == (7 + 11 + 6, True)


def test_so_are_steps_that_only_long_lived_buffers_hold_together():
    step = packing.boxes_of(problems.jigsaw(100, missing=0))
    steps = [
        box._replace(start=box.start + shift, end=box.end + shift)
        for shift in range(0, 300_000, 1000)
        for box in step
    ]
    state = [Box(100 * number, 299_100 + 100 * number, KiB) for number in range(1, 9)]
    assert_at_the_bound(trace_of_boxes(steps + state))


def test_nesting_of_any_depth_is_packed_exactly():
    start = np.arange(100_000)
    assert_at_the_bound(problems.from_columns(start, 200_000 - start, start % 97 + 1))


@pytest.mark.parametrize("seed", range(12))
def test_a_cut_up_arena_is_put_together_again(seed):
    trace = problems.jigsaw(150, seed, missing=[0, 0.05, 0.2][seed % 3])
    assert packed(trace).plan.peak_bytes <= 1024 * KiB


@pytest.mark.parametrize("make", [problems.deep_step, problems.micro_batches, problems.scattered])
def test_generated_traces_come_within_a_thousandth(make):
    trace = make(30_000)
    assert packed(trace).plan.peak_bytes <= 1.001 * trace.live_bytes


def test_many_equal_peaks():
    trace = problems.chained(problems.scattered(300), 40)
    assert packed(trace).plan.peak_bytes <= 1.001 * trace.live_bytes


@pytest.mark.parametrize("name", packing.TIGHT + packing.MODELS)
def test_published_problems_reach_the_bound_forwards_and_backwards(name):
    assert_at_the_bound(corpus.load(name))
    assert_at_the_bound(problems.mirrored(corpus.load(name)))


def test_the_problem_that_no_peer_solves():
    for trace in (corpus.load(packing.LOOSE), problems.mirrored(corpus.load(packing.LOOSE))):
        assert packed(trace).plan.peak_bytes < 1.02 * trace.live_bytes


@pytest.mark.parametrize("name", corpus.files("snapshots"))
def test_snapshots_reach_the_bound(name):
    for device in corpus.EXPECTED[name]["devices"]:
        assert_at_the_bound(corpus.load(name, device))


@pytest.mark.parametrize("name", corpus.files("dtr"))
def test_training_steps_reach_the_bound(name):
    assert_at_the_bound(corpus.load(name))


def test_the_order_of_rows_does_not_matter():
    arenas = {
        packed(problems.mirrored(stubborn(), seed), "pack:effort=0.1").plan.peak_bytes
        for seed in range(3)
    }
    assert len(arenas) == 1


def test_threads_do_not_change_the_plan():
    trace = stubborn()

    def offsets(_):
        return packed(trace, "pack:effort=0.2").plan.offset.tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(offsets, range(3))) == [offsets(0)] * 3


def test_effort_buys_a_smaller_arena():
    quick, thorough = (packed(stubborn(), f"pack:effort={effort}") for effort in (0, 1))
    assert thorough.plan.peak_bytes < quick.plan.peak_bytes
    assert not thorough.optimal


def test_it_stops_as_soon_as_the_arena_fits():
    trace = problems.jigsaw(150)
    quick = packed(trace, "pack:effort=0").plan.peak_bytes
    assert packed(trace, budget=quick).plan.peak_bytes == quick
    assert packed(trace).plan.peak_bytes <= packed(trace, budget=quick - 1).plan.peak_bytes < quick


def test_a_budget_below_the_bound_still_gets_the_smallest_arena():
    assert packed(trace_of_boxes(knot()), budget=1).plan.peak_bytes == 6


def test_a_time_limit_ends_a_search_that_would_take_days():
    assert not packed(stubborn(), "pack:effort=1000000", time_limit=0.05).optimal


def test_so_does_an_interruption():
    trace, stop = stubborn(), threading.Event()
    threading.Timer(0.1, stop.set).start()
    with cancelled_by(stop), pytest.raises(KeyboardInterrupt):
        planner.solve(trace, "pack:effort=1000000")


@pytest.mark.parametrize("effort", ["-1", "nan", "inf", "much"])
def test_an_unusable_effort_is_refused(effort):
    with pytest.raises(InputError, match="effort"):
        planner.solve(spans((1, 0, 1)), f"pack:effort={effort}")


@pytest.mark.parametrize("strategy", ["pack", "greedy-size"])
class TestRules:
    def test_empty_buffers_conflict_with_nothing(self, strategy):
        boxes = [Box(0, 2, 0), Box(0, 2, 8, 0), Box(0, 2, 0, 4), Box(0, 2, 0, 0, 64), Box(1, 2, 8)]
        assert packed(trace_of_boxes(boxes), strategy).plan.offset.tolist() == [0, 0, 4, 0, 8]
        assert packed(spans((0, 0, 1)), strategy).plan.peak_bytes == 0

    def test_the_space_under_a_fixed_buffer_is_used(self, strategy):
        boxes = [Box(0, 9, 10, 100), Box(0, 4, 60), Box(2, 9, 40), Box(4, 9, 60)]
        assert packed(trace_of_boxes(boxes), strategy).plan.peak_bytes == 110

    def test_a_buffers_alignment_combines_with_the_plans(self, strategy):
        boxes = [Box(0, 1, 16, 0), Box(0, 1, 1, -1, 6)]
        assert packed(trace_of_boxes(boxes), strategy, alignment=8).plan.offset.tolist() == [0, 24]

    @given(boxes=box_lists(12, ruled=True))
    def test_it_declines_exactly_when_fixed_offsets_clash(self, strategy, boxes):
        if packing.fixed_offsets_clash(boxes):
            with pytest.raises(NotApplicableError, match="fixed offsets contradict"):
                planner.solve(trace_of_boxes(boxes), strategy)
        else:
            offsets = packed(trace_of_boxes(boxes), strategy).plan.offset.tolist()
            for box, offset in zip(boxes, offsets, strict=True):
                assert box.fixed in (-1, offset) and offset % box.alignment == 0

    def test_a_clash_names_the_buffers_that_are_live(self, strategy):
        buffers = [
            {"id": "a", "size": 8, "offset": 0},
            {"id": "b", "size": 8, "offset": 0, "overwrites": "a"},
            {"id": "c", "size": 8, "offset": 7},
        ]
        ops = [op("f", "", "a"), op("g", "a", "b"), op("h", "b", "c")]
        reason = r"'b' at \[0, 8\) and 'c' at \[7, 15\) are both live at step 2"
        with pytest.raises(NotApplicableError, match=reason):
            planner.solve(trace_of(buffers, ops), strategy)


def test_a_layout_is_completed_around_the_part_of_it_that_is_fixed():
    trace = problems.jigsaw(120)
    plan, buffers = packed(trace).plan, trace.buffers
    fixed = np.where(np.arange(len(buffers)) % 8 == 0, plan.offset, -1)
    pinned = problems.from_columns(buffers.start, buffers.end, buffers.size, offset=fixed)
    assert packed(pinned).plan.peak_bytes == plan.peak_bytes
