"""Generated programs with views, in-place writes, random numbers, changing state and branches."""

import random
from contextlib import suppress
from functools import partial

import pytest
import torch

import planner

pytestmark = pytest.mark.filterwarnings("ignore:.*(not in its plan|Calls like this one)")

MAKERS = [
    lambda a, b: a + b,
    lambda a, b: (a @ b).tanh(),
    lambda a, b: a * a.T,
    lambda a, b: a.clone(),
    lambda a, b: a.T,
    lambda a, b: a[:1].expand(16, 16) - b,
    lambda a, b: torch.cat([a[:8], b[8:]]),
    lambda a, b: torch.rand_like(a) * b,
    lambda a, b: a.max(0, keepdim=True).values + b.sum() * b,
    lambda a, b: a.double().softmax(1).float().add(b),
]
WRITERS = [
    lambda a, b: a.sin_(),
    lambda a, b: a[4:].mul_(0.5),
    lambda a, b: a[:8].copy_(a[8:].clone()),
    lambda a, b: a.add_(b.cos()),
    lambda a, b: a[:, 3].uniform_(),
    lambda a, b: a.t_(),
    lambda a, b: torch._foreach_mul_([a, b], 0.75),
    lambda a, b: torch.mul(b.cos(), 2, out=a),
]
# What a call may do on the side, to any tensor that it holds.
DETOURS = [
    lambda a, b, kept: kept.append(a),
    lambda a, b, kept: kept.append(torch.tensor(a.tolist())),
    lambda a, b, kept: kept.append((a * b).sum()),
    lambda a, b, kept: a.mul_(0.5),
    lambda a, b, kept: a.numpy().fill(0.25),
    lambda a, b, kept: kept.append(a[a > 0.3].sum()),
]
LENGTH = 60


def program(seed, writes):
    state, kept = torch.arange(256.0).view(16, 16) / 256, []

    def step(x, path):
        choices, values = random.Random(seed), [x, state]
        detours = random.Random(seed * 100 + path)
        turn = detours.randrange(2 * LENGTH) if path else None

        def maybe_detour(at):
            if at == turn:
                detours.choice(DETOURS)(detours.choice(values), detours.choice(values), kept)

        for at in range(LENGTH):
            maybe_detour(at)
            operands = choices.choice(values[-3:]), choices.choice(values)
            if choices.random() < writes:
                choices.choice(WRITERS[:5] if operands[0] is state else WRITERS)(*operands)
            else:
                values.append(choices.choice(MAKERS)(*operands))
        total = x * 0
        for at, value in enumerate(reversed(values)):  # as a backward pass would
            maybe_detour(LENGTH + at)
            total = total.tanh() + value
        return total, values[len(values) // 2]

    return step, state, kept


def outcome(seed, prepare):
    torch.manual_seed(seed)
    paths = [0, 0, 1, 0, 1, 2, 1, 2, 0, 2]
    inputs = [torch.rand(16, 16) for _ in paths]
    step, state, kept = program(seed, writes=0.3 if seed % 2 else 0.05)
    step = prepare(step)
    return list(map(step, inputs, paths)), inputs, state, kept, torch.rand(1)


@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 30), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize(
    ("strategy", "budget"),
    [("sharing", None), ("naive", "400%"), ("dtr", "70%"), ("remat:effort=0.02", "60%")],
)
def test_a_planned_program_does_what_the_plain_one_does(strategy, budget, seeds):
    optimized = partial(planner.optimize, strategy=strategy, budget=budget)
    planned = 0
    for seed in seeds:
        with suppress(planner.BudgetError):
            got, wanted = outcome(seed, optimized), outcome(seed, lambda step: step)
            torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
            planned += 1
    assert planned >= len(seeds) / 2
