import pytest
from hypothesis import given, settings

import planner
from planner import explain
from tests.support import cli, corpus, generated
from tests.support.snapshots import (
    as_modelled,
    entry,
    frames,
    freed,
    loaded,
    segment,
    snapshot,
    written,
)
from tests.support.traces import MiB, op, spans, trace_of

TORCH = ("/env/lib/python3.12/site-packages/torch/nn/modules/linear.py", 125, "forward")
NATIVE = ("??", 0, "c10::cuda::CUDACachingAllocator::malloc")


def line(number):
    return frames(
        NATIVE, TORCH, ("/project/model.py", number, "forward"), ("/project/main.py", 1, "main")
    )


def fragmented(request=60 * MiB):
    """In one 100 MiB segment: 4 MiB less 100 bytes live, 30 free, 6 pending, 10 live, 50 free."""
    entries = [entry("segment_alloc", 0, 100 * MiB), entry("alloc", 0, 100 * MiB)]
    entries += [*freed(0, 100 * MiB), entry("alloc", 0, 4 * MiB - 100, frames=line(10))]
    for offset, size, number in (4, 30, 11), (34, 6, 12), (40, 10, 13):
        entries.append(entry("alloc", offset * MiB, size * MiB, frames=line(number)))
    entries += [*freed(4 * MiB, 30 * MiB), entry("free_requested", 34 * MiB, 6 * MiB)]
    entries.append({"action": "oom", "size": request, "device_free": MiB, "frames": line(14)})
    blocks = [
        (0, 4 * MiB),
        (34 * MiB, 6 * MiB, {"state": "active_awaiting_free"}),
        (40 * MiB, 10 * MiB),
    ]
    return snapshot(entries, [segment(0, 100 * MiB, blocks)])


def parts(shown):
    return shown.live_bytes, shown.rounding_bytes, shown.pending_bytes, shown.stranded_bytes


def test_an_oom_from_fragmentation(tmp_path):
    shown = explain(written(tmp_path, fragmented()))
    assert (shown.point, shown.time, shown.reserved_bytes) == ("oom", 12, 100 * MiB)
    assert parts(shown) == (14 * MiB - 100, 100, 6 * MiB, 80 * MiB)
    assert (shown.largest_free_block_bytes, shown.releasable_bytes) == (50 * MiB, 0)
    failed = shown.failed_request
    assert (failed.cause, failed.source) == ("fragmentation", "/project/model.py:14 (forward)")
    assert [(each.source, each.inside, each.live_bytes) for each in shown.holders] == [
        ("/project/model.py:13 (forward)", "torch/nn/modules/linear.py:125 (forward)", 10 * MiB),
        (
            "/project/model.py:10 (forward)",
            "torch/nn/modules/linear.py:125 (forward)",
            4 * MiB - 100,
        ),
    ]
    [pinned] = shown.pinned_segments
    assert (pinned.segment_bytes, pinned.blocks) == (100 * MiB, 3)
    assert shown.verdict.startswith("Fragmentation")
    by_settings, by_plan, by_recomputation = shown.remedies
    assert by_settings.fits
    assert by_settings.detail == "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    assert (by_plan.peak_bytes, by_plan.saving_bytes, by_plan.fits) == (100 * MiB, 60 * MiB, True)
    assert by_recomputation.saving_bytes is None


def test_an_oom_from_live_data(tmp_path):
    shown = explain(written(tmp_path, fragmented(request=82 * MiB)))
    assert shown.failed_request.cause == "live data"
    assert [remedy.fits for remedy in shown.remedies] == [False, False, None]
    assert "must hold less" in shown.verdict


def test_a_block_on_another_stream_is_no_use_to_a_failed_request(tmp_path):
    contents = fragmented()
    contents["device_traces"][0][-1]["stream"] = 5
    assert explain(written(tmp_path, contents)).failed_request.largest_usable_block_bytes == 0


@pytest.mark.parametrize(
    ("at", "time", "live"),
    [
        ("peak", 2, 100),
        ("reserved", 2, 100),
        ("start", 0, 0),
        ("end", 12, 14),
        (6, 6, 34),
        ("oom:1", 12, 14),
    ],
)
def test_a_chosen_point(tmp_path, at, time, live):
    shown = explain(written(tmp_path, fragmented()), at)
    assert (shown.time, round(shown.live_bytes / MiB)) == (time, live)


@pytest.mark.parametrize(
    ("at", "cause"), [("13", "0 to 12"), ("oom:2", "has 1 failed"), ("peek", "did you mean 'peak'")]
)
def test_a_point_that_is_not_there(tmp_path, at, cause):
    run = cli.run("explain", written(tmp_path, fragmented()), "--at", at)
    assert run.status == 2
    assert cause in run.stderr


@pytest.mark.parametrize(
    ("stack", "source"),
    [
        ([TORCH, ("C:\\env\\Lib\\site-packages\\hf\\gpt.py", 3, "f")], "hf/gpt.py:3 (f)"),
        ([("/tmp/torchinductor_me/ab/c.py", 9, "call"), ("<stdin>", 2, "f")], "<stdin>:2 (f)"),
        (
            [("/usr/lib/python3.12/copy.py", 9, "copy"), ("/me/torch/job.py", 2, "f")],
            "/me/torch/job.py:2 (f)",
        ),
        (
            [NATIVE, ("Functions.cpp", 0, "generated::MmBackward0::apply(")],
            "backward pass: MmBackward0",
        ),
        ([NATIVE], "(no Python frame)"),
    ],
)
def test_the_source_is_the_most_telling_frame(tmp_path, stack, source):
    trace = loaded(tmp_path, [entry("alloc", 0, 8, frames=frames(*stack)), *freed(0, 8)])
    assert explain(trace).holders[0].source == source


def iterating(tmp_path, leak, stack_of=lambda row: line(row % 3 + 1)):
    rows = []
    for start in range(0, 60, 6):
        rows += [(8 * MiB, start, start + 4), (leak, start + 1, 60), (MiB, start + 2, start + 3)]
    return explain(written(tmp_path, as_modelled(spans(*rows), stack_of=stack_of)))


def test_memory_that_grows_is_traced_to_its_line(tmp_path):
    shown = iterating(tmp_path, 3 * MiB)
    [grower] = shown.growth.sources
    assert (shown.growth.iterations, shown.growth.held_bytes_per_iteration) == (10, 3 * MiB)
    assert (grower.source, grower.bytes_per_iteration) == ("/project/model.py:2 (forward)", 3 * MiB)
    assert "model.py:2 (forward) keeps 3.00 MiB more each iteration" in shown.verdict


def test_growth_is_found_without_frames(tmp_path):
    growth = iterating(tmp_path, 3 * MiB, lambda row: []).growth
    assert (growth.iterations, growth.held_bytes_per_iteration) == (10, 3 * MiB)


def test_a_size_that_recurs_by_chance_does_not_mark_iterations():
    rows = [(512 if time % 10 == 0 else 1024 + time, time, 30) for time in range(30)]
    assert explain(spans(*rows)).growth is None


def test_a_loop_over_parameters_is_not_taken_for_iterations(tmp_path):
    step = ("/env/site-packages/torch/optim/optimizer.py", 1, "wrapper"), ("main.py", 1, "main")
    shown = iterating(tmp_path, 3 * MiB, lambda row: frames(("adam.py", row % 3 + 1, "f"), *step))
    assert shown.growth is None


def test_a_trace_with_operators_is_grouped_by_them_and_can_be_recomputed():
    layers = range(8)
    buffers = [{"id": "a0", "size": 12 * MiB, "kind": "input"}]
    buffers += [{"id": f"a{n + 1}", "size": 12 * MiB, "kind": "activation"} for n in layers]
    buffers += [{"id": f"g{n}", "size": 512} for n in layers]
    ops = [op("layer", f"a{n}", f"a{n + 1}") for n in layers]
    ops += [op("backward", f"a{n + 1}", f"g{n}") for n in reversed(layers)]
    trace = trace_of(buffers, ops)
    shown = explain(trace)
    assert (shown.modelled, shown.reproduced, shown.live_bytes) == (True, None, trace.live_bytes)
    first = shown.holders[0]
    assert (first.source, first.kind, first.blocks) == ("layer", "activation", 8)
    assert shown.remedies[2].saving_bytes >= 24 * MiB

    tight = explain(trace, capacity="70MiB")
    assert (tight.point, tight.time, tight.live_bytes) == ("oom", 4, 60 * MiB)
    assert [remedy.fits for remedy in tight.remedies] == [False, False, True]


@settings(max_examples=30)
@given(generated.traces())
def test_any_trace_is_explained_at_its_peak(trace):
    shown = explain(trace)
    assert (shown.live_bytes, sum(parts(shown))) == (trace.live_bytes, shown.reserved_bytes)
    assert min(parts(shown)) >= 0


def test_the_command_prints_the_same_as_text_and_as_json(tmp_path):
    contents = fragmented()
    contents["device_traces"][0][4]["frames"] = frames(
        ("/" + "deep/" * 30 + "\x1b[2J.py", 1, "f" * 99)
    )
    path = written(tmp_path, contents)
    text, as_json = cli.run("explain", path), cli.run("explain", path, "--json")
    assert (text.status, as_json.status) == (0, 0)
    assert text.stdout == f"{explain(path)}\n"
    assert as_json.json == explain(path).to_dict()
    assert "\x1b" not in text.stdout
    assert max(map(len, text.stdout.splitlines())) <= 80


@pytest.mark.parametrize("name", corpus.files("snapshots"))
def test_public_snapshots_are_explained(name):
    trace = corpus.load(name)
    shown = explain(trace, "peak")
    assert (shown.live_bytes, shown.reproduced) == (trace.live_bytes, True)
    assert sum(parts(shown)) == shown.reserved_bytes
    assert max(map(len, str(shown).splitlines())) <= 80
    assert not (shown.growth and shown.growth.sources)  # none of them leaks


def test_a_snapshot_without_a_history_still_shows_its_final_state(tmp_path):
    blocks = [(0, 4 * MiB, {"requested_size": 3 * MiB, "frames": line(5)})]
    path = written(
        tmp_path, snapshot([], [segment(0, 20 * MiB, blocks), segment(20 * MiB, 2 * MiB)])
    )
    run = cli.run("explain", path, "--json")
    assert (run.status, run.json["point"], run.json["remedies"]) == (0, "final state", [])
    assert "_record_memory_history" in run.stderr
    shown = explain(path)
    assert (parts(shown), shown.releasable_bytes) == ((3 * MiB, MiB, 0, 18 * MiB), 2 * MiB)
    assert shown.holders[0].source == "/project/model.py:5 (forward)"
    assert cli.run("tune", path).status == 2
    with pytest.raises(planner.InputError, match="no such file"):
        explain(tmp_path / "missing")
