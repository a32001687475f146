import pickle
import time

import pytest

import planner
from planner import tune
from planner.allocators.settings import Settings
from planner.allocators.workload import Detail, Limits, Workload, workload_of
from planner.core.units import format_bytes
from tests.support import corpus, plain_allocators
from tests.support.problems import deep_step
from tests.support.processes import measured_python
from tests.support.snapshots import as_modelled, frames, training_run

MODELS = {
    "torch": (Settings(), plain_allocators.torch_rule),
    "torch:expandable_segments:True": (Settings(expandable_segments=True), None),
    "cupy": (None, plain_allocators.cupy_rule),
}


@pytest.mark.parametrize("name", MODELS)
def test_model_against_plain_python(gates, name):
    """The plain statement has no expandable segments, so there it runs the default rules."""
    settings, rule = MODELS[name]
    trace = training_run(gates.size(50_000, 600))
    workload = workload_of(trace)

    def replay():
        if settings is None:
            return workload.run_cupy(Limits(), Detail.totals)
        return workload.run_torch(settings, "address", Limits(), Detail.totals)

    outcome, ours = gates.ours(replay)
    plain_rule = rule or plain_allocators.torch_rule
    peak, plain = gates.other(lambda: plain_allocators.peak_reserved(trace, plain_rule, True))
    assert rule is None or outcome.peak_reserved == peak
    gates.show(f"{name}: {len(workload.order) / ours / 1e6:.1f} million events a second")
    gates.at_least(f"{name}, times faster than plain Python", plain / ours, 30)


def write_snapshot(path, allocations):
    """Entries share their lists of frames, which is the layout that unpickles fastest."""
    library = frames(*((f"/env/site-packages/torch/m{n}.py", n + 1, "f") for n in range(30)))
    stacks = [library[n % 20 :][:10] + frames(("model.py", n + 1, "f")) for n in range(500)]
    contents = as_modelled(training_run(allocations), stack_of=lambda row: stacks[row % 500])
    with path.open("wb") as stream:
        pickle.dump(contents, stream)


def test_explain_against_unpickling(gates, tmp_path):
    path, allocations = tmp_path / "large.pickle", gates.size(1_000_000, 1000)
    write_snapshot(path, allocations)
    unpickle = "import os, pickle, sys; pickle.load(open(sys.argv[1], 'rb')); os._exit(0)"
    explain = ["-m", "planner", "explain", path]
    (_, memory), seconds = gates.ours(lambda: measured_python(*explain), rounds=2)
    (_, plain_memory), plain_seconds = gates.other(lambda: measured_python("-c", unpickle, path), 2)
    gates.show(
        f"{3 * allocations:,} events: explain {seconds:.1f} s, {format_bytes(memory)}; "
        f"pickle.load {plain_seconds:.1f} s, {format_bytes(plain_memory)}"
    )
    gates.at_most("explain / unpickling, time", seconds / plain_seconds, 1.5)
    gates.at_most("explain / unpickling, memory", memory / plain_memory, 1.3)


def test_what_tuning_saves_on_public_snapshots(gates):
    traces = [planner.load(corpus.path(name)) for name in corpus.EXPECTED if "snapshots/" in name]
    if not traces:
        pytest.skip("the corpus is missing")
    for trace in traces[: gates.size(len(traces), 1)]:
        began = time.perf_counter()
        tuning = tune(trace)
        assert tuning.best.peak_reserved_bytes >= trace.live_bytes
        share = tuning.saving_bytes / tuning.current.peak_reserved_bytes
        gates.show(
            f"tune {trace.name}: saves {share:.1%} with {tuning.best.settings}, "
            f"in {time.perf_counter() - began:.1f} s"
        )
    gates.ours(lambda: tune(traces[-1]), rounds=1)


@pytest.mark.gate
@pytest.mark.parametrize("shape", [training_run, deep_step], ids=lambda shape: shape.__name__)
def test_tuning_a_long_trace_takes_a_bounded_number_of_runs(monkeypatch, shape):
    """Each run of the model is linear in the events, so the time is too while the runs are few."""
    runs, run = [], Workload.run_torch
    monkeypatch.setattr(Workload, "run_torch", lambda *given: runs.append(1) or run(*given))
    tuning = tune(shape(10_000), jobs=1)
    assert len(runs) <= 6 * tuning.settings_tried


def test_tuning_grows_with_the_events(gates):
    small, large = (training_run(gates.size(n, n // 300)) for n in (30_000, 300_000))
    _, few = gates.other(lambda: tune(small, jobs=1), rounds=3)
    _, many = gates.ours(lambda: tune(large, jobs=1), rounds=3)
    gates.at_most(f"tune (600,000 events in {many:.1f} s), growth", many / few, 15)
