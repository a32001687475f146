"""The PyTorch model against snapshots of tests.support.cuda_workloads: PyTorch 2.11, an H100.

They are named SETTINGS-WORKLOAD[@LIMIT_MIB], and each holds its own settings string. A `ring` was
recorded with max_entries=701, and a `frameless` one with context=None and a limit of 1300 MiB.
"""

import gzip
import json
import pickle

import pytest

import planner
from planner.allocators.settings import UNLIMITED
from planner.allocators.torch_model import TorchModel
from planner.allocators.workload import Detail, Limits
from planner.core.history import Action
from tests.support.corpus import ROOT
from tests.support.traces import MiB

FOLDER, EXAMPLES = ROOT / "tests/fixtures/h100", ROOT / "traces/snapshots"
NAMES = sorted(path.name.removesuffix(".pickle.gz") for path in FOLDER.glob("*.pickle.gz"))


def recorded(name):
    return planner.load(FOLDER / f"{name}.pickle.gz")


def limits_of(name):
    _, _, limit = name.partition("@")
    return Limits(allowed=int(limit) * MiB if limit else UNLIMITED)


@pytest.mark.parametrize("name", NAMES)
def test_it_gives_the_peak_and_every_address(name):
    reproduction = TorchModel(recorded(name)).reproduction
    assert reproduction.exact, str(reproduction)
    assert reproduction.addresses > 100


@pytest.mark.parametrize("name", [name for name in NAMES if "@" in name])
def test_given_only_the_limit_it_decides_what_to_release_and_when_to_fail(name):
    trace = recorded(name)
    model, history = TorchModel(trace), trace.history
    failure = model.fatal_failure
    outcome = model.run(
        model.own_settings, limits_of(name), failure=failure, detail=Detail.everything
    )
    # These runs never call empty_cache, so no release is handed to the model.
    releases = history.events.of(Action.segment_free, Action.segment_unmap)
    assert len(releases.time)
    assert releases.forced.all()
    assert (None if outcome.survived else outcome.failure_time) == failure
    assert outcome.address.tolist() == history.allocations.address.tolist()


@pytest.mark.parametrize("name", [name for name in NAMES if "training@" in name or "churn" in name])
def test_a_run_under_the_defaults_predicts_one_under_other_settings(name):
    real, workload = recorded(name), name.split("-")[1].partition("@")[0]
    model = TorchModel(recorded(f"default-{workload}"))
    outcome = model.run(TorchModel(real).own_settings, limits_of(name))
    assert outcome.survived == (Action.oom not in real.history.events.action)
    assert not outcome.survived or outcome.peak_reserved == real.recorded_reserved_bytes


@pytest.mark.parametrize("name", ["split-training@2000", "collection-training@2000"])
def test_it_copes_when_json_hides_which_releases_were_forced(tmp_path, name):
    contents = pickle.loads(gzip.decompress((FOLDER / f"{name}.pickle.gz").read_bytes()))
    (path := tmp_path / "snapshot.json").write_text(json.dumps(contents))
    assert TorchModel(planner.load(path)).reproduction.exact


def test_the_example_of_an_oom_is_fragmentation_that_expandable_segments_cure():
    path = EXAMPLES / "out-of-memory.pickle.gz"
    explanation = planner.explain(path)
    assert (explanation.failed_request.cause, explanation.reproduced) == ("fragmentation", True)
    assert planner.tune(path).best.settings == "expandable_segments:True"


def test_the_example_of_a_leak_names_what_it_keeps():
    text = " ".join(str(planner.explain(EXAMPLES / "leaking.pickle.gz")).split())
    assert "(_train) keeps 4.00 MiB more each iteration" in text
