"""The model of `torch.utils.checkpoint`, against a recording of the real thing."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import planner
from planner.passes.checkpointed_trace import checkpointed
from planner.passes.checkpointing import Checkpointing, checkpoint_every_block
from tests.support.checkpointed_steps import Step, block, build, real_peak, record
from tests.support.corpus import ROOT


def kernels(trace):
    return Counter(name for name, cost in zip(trace.ops.names, trace.ops.cost, strict=True) if cost)


@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("mlp", ["0", "2", "3", "5.2"]),
        ("shared", ["parts.body"]),
        ("encoder", ["layers.0", "layers.1.self_attn", "layers.3"]),
        ("resnet", None),
    ],
)
def test_the_peak_and_the_repeated_kernels_are_pytorchs(name, modules):
    training = build(name)
    trace = record(training)
    model = Checkpointing(trace)
    modules = modules or model.blocks()
    predicted, rewritten = model.predict(modules), checkpointed(trace, modules)
    for module in map(training.model.get_submodule, modules):
        module.forward = partial(checkpoint, module.forward, use_reentrant=False)

    assert predicted.peak_bytes == rewritten.live_bytes < 0.9 * trace.live_bytes
    assert predicted.recompute_cost == rewritten.cost - trace.cost
    assert real_peak(training) == pytest.approx(predicted.peak_bytes, rel=0.01)
    assert kernels(rewritten) == kernels(record(training))
    planner.verify(rewritten, planner.solve(rewritten, "sharing"))


def test_the_last_operator_to_save_its_inputs_does_not_run_again():
    trace = record(build("mlp"))
    repeats = kernels(checkpointed(trace, ["0"])) - kernels(trace)
    assert repeats["addmm"] == repeats["gelu"] == 1


@pytest.mark.parametrize(
    ("name", "first", "count", "measured_share"),
    [
        ("gpt2", "transformer.h.0", 12, 0.52),
        ("llama", "model.layers.0", 16, 0.67),
        ("bert", "bert.encoder.layer.0", 12, 0.28),
    ],
)
def test_every_block_gives_the_share_that_an_h100_did(name, first, count, measured_share):
    trace = planner.load(ROOT / f"traces/{name}-train.json")
    blocks = checkpoint_every_block(trace)
    assert (blocks.modules[0], len(blocks.modules)) == (first, count)
    assert blocks.peak_bytes / trace.live_bytes == pytest.approx(measured_share, abs=0.01)


def test_a_trace_without_modules_has_no_blocks():
    assert checkpoint_every_block(planner.load(ROOT / "tests/fixtures/version1.trace.json")) is None


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        (["1.tanh"], "no module named '1.tanh' was called"),
        (["0", "0.0"], "'0.0' is inside '0'"),
        (["1"], "changed in place"),
    ],
)
def test_modules_that_cannot_be_checkpointed(modules, message):
    network = nn.Sequential(block(8), nn.Sequential(nn.ReLU(inplace=True), nn.Tanh()))
    trace = record(Step(network, torch.ones(4, 8)))
    with pytest.raises(planner.InputError, match=message):
        checkpointed(trace, modules)
