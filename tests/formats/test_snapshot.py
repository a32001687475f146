import gzip
import json
import pickle
import pickletools

import numpy as np
import pytest

import planner
from planner.core.history import Action
from tests.support import cli, corpus
from tests.support.snapshots import BASE, entry, frames, freed, loaded, segment, snapshot, written
from tests.support.traces import MiB

HERE = frames(("/project/train.py", 7, "step"))


def mid_run():
    entries = [entry("alloc", 4 * MiB, 2 * MiB, frames=HERE), *freed(0, 4 * MiB)]
    return snapshot(entries, [segment(0, 20 * MiB, [(4 * MiB, 2 * MiB), (6 * MiB, MiB)])])


def lifetimes(trace):
    b = trace.buffers
    return list(zip(b.size.tolist(), b.start.tolist(), b.end.tolist(), strict=True))


@pytest.mark.parametrize("name", corpus.files("snapshots"))
def test_the_corpus_gives_its_figures(name):
    for device, expected in corpus.EXPECTED[name]["devices"].items():
        trace = corpus.load(name, device)
        assert expected == {
            "buffers": len(trace.buffers),
            "allocations": (trace.buffers.start > 0).sum(),
            "live_bytes": trace.live_bytes,
            "recorded_reserved_bytes": trace.recorded_reserved_bytes,
            "cold_start": not trace.source["partial"],
        }


@pytest.mark.parametrize("name", corpus.files("snapshots-odd"))
def test_an_unusable_history_gets_the_cause_and_how_to_record_one(name):
    causes = {"inc": "inconsistent", "no_": "no allocation history", "rin": "only one event"}
    with pytest.raises(planner.InputError, match="_record_memory_history") as caught:
        planner.load(corpus.path(name))
    assert causes[name.partition("/")[2][:3]] in str(caught.value).partition(": ")[2]


def test_blocks_from_before_a_mid_run_start_are_recovered(tmp_path):
    trace = planner.load(written(tmp_path, mid_run()))
    b = trace.buffers
    live = [b.size[(b.start <= time) & (time < b.end)].sum() / MiB for time in range(4)]
    assert live == [5, 7, 7, 3]
    assert (trace.live_bytes, trace.recorded_reserved_bytes) == (7 * MiB, 20 * MiB)
    assert (trace.alignment, trace.source["partial"]) == (512, True)
    assert "partial" in trace.notes[0]


def test_every_protocol_gives_the_same_trace_and_a_cut_off_copy_an_error(tmp_path):
    digests = {planner.load(written(tmp_path, mid_run(), n)).digest for n in (2, 3, 4, 5)}
    path = written(tmp_path, mid_run(), 5)
    whole = path.read_bytes()
    for other_form in gzip.compress(whole), json.dumps(mid_run()).encode():
        path.write_bytes(other_form)
        digests.add(planner.load(path).digest)
    assert len(digests) == 1
    for length in range(2, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(planner.InputError, match=r"snapshot.pickle: byte \d+: .* cut off"):
            planner.load(path)


def test_a_block_lasts_until_other_streams_are_done_with_it(tmp_path):
    entries = [entry("alloc", 0, 512), entry("free_requested", 0, 512), entry("alloc", 512, 512)]
    entries += [entry("free_completed", 0, 512), entry("free_requested", 512, 512)]
    waiting = segment(0, 2 * MiB, [(512, 512, {"state": "active_pending_free"})])
    trace = loaded(tmp_path, entries, [waiting])
    assert lifetimes(trace) == [(512, 1, 4), (512, 3, 6)]
    assert trace.history.allocations.free_requested.tolist() == [2, 5]


@pytest.mark.parametrize("half", ["free_requested", "free_completed", "free"])
def test_half_of_a_free_is_enough(tmp_path, half):
    entries = [entry("alloc", 0, 8), entry(half, 0, 8), entry("alloc", 0, 9), entry(half, 0, 9)]
    trace = loaded(tmp_path, [entry("segment_alloc", 0, 2 * MiB), *entries], [segment(0, 2 * MiB)])
    assert (lifetimes(trace), trace.notes) == ([(8, 2, 3), (9, 4, 5)], ())


def test_an_earlier_blocks_address_may_be_used_again(tmp_path):
    entries = [entry("free_completed", 0, 700), entry("alloc", 0, 512)]
    trace = loaded(tmp_path, entries, [segment(0, 2 * MiB, [(0, 512)])])
    assert lifetimes(trace) == [(700, 0, 1), (512, 2, 3)]


def test_the_starting_segments_come_from_undoing_the_history(tmp_path):
    entries = [
        entry("segment_free", 100 * MiB, 30 * MiB),
        entry("segment_unmap", 20 * MiB, 20 * MiB),
        entry("segment_map", 60 * MiB, 20 * MiB),
        entry("alloc", 60 * MiB, 5 * MiB),
    ]
    left = [segment(0, 20 * MiB), segment(40 * MiB, 40 * MiB, [(60 * MiB, 5 * MiB)])]
    trace = loaded(tmp_path, entries, [{**each, "is_expandable": True} for each in left])
    address, size, *_, expandable = trace.history.initial_segments
    assert ((address - BASE) // MiB).tolist() == [0, 100]
    assert ((size // MiB).tolist(), expandable.tolist()) == ([60, 30], [1, 0])
    assert trace.recorded_reserved_bytes == 90 * MiB


@pytest.mark.parametrize("here", [HERE, []], ids=["in Python", "in the backward pass"])
def test_a_release_is_forced_only_if_the_request_itself_made_it(tmp_path, here):
    def forced(release_frames):
        entries = [entry("segment_free", 0, 20 * MiB, frames=release_frames)]
        entries += [
            entry(action, 0, 30 * MiB, frames=here) for action in ("segment_alloc", "alloc")
        ]
        trace = loaded(tmp_path, entries, [segment(0, 30 * MiB, [(0, 30 * MiB)])])
        return trace.history.events.forced[0]

    assert (forced(here), forced(list(here))) == (1, 0)


def test_the_default_device_has_the_highest_peak(tmp_path):
    traces = [[entry("alloc", 0, size), *freed(0, size)] for size in (512, 0, 4096)]
    traces[0].append({"action": "oom", "size": 512})
    traces[1] = []
    path = written(tmp_path, {"segments": [], "device_traces": traces})
    trace = planner.load(path)
    assert (trace.device, trace.live_bytes) == ("cuda:2", 4096)
    assert "cuda:0 (512 B, ran out of memory)" in trace.notes[0]
    assert planner.load(path, "0").live_bytes == 512
    with pytest.raises(planner.InputError, match="no device 'cuda:1', only cuda:0, cuda:2"):
        planner.load(path, "cuda:1")


def test_a_small_contradiction_is_a_note_and_a_large_one_an_error(tmp_path):
    entries = [entry("alloc", 0, 16 * MiB), entry("alloc", 16 * MiB, 512)]
    trace = loaded(tmp_path, entries, [segment(0, 20 * MiB, [(0, 16 * MiB)])])
    assert "never frees 1 of the blocks" in trace.notes[-1]
    with pytest.raises(planner.InputError, match="never frees 2 of the blocks"):
        loaded(tmp_path, entries, [segment(0, 20 * MiB)])


def test_settings_in_force_are_added_to_the_last_string(tmp_path):
    stated = {
        "PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64",
        "max_split_size": 64 * MiB,
        "garbage_collection_threshold": 0.75,
        "expandable_segments": True,
    }
    trace = planner.load(written(tmp_path, {**mid_run(), "allocator_settings": stated}))
    assert trace.history.settings == (
        "max_split_size_mb:64,garbage_collection_threshold:0.75,expandable_segments:True"
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"size": -5}, "size -5 is negative"),
        ({"size": 2**64}, "size overflows"),
        ({"size": 2**60 - 1}, "the sum of sizes overflows"),
        ({"size": "big"}, "size is not a whole number"),
        ({"addr": None}, "addr is missing"),
        ({"action": 3}, "action is missing"),
        ({"frames": 3}, "frames is not a list"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, fields, cause):
    with pytest.raises(planner.InputError, match=rf"device_traces\[0\]\[1\]: {cause}"):
        loaded(tmp_path, [entry("alloc", 0, 512), entry("alloc", 512, 512) | fields])


@pytest.mark.parametrize("contents", [{"weights": [1.5]}, 7, "text"])
def test_another_pickle_is_not_a_snapshot(tmp_path, contents):
    with pytest.raises(planner.InputError, match="not a PyTorch memory snapshot"):
        planner.load(written(tmp_path, contents))


def eventful():
    pool = {"segment_pool_id": (0, 3), "stream": 77}
    entries = [
        entry("segment_free", 40 * MiB, 20 * MiB),
        entry("alloc", 0, 3 * MiB, stream=77, frames=HERE),
        entry("free_requested", 0, 3 * MiB),
        {"action": "oom", "size": 2**33, "stream": 0, "device_free": 99, "frames": HERE},
        entry("free_completed", 0, 3 * MiB),
    ]
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"}
    return snapshot(entries, [segment(0, 20 * MiB, **pool)], allocator_settings=settings)


def test_the_history_survives_conversion(tmp_path):
    path, converted = written(tmp_path, eventful()), tmp_path / "snapshot.json"
    assert cli.run("convert", path, converted).status == 0
    before, after = planner.load(path), planner.load(converted)
    assert (after.buffers.stream.tolist(), after.buffers.pool.tolist()) == ([77], [1])
    assert after.history.pool_ids == [(0, 0), (0, 3)]
    assert after.history.events.of(Action.oom).device_free.tolist() == [99]
    assert after.history.frames[0].file == "/project/train.py"
    assert after.history.settings == "max_split_size_mb:64"
    for table in ("allocations", "initial_segments", "events"):
        assert np.array_equal(getattr(before.history, table), getattr(after.history, table))
    explained = [cli.run("explain", each).stdout for each in (path, converted)]
    assert explained[0] == explained[1] != ""


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("finish", 2, r"buffers\[0\] is not within"),
        ("allocations", {"address": [1, 2]}, "2 values for 1 buffers"),
        ("allocations", {"address": [-1]}, r"allocations.address\[0\]: expected int >= 0"),
        ("allocations", {"address": [1], "stack": [1]}, "not a row of stacks"),
        ("allocations", {"address": [1], "block_size": [1]}, "below its buffer's size"),
        ("allocations", {"address": [1], "free_requested": [9]}, "outside its lifetime"),
        ("stacks", [[5]], "names a frame"),
        ("events", [{"time": 2, "action": "oom"}] * 2, r"events\[1\] is not later"),
        ("events", [{"time": 2, "action": "oom", "sise": 1}], "did you mean 'size'"),
        ("initial_segments", [{"address": 4, "size": 4}] * 2, "not above the one before"),
    ],
)
def test_a_faulty_history_is_refused(tmp_path, field, value, cause):
    path = tmp_path / "edited.json"
    planner.save(planner.load(written(tmp_path, eventful())), path)
    document = json.loads(path.read_text())
    document["history"][field] = value
    path.write_text(json.dumps(document))
    with pytest.raises(planner.InputError, match=cause):
        planner.load(path)


def test_values_that_span_two_chunks_are_read_whole(tmp_path):
    names = [f"{n}" * 50_000 for n in range(10)]
    entries = [
        entry("alloc", 512 * n, 2**40 + n, frames=frames((names[n], n, "f"))) for n in range(10)
    ]
    path = written(tmp_path, snapshot(entries))
    trace = planner.load(path)
    assert [frame.file for frame in trace.history.frames] == names
    assert trace.buffers.size.tolist() == [2**40 + n for n in range(10)]


@pytest.mark.parametrize("top", [0xFF00 << 48, 2**63, (0xFF00 << 48) - 2**64, -(2**63)])
def test_addresses_with_the_top_bit_set(tmp_path, top):
    contents = mid_run()
    expected = planner.load(written(tmp_path, contents))
    [only] = contents["segments"]
    for row in [*contents["device_traces"][0], only, *only["blocks"]]:
        row["addr" if "addr" in row else "address"] += top
    trace = planner.load(written(tmp_path, contents))
    assert (trace.digest, trace.history.reserved.tolist()) == (expected.digest, [20 * MiB])
    assert planner.explain(trace).reproduced == planner.explain(expected).reproduced


def test_a_list_that_is_pickled_in_one_batch(tmp_path):
    """As PyTorch's C++ pickler writes it. Entries that are no events keep the test short."""
    contents = mid_run()
    contents["device_traces"][0].append({"action": "snapshot"})
    data = pickle.dumps(contents, protocol=2)
    opcodes = list(pickletools.genops(data))
    end = max(at for opcode, _, at in opcodes if opcode.name == "APPENDS")
    (tmp_path / "long").write_bytes(data[:end] + pickle.DUP * 1_100_000 + data[end:])
    trace = planner.load(tmp_path / "long")
    assert (trace.history.finish, trace.live_bytes) == (1_100_005, 7 * MiB)
