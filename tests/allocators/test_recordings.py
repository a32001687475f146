"""The PyTorch model against recordings."""

import pickle

import pytest

import planner
from planner.allocators.torch_model import TorchModel
from tests.support import corpus
from tests.support.snapshots import (
    as_modelled,
    entry,
    frames,
    freed,
    loaded,
    segment,
    training_run,
    written,
)
from tests.support.traces import MiB


def result(trace, strategy="torch", **options):
    return planner.evaluate([trace], [strategy], replay="off", **options).traces[0][strategy]


@pytest.mark.parametrize("name", corpus.files("snapshots"))
def test_it_gives_the_peak_and_every_address_of_public_snapshots(name):
    for device, expected in corpus.EXPECTED[name]["devices"].items():
        trace = corpus.load(name, device)
        shown = result(trace)
        assert (shown.peak_bytes, shown.reproduced) == (expected["recorded_reserved_bytes"], True)
        assert TorchModel(trace).reproduction.addresses_matched == expected["allocations"]


@pytest.mark.parametrize("name", ["cs336_empty_cache_train", "qwen3_multigpu_expandable_oom"])
def test_it_does_so_wherever_a_ring_buffer_cuts_the_history(tmp_path, name):
    contents = pickle.loads(corpus.path(f"snapshots/{name}.pickle").read_bytes())
    for _ in range(3):
        contents["device_traces"] = [each[len(each) // 3 :] for each in contents["device_traces"]]
        assert result(planner.load(written(tmp_path, contents))).reproduced


def test_it_predicts_and_so_notices_a_recording_that_breaks_the_rules(tmp_path):
    def recording(size, offset):
        entries = [entry("segment_alloc", 0, size), entry("alloc", offset, 4 * MiB)]
        return loaded(tmp_path, entries, [segment(0, size, [(offset, 4 * MiB)])])

    assert result(recording(20 * MiB, 0)).reproduced
    misplaced, oversized = result(recording(20 * MiB, 8 * MiB)), result(recording(40 * MiB, 0))
    assert (misplaced.reproduced, oversized.reproduced) == (False, False)
    assert "matches only 0 of 1 addresses" in misplaced.note
    assert oversized.peak_bytes == 20 * MiB
    assert "20.00 MiB below the recorded peak" in oversized.note


@pytest.mark.parametrize("ties", ["address", "creation"])
def test_the_tie_order_is_found_from_the_recording(tmp_path, ties):
    trace = planner.load(written(tmp_path, as_modelled(training_run(1500), ties=ties)))
    assert (TorchModel(trace).ties, result(trace).reproduced) == (ties, True)
    other = {"address": "creation", "creation": "address"}[ties]
    assert not result(trace, f"torch:ties={other}").reproduced


def test_the_ages_of_the_starting_segments_are_learned_from_their_ties(tmp_path):
    oldest_first = [12 * MiB * n for n in (2, 4, 0, 3, 1)]
    entries = [entry("alloc", offset, 12 * MiB) for offset in oldest_first]
    entries += [each for offset in oldest_first for each in freed(offset, 12 * MiB)]
    segments = [segment(offset, 12 * MiB) for offset in sorted(oldest_first)]
    assert result(loaded(tmp_path, entries * 2, segments)).reproduced
    # No one order of ages explains both of these rounds.
    assert not result(loaded(tmp_path, entries + entries[4::-1] + entries[5:], segments)).reproduced


def test_an_earlier_block_may_have_kept_a_remainder(tmp_path):
    entries = [entry("alloc", 6 * MiB, 4 * MiB), *freed(0, 5 * MiB + 512)]
    trace = loaded(tmp_path, entries, [segment(0, 20 * MiB, [(6 * MiB, 4 * MiB)])])
    assert result(trace).reproduced


def test_a_what_if_on_a_mid_run_recording_states_its_assumption(tmp_path):
    blocks = [(0, 4 * MiB), (4 * MiB, 4 * MiB)]
    trace = loaded(
        tmp_path,
        [entry("alloc", *blocks[1]), *freed(*blocks[1])],
        [segment(0, 90 * MiB, blocks[:1])],
    )
    assert (result(trace).peak_bytes, result(trace).note) == (90 * MiB, None)
    what_if = result(trace, "torch:expandable_segments:True")
    assert what_if.peak_bytes == 20 * MiB
    assert "assumes that the 1 earlier blocks" in what_if.note
    assert "do not fit" in result(trace, capacity="80MiB").reason


@pytest.mark.parametrize(("by_the_request", "peak"), [(False, 40), (True, 70)])
def test_a_what_if_keeps_calls_to_empty_cache_but_not_forced_releases(
    tmp_path, by_the_request, peak
):
    here, there = frames(("train.py", 1, "step")), frames(("train.py", 2, "step"))
    entries = [
        entry("segment_alloc", 0, 30 * MiB),
        entry("alloc", 0, 30 * MiB),
        *freed(0, 30 * MiB),
    ]
    entries.append(entry("segment_free", 0, 30 * MiB, frames=here if by_the_request else there))
    entries += [entry(action, 0, 40 * MiB, frames=here) for action in ("segment_alloc", "alloc")]
    trace = loaded(tmp_path, entries, [segment(0, 40 * MiB, [(0, 40 * MiB)])])
    assert result(trace).peak_bytes == 40 * MiB
    assert result(trace, capacity="1GiB").peak_bytes == peak * MiB


def test_a_retry_waits_for_other_streams(tmp_path):
    entries = [
        entry(action, 0, 30 * MiB) for action in ("segment_alloc", "alloc", "free_requested")
    ]
    entries += [entry(action, 30 * MiB, 40 * MiB) for action in ("segment_alloc", "alloc")]
    entries += [entry("free_completed", 0, 30 * MiB), *freed(30 * MiB, 40 * MiB)]
    trace = loaded(tmp_path, entries, [segment(0, 30 * MiB), segment(30 * MiB, 40 * MiB)])
    limited = result(trace, capacity="50MiB")
    assert (result(trace).peak_bytes, limited.peak_bytes) == (70 * MiB, 40 * MiB)
    assert limited.status == "ok"


def test_a_retry_does_not_search_the_cache_again(tmp_path):
    here = frames(("train.py", 1, "step"))
    entries = [entry("free_completed", 0, 12 * MiB)]
    entries += [entry("segment_free", 50 * MiB, 2 * MiB, frames=here)]
    entries += [
        entry(action, 60 * MiB, 12 * MiB, frames=here) for action in ("segment_alloc", "alloc")
    ]
    segments = [segment(0, 20 * MiB, [(12 * MiB, 8 * MiB)])]
    segments.append(segment(60 * MiB, 12 * MiB, [(60 * MiB, 12 * MiB)]))
    assert result(loaded(tmp_path, entries, segments)).reproduced


def test_a_recording_of_another_backend_is_declined(tmp_path):
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    trace = loaded(tmp_path, [entry("alloc", 0, 8), *freed(0, 8)], allocator_settings=settings)
    assert result(trace).status == "not-applicable"
