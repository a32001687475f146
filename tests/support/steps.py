"""Small PyTorch steps, recorded on fake tensors."""

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import planner
from traces import networks


def mlp(width=512):
    layers = [layer for _ in range(6) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(width, 10))


# Each is a network, and its input at a batch size.
NETWORKS = {
    "mlp": (mlp, lambda batch: torch.randn(batch, 512)),
    "resnet": (lambda: networks.resnet(20), lambda batch: torch.randn(batch, 3, 32, 32)),
    "rnn": (
        lambda: networks.UnrolledLSTM(100, 256),
        lambda batch: torch.randint(100, (batch, 12)),
    ),
    "gpt": (
        lambda: networks.GPT(1000, 128, 128, layers=2, heads=4),
        lambda batch: torch.randint(1000, (batch, 128)),
    ),
}


def record(name, batch, phase="train"):
    """`phase` is train, forward (with autograd on) or infer."""
    network, inputs = NETWORKS[name]
    with FakeTensorMode():
        network, inputs = network(), inputs(batch)
        with planner.Tape(name) as tape, torch.set_grad_enabled(phase != "infer"):
            logits = network(inputs).flatten(0, -2)
            loss = nn.functional.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))
            del logits
            if phase == "train":
                loss.backward()
    return tape.trace
