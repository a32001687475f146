"""Small models for `planner.compile`, and their peak as PyTorch's profiler sees it."""

from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from tests.support.torch_memory import peak

CHEAP = {"backend": "aot_eager"}  # Inductor needs half a minute for each model on two cores
WIDTH = 32


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.down(self.dropout(functional.gelu(self.up(self.norm(x)))))


class Stack(nn.Module):
    """`between` runs after the first half of the blocks. It returns the loss."""

    def __init__(self, depth=4, dropout=0.1, between=None):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Sequential(*(Block(dropout) for _ in range(depth // 2)))
        self.second = nn.Sequential(*(Block(dropout) for _ in range(depth // 2)))
        self.between = between

    def forward(self, x):
        x = self.first(x)
        if self.between:
            x = self.between(x)
        return self.second(x).square().mean()


def rows(count=1024):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(count))


def held_bytes(model, *tensors):
    tensors = [*model.parameters(), *model.buffers(), *tensors]
    tensors += [p.grad for p in model.parameters() if p.grad is not None]
    return sum(tensor.nbytes for tensor in tensors)


class Run(NamedTuple):
    peak: int
    numbers: list  # the loss, and each gradient


def run(model, loss_of, *batch, keep_gradients=False):
    """One forward and backward pass, from the same random state every time."""
    losses = []

    def step():
        losses.append(loss_of(*batch))
        losses[0].backward()

    torch.manual_seed(1)
    measured = held_bytes(model, *batch) + peak(step)
    gradients = [p.grad.clone() for p in model.parameters() if p.grad is not None]
    if not keep_gradients:
        model.zero_grad()
    return Run(measured, [losses[0].detach(), *gradients])


def assert_same_bits(one, other):
    for ours, theirs in zip(one.numbers, other.numbers, strict=True):
        assert torch.equal(ours, theirs)


def assert_keeps_to(budget, measured):
    assert measured.peak <= 1.02 * budget, f"{measured.peak} bytes, for a budget of {budget}"
