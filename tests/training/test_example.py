import runpy
import sys
from functools import partial

import pytest

import planner
from tests.support.corpus import ROOT

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tests.support.compiling import CHEAP  # noqa: E402
from tests.support.torch_memory import peak  # noqa: E402


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it measures the CPU's memory")
def test_the_example_fine_tunes_a_pretrained_model_inside_its_budget(tmp_path, monkeypatch):
    step, peaks, losses = transformers.Trainer.training_step, [], []

    def measured_step(*args):
        peaks.append(peak(lambda: losses.append(step(*args))))
        return losses[-1]

    monkeypatch.setattr(transformers.Trainer, "training_step", measured_step)
    monkeypatch.setattr(planner, "compile", partial(planner.compile, **CHEAP))
    monkeypatch.setattr(sys, "argv", ["fine_tune.py", "2"])
    monkeypatch.chdir(tmp_path)
    model = runpy.run_path(str(ROOT / "docs/examples/fine_tune.py"))["model"]

    weights_and_state = 3 * sum(weight.nbytes for weight in model.parameters())
    print("measured", max(peaks) + weights_and_state, "losses", losses)
    assert max(peaks) + weights_and_state <= 1.02 * 2 * 2**30 < model.plain_peak_bytes
    assert all(loss < 6 for loss in losses)  # guessing gives 10.8
    assert (tmp_path / "fine-tuned/checkpoint-2/model.safetensors").exists()
