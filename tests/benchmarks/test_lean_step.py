"""A planned training step at half the memory, beside the plain step and torch.utils.checkpoint."""

import gc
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
from tests.support.torch_memory import bytes_of, cuda_peak, kept, peak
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


def counted_by_cuda(steps, resident_bytes):
    """A second witness of the peaks. It removes the plan, to see what that was holding."""
    peaks = {name: resident_bytes + cuda_peak(step) for name, step in steps.items()}
    gc.collect()
    with_arena = torch.cuda.memory_allocated()
    steps["optimize"].remove()
    gc.collect()
    peaks["optimize"] += with_arena - torch.cuda.memory_allocated()
    return peaks


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("build", [resnet, gpt])
def test_half_the_memory(gates, build, device):
    trainer = partial(Trainer, build, gates.size(device, "smoke"), device)
    plain, checkpointed, ours = trainer(), trainer(checkpointed=True), trainer()
    lean, arena = kept(partial(planner.optimize, ours.step, budget="50%"), device)
    steps = {"plain": plain.step, "checkpoint": checkpointed.step, "optimize": lean}
    peaks = {name: plain.resident_bytes() + peak(step, device) for name, step in steps.items()}
    peaks["optimize"] += arena
    seconds = {name: gates.other(steps[name], rounds=2)[1] for name in ("plain", "checkpoint")}
    seconds["optimize"] = gates.ours(lean, rounds=2)[1]

    title = f"{build.__name__} on {device}"
    for name in steps:
        gates.show(f"{title}, {name}: {format_bytes(peaks[name])}, {format_seconds(seconds[name])}")
    gates.show(f"{title}: arena {format_bytes(arena)}, {lean.memory.recomputed_ops} repeats")
    if device == "cuda":
        counted = counted_by_cuda(steps, plain.resident_bytes())
        figures = ", ".join(f"{name} {format_bytes(size)}" for name, size in counted.items())
        gates.show(f"{title}, by torch.cuda.max_memory_allocated: {figures}")
        gates.at_most(f"{title}, share by that count", counted["optimize"] / counted["plain"], 0.6)
    assert arena >= lean.memory.arena_bytes
    assert peaks["optimize"] < peaks["plain"]
    gates.at_most(f"{title}, share of the peak", peaks["optimize"] / peaks["plain"], 0.6)
    gates.at_most(f"{title}, times as long", seconds["optimize"] / seconds["plain"], 1.5)


def test_small_kernels(gates):
    """Python's time for each operator is fixed, so the time gate holds only for larger batches."""
    trainer = partial(Trainer, resnet, gates.size("small-batch", "smoke"), "cpu")
    lean = planner.optimize(trainer().step, budget="50%")
    _, plain = gates.other(trainer().step, rounds=5)
    _, checkpointed = gates.other(trainer(checkpointed=True).step, rounds=5)
    _, ours = gates.ours(lean)
    assert lean.memory.after_bytes <= lean.memory.before_bytes / 2
    gates.show(
        f"resnet at batch 32 on cpu, times as long as the plain {format_seconds(plain)}: "
        f"optimize {ours / plain:.2f}, checkpoint {checkpointed / plain:.2f}"
    )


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
    plan, planning = gates.ours(lambda: planner.solve(trace, "remat", "60GiB"), rounds=1)

    assert trace.live_bytes > 4 * 2 * 6.7e9  # weights, gradients and two moments, in 16 bits
    overhead = planner.verify(trace, plan).recompute_cost / trace.cost
    gates.show(
        f"Llama 7B: {len(trace.ops)} operators, {format_bytes(trace.live_bytes)}, recorded in "
        f"{format_seconds(recording)}; 60 GiB at {overhead:.1%} in {format_seconds(planning)}"
    )
