"""Small networks whose shapes are hard on a planner. Each takes a (batch, 3, 16, 16) image."""

import torch
from torch import nn
from torch.nn import functional


def _tower(inputs=3):
    return nn.Sequential(
        nn.Conv2d(inputs, 8, 3, padding=1), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 1)
    )


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList(_tower() for _ in range(3))

    def forward(self, x):
        return sum(tower(x) for tower in self.towers)


class Concatenation(Branches):
    def forward(self, x):
        return torch.cat([x, *(tower(x) for tower in self.towers)], dim=1).tanh()


class SeveralOutputs(Branches):
    def forward(self, x):
        a, b, c = (tower(x) for tower in self.towers)
        return a, {"sum": a + b, "part": [c[:, :2]]}


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Sequential(_tower(), nn.BatchNorm2d(8), nn.Flatten())

    def forward(self, x):
        return functional.pairwise_distance(self.shared(x), self.shared(x.flip(-1)))


class Unpooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = _tower(), _tower(8), _tower(8)

    def forward(self, x):
        x, outer = functional.max_pool2d(self.first(x), 2, return_indices=True)
        x, inner = functional.max_pool2d(self.second(x), 2, return_indices=True)
        x = self.third(functional.max_unpool2d(x, inner, 2))
        return functional.max_unpool2d(x, outer, 2)


class SliceWrites(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower, self.norm = (
            _tower(),
            nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
        )

    def forward(self, x):
        whole = self.norm(self.tower(x)) * 2
        left, right = whole[:, :4], whole[:, 4:]
        left.mul_(3)
        right[:, :, 0] = 1
        return (whole.mT + 1).unsqueeze_(0).sin()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(16, 32, num_layers=2, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)

    def forward(self, x):
        return self.encoder(self.lstm(x.flatten(1, 2))[0])


AWKWARD = [Branches, Concatenation, SeveralOutputs, Siamese, Unpooling, SliceWrites, Recurrent]
