from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import planner
from planner.core.tables import KINDS
from traces import record

FOLDER = Path(record.__file__).parent


def without_workspaces(trace):
    unseen = np.isin(trace.buffers.kind, [KINDS.index("workspace"), KINDS.index("unknown")])
    return replace(trace, buffers=replace(trace.buffers, size=trace.buffers.size * ~unseen))


def test_the_folder_holds_what_the_script_records():
    files = sorted(FOLDER.glob("*.json"))
    assert {file.stem for file in files} == set(record.WORKLOADS)
    assert sum(file.stat().st_size for file in files) < 15e6


@pytest.mark.parametrize(
    "name", ["alexnet-train", "vgg-a-infer", "unet-train", "gpt-train", "lstm-train"]
)
def test_fake_tensors_predict_the_recorded_peak(name):
    recorded = planner.load(FOLDER / f"{name}.json")
    # These were measured on a GPU, with or without their workspaces.
    peaks = [
        without_workspaces(trace).live_bytes for trace in (recorded, record.record(name, "fake"))
    ]
    assert peaks[1] == pytest.approx(peaks[0], rel=0.01)
