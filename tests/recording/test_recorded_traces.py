from pathlib import Path

import pytest

import planner
from traces import record

FOLDER = Path(record.__file__).parent


def test_the_folder_holds_what_the_script_records():
    files = sorted(FOLDER.glob("*.json"))
    assert {file.stem for file in files} == set(record.WORKLOADS)
    assert sum(file.stat().st_size for file in files) < 4e6


@pytest.mark.parametrize("name", ["alexnet-train", "vgg-a-infer", "unet-train"])
def test_fake_tensors_predict_the_recorded_peak(name):
    recorded = planner.load(FOLDER / f"{name}.json")
    assert record.record(name, "fake").live_bytes == pytest.approx(recorded.live_bytes, rel=0.01)
