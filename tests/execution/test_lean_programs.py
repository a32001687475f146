"""Generated programs with views, in-place writes, random numbers and changing state."""

import random
from contextlib import suppress

import pytest
import torch

import planner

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


def program(seed):
    state = torch.arange(256.0).view(16, 16) / 256

    def step(x):
        choices, values = random.Random(seed), [x, state]
        for _ in range(60):
            operands = choices.choice(values[-3:]), choices.choice(values)
            if choices.random() < 0.3:
                choices.choice(WRITERS[:5] if operands[0] is state else WRITERS)(*operands)
            else:
                values.append(choices.choice(MAKERS)(*operands))
        total = x * 0
        for value in reversed(values):  # as a backward pass would
            total = total.tanh() + value
        return total, values[len(values) // 2]

    return step, state


def outcome(seed, prepare):
    torch.manual_seed(seed)
    (step, state), inputs = program(seed), [torch.rand(16, 16) for _ in range(3)]
    step = prepare(step, inputs[0])
    return [step(x) for x in inputs], inputs, state, torch.rand(1)


@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 30), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize(
    ("strategy", "budget"),
    [("sharing", None), ("naive", "400%"), ("dtr", "70%"), ("remat", "60%")],
)
def test_a_planned_program_does_what_the_plain_one_does(strategy, budget, seeds):
    def optimized(step, x):
        return planner.optimize(step, x, strategy=strategy, budget=budget)

    planned = 0
    for seed in seeds:
        with suppress(planner.BudgetError):
            got, wanted = outcome(seed, optimized), outcome(seed, lambda step, _: step)
            torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
            planned += 1
    assert planned >= len(seeds) / 2
