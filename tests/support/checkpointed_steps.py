"""Small training steps, and the real peak of each by the profiler's memory events."""

import pytest
import torch
from torch import nn

import planner
from tests.support.torch_memory import bytes_of, peak
from traces import networks


class Step:
    def __init__(self, model, *batch):
        self.model, self.batch = model, dict(enumerate(batch))
        self.optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(self):
        self.model(*self.batch.values()).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def block(width=32):
    wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(), nn.Linear(4 * width, width)
    return nn.Sequential(nn.LayerNorm(width), *wide)


class Shared(nn.Module):
    """One block, called again and again with nothing in between."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"body": block(), "last": block()})

    def forward(self, x):
        for _ in range(5):
            x = self.parts["body"](x)
        return self.parts["last"](x)


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 128, batch_first=True)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


OWN = {
    "mlp": lambda: Step(nn.Sequential(*(block() for _ in range(6))), torch.randn(1024, 32)),
    "shared": lambda: Step(Shared(), torch.randn(1024, 32)),
    "encoder": lambda: Step(encoder(), torch.randn(8, 64, 32)),
    "resnet": lambda: Step(networks.resnet(20), torch.randn(16, 3, 32, 32)),
    "unet": lambda: Step(networks.UNet(width=8, levels=3), torch.randn(4, 3, 64, 64)),
}


def build(name):
    """Warmed up, so that the optimizer has its state."""
    torch.manual_seed(0)
    if name in OWN:
        training = OWN[name]()
    else:
        pytest.importorskip("transformers")
        from traces.workloads import Training

        training = Training(name, "cpu", tiny=True)
    training.step()
    return training


def record(training):
    with planner.Tape() as tape:
        training.step()
    return tape.trace


def real_peak(training):
    inputs = {id(tensor): tensor for tensor in training.batch.values()}.values()
    states = (state.values() for state in training.optimizer.state.values())
    resident = bytes_of(training.model.parameters(), training.model.buffers(), inputs, *states)
    return resident + peak(training.step)
