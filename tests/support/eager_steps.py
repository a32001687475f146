"""Steps and settings that the tests of `optimize` share."""

from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

import planner
from tests.stand_in.fixture import uses_real_gpu

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
ALL_IN_THE_ARENA = {"strategy": "pack", "budget": "300%"}
RECOMPUTING = {"strategy": "dtr", "budget": "70%"}
# Enough that activations outweigh the workspaces, which the stand-in does not have.
ROWS = {"cpu": 1024, "cuda": 262_144 if uses_real_gpu() else 1024}
STAYS_IN_ITS_PLAN = pytest.mark.filterwarnings("error:.*not in its plan")


@dataclass
class Training:
    """A step with the kinds of state that real ones have."""

    device: str = "cpu"
    losses: list = field(default_factory=list)
    steps: int = 0

    def __post_init__(self):
        torch.manual_seed(0)
        with torch.device(self.device):
            blocks = [
                nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.3))
                for _ in range(8)
            ]
            self.network, self.x = nn.Sequential(*blocks), torch.randn(ROWS[self.device], 32)
        self.optimizer = torch.optim.AdamW(self.network.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)

    def step(self, x):
        self.optimizer.zero_grad()
        self.steps += 1
        loss = (self.network(x) * (1 + 1 / self.steps)).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 0.1)
        self.optimizer.step()
        self.scheduler.step()
        self.losses.append(loss.item())
        return loss.detach()

    def state(self):
        cuda = torch.cuda.get_rng_state() if self.device == "cuda" else None
        return {
            "network": self.network.state_dict(),
            "gradients": [p.grad for p in self.network.parameters()],
            "optimizer": self.optimizer.state_dict()["state"],
            "python": [self.optimizer.param_groups[0]["lr"], self.steps, self.losses],
            "random": [torch.get_rng_state(), cuda],
        }


def recorded(step, *args, **options):
    """The optimized step, after its first call."""
    optimized = planner.optimize(step, **options)
    optimized(*args)
    return optimized


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def chain(x, length=6):
    for _ in range(length):
        x = (x * 1.5).sin()
    return x
