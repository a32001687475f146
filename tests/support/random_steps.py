"""Seeded training steps, made of what real models do around their widest tensors."""

from random import Random

import torch
from torch.nn import functional

import planner

# Each keeps the shape of its argument. Some work row by row, and some only seem to.
SAME_SHAPE = [
    torch.tanh,
    functional.gelu,
    lambda x: x * x.sigmoid(),
    lambda x: (x * 2).relu_(),
    lambda x: (x + 1).mul_(0.5),
    lambda x: x - x.amax(-1, keepdim=True),
    lambda x: x - x.mean(-1, keepdim=True),
    lambda x: x - x.logsumexp(-1, keepdim=True),
    lambda x: x / (1 + x.var(-1, keepdim=True)),
    lambda x: x * x.square().mean(-1, keepdim=True).add(1).rsqrt(),
    lambda x: functional.layer_norm(x, x.shape[-1:]),
    lambda x: x.softmax(-1),
    lambda x: x.log_softmax(-1),
    lambda x: x.softmax(1),
    lambda x: x.cumsum(-1) / 9,
    lambda x: x.cumsum(0) / 4,
    lambda x: x - x.mean(0),
    lambda x: x - x.mean(),
    lambda x: x + x.sum((0, 1)) / 64,
    lambda x: x.clamp(-1, 1),
    lambda x: x.masked_fill(x > 1, 0),
    lambda x: torch.where(x > 0, x, x / 3),
    lambda x: x + x.detach(),
    lambda x: x.transpose(0, 1).tanh().transpose(0, 1),
    lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    lambda x: x.flatten(0, 1).sin().view(x.shape),
    lambda x: torch.cat(x.chunk(2, -1)[::-1], -1),
    lambda x: torch.cat([x[:, 1:], x[:, :1]], 1),
    lambda x: x * x[..., :1],
    lambda x: x + x[:1],
    lambda x: x + torch.ones_like(x),
    lambda x: x + x.new_zeros(x.shape[-1]),
    lambda x: x * x.topk(2).values.sum(-1, keepdim=True).tanh(),
    lambda x: x.clone().masked_fill_(x < -1, 0),
    lambda x: _with_first_column_doubled(x.clone()),
    lambda x: x + (x @ x.transpose(1, 2)).softmax(-1) @ x,
]


def _with_first_column_doubled(x):
    x[..., 0] *= 2
    return x


def _entropy(logits, labels, **options):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


LOSSES = [
    _entropy,
    lambda z, y: _entropy(z, y, reduction="sum"),
    lambda z, y: _entropy(z, y, reduction="none").square().mean(),
    lambda z, y: _entropy(z, y, label_smoothing=0.1, ignore_index=0),
    lambda z, y: _entropy(z[:, :-1], y[:, 1:]),
    lambda z, y: _entropy(z, y) + z.logsumexp(-1).square().mean(),
    lambda z, y: functional.cross_entropy(z.transpose(1, 2), y),
    lambda z, y: -z.log_softmax(-1).gather(-1, y[..., None]).sum(1).sigmoid().mean(),
    lambda z, y: (z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean(),
    lambda z, y: functional.kl_div(
        z.log_softmax(-1), z.detach().tanh().softmax(-1), reduction="sum"
    ),
    lambda z, y: functional.mse_loss(z, torch.zeros_like(z)),
    lambda z, y: z.abs().mean() + (z.argmax(-1) == y).sum(),
]

OPTIMIZERS = [
    None,
    lambda p: torch.optim.AdamW(p, foreach=True),
    lambda p: torch.optim.AdamW(p, fused=True),
    lambda p: torch.optim.Adam(p, foreach=False),
    lambda p: torch.optim.Adam(p, foreach=True, amsgrad=True, weight_decay=0.1),
    lambda p: torch.optim.SGD(p, 0.01, momentum=0.9, nesterov=True, foreach=True),
    lambda p: torch.optim.SGD(p, 0.01, momentum=0.9, fused=True),
    lambda p: torch.optim.RMSprop(p, 1e-3, foreach=True),
]


def random_step(seed, dtype=torch.float32):
    rng = Random(seed)
    torch.manual_seed(seed)
    batch, length = rng.choice([1, 2, 3, 4, 8]), rng.choice([2, 6, 7, 16, 32])
    width, words = rng.choice([4, 8, 24]), rng.choice([16, 101, 257])
    inputs = torch.randn(batch, length, width, dtype=dtype)
    labels, weights = torch.randint(words, (batch, length)), []

    def weight(*shape):
        weights.append(
            (torch.randn(shape, dtype=dtype) / 4).requires_grad_(not weights or rng.random() < 0.85)
        )
        return weights[-1]

    def linear(columns, rows):
        matrix, bias = weight(rows, columns), weight(rows) if rng.random() < 0.5 else None
        return lambda x: functional.linear(x, matrix, bias)

    def residual(layers):
        return lambda x: x + through(layers, x)

    def through(layers, x):
        for layer in layers:
            x = layer(x)
        return x

    def some():
        return rng.choices(SAME_SHAPE, k=rng.choice([0, 1, 1, 2, 3]))

    layers = [linear(width, width)]
    for _ in range(rng.randint(0, 3)):
        inner = width * rng.choice([1, 4, 16])
        layers += [residual([linear(width, inner), *some(), linear(inner, width)]), *some()]
    layers += [linear(width, words), *some()]
    loss_of, make = rng.choice(LOSSES), rng.choice(OPTIMIZERS)
    trained = [each for each in weights if each.requires_grad]
    optimizer, clips, passes = make and make(trained), rng.random() < 0.3, rng.choice([1, 1, 1, 2])

    def step():
        for _ in range(passes):
            loss = loss_of(through(layers, inputs), labels)
            loss.backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    if rng.random() < 0.8:  # otherwise the optimizer makes its state in the recording
        step()
    with planner.Tape(f"step-{seed}") as tape:
        tape.loss = step()
    return tape.trace
