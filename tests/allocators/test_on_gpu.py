"""The models against the real allocators."""

import pytest

import planner
from planner.allocators import cupy_pool
from planner.allocators.settings import UNLIMITED, Settings
from planner.allocators.torch_model import TorchModel
from planner.allocators.workload import Limits
from planner.core.history import Action
from tests.stand_in.fixture import uses_real_gpu
from tests.support import cuda_workloads
from tests.support.traces import MiB, trace_of

SETTINGS = {
    "default": "",
    "expandable": "expandable_segments:True",
    "split": "max_split_size_mb:40",
    "rounding": "max_split_size_mb:32,max_non_split_rounding_mb:64",
    "divisions": "roundup_power2_divisions:4",
    "ranges": "roundup_power2_divisions:[2:8,16:2,>:4]",
    "collection": "garbage_collection_threshold:0.6",
    "expandable-split": "expandable_segments:True,max_split_size_mb:64",
}
WHAT_IFS = ["churn", "emptied", "training", "training@2000", "churn@1700"]
RUNS = [*WHAT_IFS, "late", "squeezed@1300", "streams"]
if uses_real_gpu():
    RUNS.append("graphs")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, on_stand_in):
    folder = tmp_path_factory.mktemp("snapshots")
    runs = {name: [*RUNS, "pools"] if name == "default" else RUNS for name in SETTINGS}
    for name, settings in SETTINGS.items():
        on_stand_in(cuda_workloads.record, folder / name, settings, runs[name], dry=True)
    return lambda settings, run: planner.load(folder / settings / f"{run}.pickle")


# One test for all the recordings, so that parallel workers do not each make them.
def test_the_torch_model_reproduces_and_predicts_real_runs(recorded):
    faults = []
    for name, run in [("default", "pools"), *((name, run) for name in SETTINGS for run in RUNS)]:
        reproduction = TorchModel(recorded(name, run)).reproduction
        if not reproduction.exact:
            faults.append(f"{run} under {name}: {reproduction}")

    for run in WHAT_IFS:
        workload, _, limit = run.partition("@")
        model = TorchModel(recorded("default", workload))
        limits = Limits(allowed=int(limit) * MiB if limit else UNLIMITED)
        for name, settings in SETTINGS.items():
            real = recorded(name, run)
            failed = Action.oom in real.history.events.action
            # A new run gets new addresses from the driver, and so breaks its ties otherwise.
            outcomes = [
                model.run(Settings.parse(settings), limits, ties=ties)
                for ties in ("address", "creation")
            ]
            low, high = sorted(outcome.peak_reserved for outcome in outcomes)
            peak = real.recorded_reserved_bytes
            if all(outcome.survived == failed for outcome in outcomes):
                faults.append(f"{run} under {name}: it {'fails' if failed else 'survives'}")
            elif not failed and not 0.98 * low <= peak <= 1.02 * high:
                faults.append(f"{run} under {name}: it reserves {peak}, not {low} to {high}")
    assert not faults, "\n".join(faults)


def run_in_cupy(limit):
    """The requests that a real pool served, and the most that it held."""
    import cupy

    pool, lanes = cupy.cuda.MemoryPool(), [cupy.cuda.Stream() for _ in range(3)]
    pool.set_limit(size=limit or 0)
    buffers, peak, step = [], 0, 0

    class Block:
        def __init__(self, size):
            lane = len(buffers) % len(lanes)
            self.row = {"id": str(step), "size": size, "start": step, "stream": lane}
            with lanes[lane]:
                self.memory = pool.malloc(size)
            buffers.append(self.row)

        def __del__(self):
            self.row["end"] = step

    for _ in cuda_workloads.churning(Block):
        peak, step = max(peak, pool.total_bytes()), step + 1
    del _
    return trace_of(buffers), peak


@pytest.mark.gpu
def test_the_cupy_model_matches_the_real_pool():
    trace, peak = run_in_cupy(None)
    assert cupy_pool.simulate(trace, None).peak_reserved == pytest.approx(peak, rel=0.02)

    limit = peak * 9 // 10
    trace, peak = run_in_cupy(limit)
    outcome = cupy_pool.simulate(trace, limit)
    assert outcome.survived
    assert outcome.retries > 0
    assert outcome.peak_reserved == pytest.approx(peak, rel=0.02)
