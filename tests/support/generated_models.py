"""Seeded random models, and random ways to train them."""

import random

import torch
from torch import nn
from torch.nn import functional

WIDTH, WORDS = 16, 200


def _written_through_a_view(x):
    x = x * 1
    x[..., : x.shape[-1] // 2].mul_(2)
    return x


def _gated(x):
    first, second = x.chunk(2, -1)
    return torch.cat([first * second.sigmoid(), second], -1)


def _by_heads(x):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    return heads.softmax(-1).transpose(1, 2).flatten(2)


ROWWISE = [
    functional.gelu,
    torch.tanh,
    _gated,
    _by_heads,
    _written_through_a_view,
    lambda x: (x + 1).relu_(),
    lambda x: functional.layer_norm(x, x.shape[-1:]),
    lambda x: x * x.square().mean(-1, keepdim=True).add(1).rsqrt(),
    lambda x: x.flatten(0, 1).sin().view(x.shape),
    lambda x: x * torch.linspace(1, 2, x.shape[1], device=x.device)[:, None],
    lambda x: x - x.amax(-1, keepdim=True).detach(),
    lambda x: functional.dropout(x, 0.1),
]
MIXING = [
    lambda x: x - x.mean(1, keepdim=True),
    lambda x: x + x.roll(1, 1),
    lambda x: x.cumsum(1) / x.shape[1],
    lambda x: x.softmax(1) + x,
    lambda x: x + functional.pad(x[:, 1:], (0, 0, 0, 1)),
    lambda x: x / x.abs().mean(),
    lambda x: x + x.flip(0),
    lambda x: x.transpose(0, 1).reshape(x.shape),
    lambda x: functional.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True)[:, 0],
]


class Block(nn.Module):
    def __init__(self, inner, outer):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 6 * WIDTH), nn.Linear(6 * WIDTH, WIDTH)
        self.inner, self.outer = inner, outer
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        hidden = self.up(self.outer(x))
        for function in self.inner:
            hidden = function(hidden)
        self.calls += 1
        return x + self.down(hidden) / (self.calls + 1)


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        choose = random.Random(seed)
        torch.manual_seed(seed)
        inner = choose.choices(ROWWISE * 4 + MIXING, k=choose.randint(1, 3))
        outer = choose.choice(ROWWISE + MIXING)
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList(Block(inner, outer) for _ in range(choose.choice([1, 2, 5])))
        self.calls, self.has_loss = choose.choice([1, 1, 2]), choose.random() < 0.5
        self.accumulates = choose.random() < 0.3
        if choose.random() < 0.3:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        logits = self.head(x)
        return loss_of(logits, tokens) if self.has_loss and self.calls == 1 else logits


def loss_of(logits, tokens):
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def train(seed, wrap, device, lengths=(64, 64, 64)):
    """The losses and the last weights, on the host. `wrap` takes the model and its optimizer."""
    model = Model(seed).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    wrapped, losses = wrap(model, optimizer), []
    torch.manual_seed(seed)
    for length in lengths:
        for _ in range(1 + model.accumulates):
            batches = torch.randint(WORDS, (model.calls, 4, length)).to(device)
            results = [(wrapped(tokens), tokens) for tokens in batches]
            loss = sum(r if r.dim() == 0 else loss_of(r, tokens) for r, tokens in results)
            del results
            loss.backward()
            losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return torch.tensor(losses), [value.cpu() for value in model.state_dict().values()]
