"""Faults that other planners shipped. Those about snapshots, recomputation and allocator models
are tested beside that code."""

import pytest

import planner
from tests.support.traces import GiB, op, spans, trace_of


@pytest.mark.parametrize("name", ["first-fit", "greedy-size", "pack"])
def test_the_gap_below_the_first_live_block_is_used(name):
    plan = planner.solve(spans((4096, 0, 2), (3072, 1, 3), (2048, 2, 4)), name)
    assert plan.peak_bytes == 7168
    assert name == "pack" or plan.offset[2] == 0


@pytest.mark.parametrize("answer", [{"b0": 0}, [0], [0, 0]])
def test_a_planner_that_drops_a_buffer_does_not_win(answer):
    planner.strategy("stub")(lambda trace: answer)
    [report] = planner.evaluate(spans((512, 0, 1), (512, 0, 1)), ["stub", "pack"]).traces
    assert (report["stub"].status, report["stub"].peak_bytes) == ("invalid", None)
    assert (report.chosen, report.plan.peak_bytes) == ("pack", 1024)


@pytest.mark.parametrize("alignments", [(512, 1), (1, 512)])
def test_one_planner_does_not_alter_the_input_of_the_next(alignments):
    trace = spans((100, 0, 1), (100, 0, 1))
    peaks = {unit: planner.solve(trace, alignment=unit).peak_bytes for unit in alignments}
    assert peaks == {512: 1024, 1: 200}


@pytest.mark.parametrize("name", ["naive", "sharing", "first-fit", "pack"])
def test_offsets_have_64_bits(name, tmp_path):
    planner.save(spans(*[(3 * GiB, 0, 1)] * 3), tmp_path / "trace.json")
    trace = planner.load(tmp_path / "trace.json")
    planner.save(planner.solve(trace, name), tmp_path / "plan.json")
    plan = planner.load_plan(tmp_path / "plan.json")
    assert sorted(plan.offset) == [0, 3 * GiB, 6 * GiB]
    assert planner.verify(trace, plan).peak_bytes == 9_663_676_416
    assert planner.replay(trace, plan).ok


@pytest.mark.parametrize("name", ["sharing", "first-fit", "pack"])
def test_a_storage_lives_as_long_as_a_returned_view(name):
    buffers = [
        {"id": "a", "size": 1024},
        {"id": "view", "view_of": "a", "keep": True},
        {"id": "b", "size": 1024},
    ]
    trace = trace_of(buffers, [op("make", "", "a"), op("view", "a", "view"), op("make", "", "b")])
    plan = planner.solve(trace, name)
    assert plan.peak_bytes == 2048
    assert [placed[:3] for placed in plan.placements] == [("a", 0, 3), ("b", 2, 3)]
