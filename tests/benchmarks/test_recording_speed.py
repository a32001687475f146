"""How true a recording's costs are on a GPU, and how soon `fit` answers."""

import json

import pytest
import torch

import planner
from tests.support.processes import measured_python
from traces.workloads import RECIPES, Training, decoder


def kernel_nanoseconds(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    on_gpu = torch.autograd.DeviceType.CUDA
    events = [e for e in profile.events() if e.device_type == on_gpu and not e.is_user_annotation]
    return 1000 * sum(event.device_time for event in events)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
def test_costs_sum_to_the_profilers_kernel_time(gates, name):
    job = Training(name, "cuda")
    job.step()

    def record():
        with planner.Tape() as tape:
            job.step()
        return tape.trace

    trace, _ = gates.ours(record, rounds=1)
    error = trace.cost / kernel_nanoseconds(job.step) - 1
    gates.at_most(f"{name}: the tape's costs are off by {error:+.1%}", abs(error), 0.1)


LLAMAS = {
    "8B": decoder(32, 4096, 14336, 32, groups=8, words=128256),
    "70B": decoder(80, 8192, 28672, 64, groups=8, words=128256),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "question"),
    [
        ("8B", "--gpu rtx4090 --batch 4 --lora 16"),
        ("8B", "--gpu h100 --batch 1"),
        ("70B", "--gpu h100 --batch 1"),
        ("70B", "--gpu h100 --batch 4 --lora 16"),
    ],
)
def test_fit_answers(gates, tmp_path, size, question):
    config = LLAMAS[size] | {"model_type": "llama", "tie_word_embeddings": False}
    config["num_hidden_layers"] = gates.size(config["num_hidden_layers"], 1)
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = ["-m", "planner", "fit", tmp_path, "--json", *question.split()]
    (lines, memory), seconds = gates.ours(lambda: measured_python(*command, check=False), rounds=1)
    answer = json.loads("\n".join(lines))
    assert answer["fits"] or answer["remedies"]
    largest = f"largest process {memory / 2**30:.1f} GiB"
    gates.show(f"fit, Llama {size} {question}: {seconds:.1f} s; {largest}")
