"""A planned training step beside the plain step and torch.utils.checkpoint."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import planner
from planner.core.units import format_bytes, format_seconds
from planner.training.eager.capture.libraries import library_bytes
from tests.support.eager_steps import recorded
from tests.support.torch_memory import bytes_of, cuda_peak, peak
from traces import networks


def resnet(size, checkpointed):
    depth, batch = {
        "smoke": (32, 8),
        "small-batch": (110, 32),
        "cpu": (110, 128),
        "cuda": (110, 1024),
    }[size]
    network = networks.resnet(depth)
    if checkpointed:
        network = networks.Checkpointed(network, round(len(network) ** 0.5))
    return network, torch.randn(batch, 3, 32, 32), torch.randint(10, [batch])


def gpt(size, checkpointed):
    vocabulary, context, width, layers, heads, batch = {
        "smoke": (64, 64, 32, 4, 4, 8),
        "cpu": (1024, 256, 128, 12, 4, 16),
        "cuda": (8192, 1024, 768, 12, 12, 16),
    }[size]
    network = networks.GPT(vocabulary, context, width, layers, heads)
    if checkpointed:
        network.blocks = networks.Checkpointed(network.blocks, 1)
    return network, *torch.randint(vocabulary, (2, batch, context))


OPTIMIZERS = {resnet: partial(torch.optim.SGD, lr=0.01, momentum=0.9), gpt: torch.optim.AdamW}


class Trainer:
    """Between steps it holds only what `resident_bytes` counts."""

    def __init__(self, build, size, device, checkpointed=False):
        torch.manual_seed(0)
        with torch.device(device):
            self.network, self.inputs, self.labels = build(size, checkpointed)
        self.optimizer = OPTIMIZERS[build](self.network.parameters())
        self.step()

    def step(self):
        loss = functional.cross_entropy(
            self.network(self.inputs).flatten(0, -2), self.labels.flatten()
        )
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()  # which waits for a GPU

    def resident_bytes(self):
        states = (state.values() for state in self.optimizer.state.values())
        return bytes_of(self.network.state_dict().values(), [self.inputs, self.labels], *states)


def real_peaks(steps, resident_bytes, arena_bytes, device):
    """By `max_memory_allocated` on a GPU, and by the profiler's memory events on a CPU."""
    witness = cuda_peak if device == "cuda" else peak
    held = resident_bytes + library_bytes(torch.empty(0, device=device).device)
    peaks = {name: held + witness(step) for name, step in steps.items()}
    return peaks | {"optimize": peaks["optimize"] + arena_bytes}


def best_seconds(steps, device, rounds):
    """The steps take turns, so that each meets the same noise. One thread is timed by CPU time."""
    one_thread = device == "cpu" and torch.get_num_threads() == 1
    clock = time.process_time if one_thread else time.perf_counter
    best = dict.fromkeys(steps, float("inf"))
    for _ in range(rounds):
        for name, step in steps.items():
            began = clock()
            step()
            best[name] = min(best[name], clock() - began)
    return best


def skip_a_smoke_run_on_a_gpu(gates, device):
    if device == "cuda" and not gates.enforced:
        pytest.skip("the libraries' workspaces outweigh a small model, so only the full size runs")


def compare(gates, title, plain, checkpointed, ours, device, budget=None):
    """Without a budget, `optimize` gets the memory that checkpointing takes."""
    resident = plain.resident_bytes()
    steps = {"plain": plain.step, "checkpoint": checkpointed.step}
    if budget is None:
        budget = real_peaks({"optimize": checkpointed.step}, resident, 0, device)["optimize"]
    optimized, _ = gates.ours(partial(recorded, ours.step, budget=budget), rounds=1)
    steps["optimize"] = optimized
    peaks = real_peaks(steps, resident, optimized.memory.arena_bytes, device)
    seconds = best_seconds(steps, device, gates.size(3, 1))
    figures = (f"{n} {format_bytes(peaks[n])}, {format_seconds(seconds[n])}" for n in steps)
    gates.show(f"{title} on {device}: {'; '.join(figures)}")
    assert peaks["optimize"] == pytest.approx(optimized.memory.after_bytes, rel=0.02)
    return peaks, seconds


# Python's time for each operator is fixed, so only steps with large kernels have a gate on time.
@pytest.mark.parametrize(
    ("build", "size", "most_times_as_long"),
    [
        (resnet, "cpu", 1.5),
        (gpt, "cpu", 1.5),
        pytest.param(resnet, "small-batch", None, marks=pytest.mark.slow),
        pytest.param(resnet, "cuda", 1.5, marks=pytest.mark.gpu),
        pytest.param(gpt, "cuda", 1.5, marks=pytest.mark.gpu),
    ],
)
def test_half_the_memory(gates, build, size, most_times_as_long):
    device, title = "cuda" if size == "cuda" else "cpu", f"{build.__name__} ({size})"
    skip_a_smoke_run_on_a_gpu(gates, device)
    trainer = partial(Trainer, build, gates.size(size, "smoke"), device)
    trainers = trainer(), trainer(checkpointed=True), trainer()
    peaks, seconds = compare(gates, title, *trainers, device, "50%")
    assert peaks["optimize"] <= peaks["plain"] / 2
    if most_times_as_long:
        ratio = seconds["optimize"] / seconds["plain"]
        gates.at_most(f"{title}, times as long", ratio, most_times_as_long)


class Workload:
    def __init__(self, name, device, checkpointed=False):
        from traces.workloads import Training

        self._training = training = Training(name, device, tiny=device == "cpu")
        if checkpointed:
            training.checkpoint_blocks()
        self.step()

    def step(self):
        return self._training.step().item()

    def resident_bytes(self):
        model, optimizer = self._training.model, self._training.optimizer
        inputs = {id(tensor): tensor for tensor in self._training.batch.values()}.values()
        states = (state.values() for state in optimizer.state.values())
        return bytes_of(model.parameters(), model.buffers(), inputs, *states)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "vit"])
def test_in_bfloat16_at_the_memory_of_checkpointing(gates, name, device):
    pytest.importorskip("transformers")
    skip_a_smoke_run_on_a_gpu(gates, device)
    workload = partial(Workload, name, device)
    peaks, _ = compare(gates, name, workload(), workload(checkpointed=True), workload(), device)
    assert peaks["optimize"] <= peaks["checkpoint"]


@pytest.mark.slow
def test_llama_7b_is_recorded_and_planned(gates, tmp_path):
    pytest.importorskip("transformers")
    script, path = Path(networks.__file__).with_name("llama_7b.py"), tmp_path / "llama.json"
    command = [sys.executable, "-m", "planner", "record", script, "-o", path, "--fake"]
    began = time.perf_counter()
    without_gpu = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([*command, "--skip", "1", "--steps", "1"], check=True, env=without_gpu)
    recording = time.perf_counter() - began
    trace = planner.load(path)
    # CUDA's default AdamW holds five copies of the weights at once, which is 62.6 GiB.
    plan, planning = gates.ours(lambda: planner.solve(trace, "remat", "64GiB"), rounds=1)

    assert trace.live_bytes > 4 * 2 * 6.7e9  # weights, gradients and two moments, in 16 bits
    overhead = planner.verify(trace, plan).recompute_cost / trace.cost
    gates.show(
        f"Llama 7B: {len(trace.ops)} operators, {format_bytes(trace.live_bytes)}, recorded in "
        f"{format_seconds(recording)}; 64 GiB at {overhead:.1%} in {format_seconds(planning)}"
    )
