"""The fake GPU imitates CUDA's code paths, and the stand-in runs them. Their peaks must agree."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import planner
from planner.core.cards import CARDS
from planner.core.columns import column
from planner.core.records import buffer_records, op_records
from planner.recording.pytorch.fake.running import on_fake_gpu
from planner.recording.pytorch.script_tape import ScriptTape
from tests.stand_in.fixture import uses_real_gpu
from traces import record, workloads

pytestmark = pytest.mark.skipif(uses_real_gpu(), reason="a GPU's libraries take workspaces")

_DECODER = workloads.layers(2, 512, 2048, 8, num_key_value_heads=2, vocab_size=8000, pad_token_id=0)
_SMALL = workloads.layers(2, 512, 2048, 8)


def family(architecture, batch, shape, config, weights=torch.float32):
    size = workloads.Size(shape, config)
    return workloads.Recipe(architecture, batch, "", size, size, weights)


def decoder(architecture, **config):
    return family(architecture, workloads.next_tokens, (4, 1024), _DECODER | config, torch.bfloat16)


def classifier(architecture, **config):
    return family(architecture, workloads.pictures, (32, 224), config)


FAMILIES = {
    "mistral": decoder("MistralForCausalLM", sliding_window=256),
    "gemma2": decoder("Gemma2ForCausalLM", head_dim=64),
    "qwen3": decoder("Qwen3ForCausalLM"),
    "phi": decoder("PhiForCausalLM"),
    "eager-attention": decoder("LlamaForCausalLM", attn_implementation="eager"),
    "opt": family("OPTForCausalLM", workloads.next_tokens, (8, 512), {"num_hidden_layers": 2}),
    "electra": family("ElectraForSequenceClassification", workloads.sentences, (16, 512), _SMALL),
    "bart": family(
        "BartForConditionalGeneration",
        workloads.summaries,
        (8, 512),
        {"encoder_layers": 2, "decoder_layers": 2},
    ),
    "swin": classifier("SwinForImageClassification", depths=[2] * 4),
    "convnext": classifier("ConvNextForImageClassification", depths=[1] * 4),
    "mobilenet": classifier("MobileNetV2ForImageClassification"),
}
QUICK = ["gpt2", "llama", "vit", "mistral", "convnext", "unet-train"]
NAMES = [*workloads.RECIPES, *FAMILIES, *record.NETWORKS]


def warm_step(name):
    with patch.dict(workloads.RECIPES, FAMILIES):
        step, _ = record.prepare(name, "cuda")
    step()
    return step


def requested_peak(name):
    step = warm_step(name)
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"]


def fake_peak(name):
    """Without the workspaces of cuBLAS and cuDNN, which take none on the stand-in."""
    tape = ScriptTape(name)
    with on_fake_gpu(CARDS["h100"], lambda note: None):
        step = warm_step(name)
        with tape:
            step()
    trace, buffers = tape.trace, buffer_records(tape.trace.buffers)
    ops = op_records(trace.ops, [buffer.id for buffer in buffers])
    of_aten = {made for op in ops if "convolution" not in op.name for made in op.outputs}
    counts = [buffer.kind != "workspace" or buffer.id in of_aten for buffer in buffers]
    return replace(
        trace, buffers=replace(trace.buffers, size=column(trace.buffers.size * counts))
    ).live_bytes


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in NAMES]
)
def test_the_peaks_agree(on_stand_in, name):
    real = on_stand_in(requested_peak, name, dry=True)
    assert fake_peak(name) == pytest.approx(real, rel=0.005)


SUMS = [
    ((25216, 768), [0]),
    ((128, 197, 3072), [0, 1]),
    ((8192, 50257), [0]),
    ((4096, 6), [0]),
    ((1020, 768), [0]),
    ((8, 4096, 130), [-2]),
    ((768, 25216), [1]),
]


def workspaces_of_sums():
    with planner.Tape() as tape:
        for shape, dims in SUMS:
            torch.empty(shape, dtype=torch.bfloat16, device="cuda").sum(dims)
    buffers = {buffer.id: buffer for buffer in buffer_records(tape.trace.buffers)}
    sums = [op for op in op_records(tape.trace.ops, list(buffers)) if op.name == "sum"]
    return [
        sum(buffers[o].size for o in op.outputs if buffers[o].kind == "workspace") for op in sums
    ]


def test_sums_take_the_workspaces_of_cudas_own_launches(on_stand_in):
    with on_fake_gpu(CARDS["h100"], lambda note: None):
        estimated = workspaces_of_sums()
    real = on_stand_in(workspaces_of_sums, dry=True)
    assert estimated == pytest.approx(real, rel=0.01, abs=4096)
    assert real[0] > 100 * 2**20
