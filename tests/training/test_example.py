"""The examples in the manual keep to their budgets from the start of the process."""

import runpy
import sys
from contextlib import chdir

import pytest

from tests.support.corpus import ROOT

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from tests.gpu_run.example import save_random_model  # noqa: E402
from tests.support.budgets import within  # noqa: E402


def run(name, steps):
    sys.argv[1:] = [str(steps)]
    return runpy.run_path(str(ROOT / "docs/examples" / name))["model"]


@pytest.mark.cuda(dry=True)
def test_the_fine_tune_with_trainer(tmp_path):
    with chdir(tmp_path), within(2 * 2**30):
        save_random_model(6)
        model = run("fine_tune.py", 4)
    assert model.peak_bytes <= model.budget_bytes < model.plain_peak_bytes
    assert (tmp_path / "fine-tuned/checkpoint-4/model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.cuda(dry=True)
def test_the_fine_tune_with_trl_and_evaluation(tmp_path):
    pytest.importorskip("trl")
    with chdir(tmp_path), within(768 * 2**20):
        model = run("fine_tune_trl.py", 4)
    assert model.peak_bytes <= model.budget_bytes < model.plain_peak_bytes
