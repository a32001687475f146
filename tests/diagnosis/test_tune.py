import pytest

import planner
from planner import tune
from tests.support import cli, corpus
from tests.support.snapshots import (
    as_modelled,
    entry,
    freed,
    loaded,
    segment,
    training_run,
    written,
)
from tests.support.traces import MiB, spans

RISING = [(size * MiB, time, time + 1) for time, size in enumerate((40, 60, 80, 100))]


def result(trace, settings, capacity=None):
    strategy = f"torch:{settings}"
    return planner.evaluate([trace], [strategy], capacity=capacity).traces[0][strategy]


def test_it_finds_the_setting_and_prints_it_ready_to_paste(tmp_path):
    path = written(tmp_path, as_modelled(spans(*RISING), "pinned_num_register_threads:8"))
    tuning = tune(planner.load(path))
    assert tuning.best.settings == "expandable_segments:True,pinned_num_register_threads:8"
    assert (tuning.current.peak_reserved_bytes, tuning.saving_bytes) == (280 * MiB, 180 * MiB)
    assert (tuning.smallest_capacity_bytes, tuning.reproduced) == (100 * MiB, True)
    run = cli.run("tune", path)
    assert run.status == 0
    assert f"export PYTORCH_CUDA_ALLOC_CONF={tuning.best.settings}\n" in run.stdout
    assert cli.run("tune", path, "--json").json == tuning.to_dict()


def test_it_says_when_nothing_helps(tmp_path):
    planner.save(spans((40 * MiB, 0, 1)), path := tmp_path / "trace.json")
    tuning = tune(planner.load(path))
    assert (tuning.helps, tuning.saving_bytes, tuning.best) == (False, 0, tuning.current)
    assert "No setting helps" in str(tuning)
    too_small = cli.run("tune", path, "--capacity", "39MiB")
    assert too_small.status == 1
    assert "makes the run fit" in " ".join(too_small.stdout.split())


def test_the_smallest_capacity_is_the_least_that_survives():
    trace = training_run(150)
    tuning = tune(trace, jobs=1)
    for trial in tuning.current, tuning.best:
        capacities = range(trace.live_bytes // MiB * MiB, trial.smallest_capacity_bytes, MiB)
        assert all(result(trace, trial.settings, each).status != "ok" for each in capacities)
        assert result(trace, trial.settings, trial.smallest_capacity_bytes).status == "ok"
    assert tuning == tune(trace, jobs=2)


def test_it_takes_no_credit_for_compacting_the_earlier_blocks(tmp_path):
    entries = [entry("alloc", 20 * MiB, 20 * MiB), *freed(20 * MiB, 20 * MiB)]
    tuning = tune(loaded(tmp_path, entries, [segment(0, 400 * MiB, [(0, 20 * MiB)])]))
    assert not tuning.helps
    assert any("starts mid-run" in note for note in tuning.notes)


def test_it_warns_when_the_saving_rests_on_how_ties_fall():
    sizes = [3, 20, 3, 12, 6, 6, 6, 3, 12, 3, 3, 20]
    ends = [1, 2, 4, 5, 9, 11, 12, 13, 10, 11, 12, 15]
    trace = spans(*((sizes[n] * MiB, n, ends[n]) for n in range(12)))
    tuning = tune(trace)
    assert result(trace, f"{tuning.best.settings},ties=creation").peak_bytes == 64 * MiB
    assert tuning.best.peak_reserved_bytes < 64 * MiB
    assert any("in the opposite order it peaks at 64.00 MiB" in note for note in tuning.notes)


def test_only_a_failed_request_that_ended_the_run_has_to_fit(tmp_path):
    def smallest(allocations_afterwards):
        entries = [entry("segment_alloc", 0, 20 * MiB), entry("alloc", 0, 20 * MiB)]
        entries += [{"action": "oom", "size": 60 * MiB, "device_free": 0}, *freed(0, 20 * MiB)]
        entries += [entry("alloc", 0, 20 * MiB), *freed(0, 20 * MiB)] * allocations_afterwards
        return tune(loaded(tmp_path, entries, [segment(0, 20 * MiB)])).smallest_capacity_bytes

    assert (smallest(0), smallest(100)) == (80 * MiB, 20 * MiB)


@pytest.mark.parametrize("name", ["cs336_growing", "qwen3_multigpu_expandable_oom"])
def test_its_figures_are_those_of_compare(name):
    trace = corpus.load(f"snapshots/{name}.pickle")
    tuning = tune(trace)
    assert result(trace, tuning.best.settings, tuning.capacity_bytes).peak_bytes == (
        tuning.best.peak_reserved_bytes
    )
    settings, capacity = tuning.smallest_capacity_settings, tuning.smallest_capacity_bytes
    statuses = [result(trace, settings, each).status for each in (capacity, capacity - 1)]
    assert statuses == ["ok", "over-budget"]
    assert max(map(len, str(tuning).splitlines())) <= 80
