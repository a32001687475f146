import numpy as np

from planner import Trace
from planner.core.tables import Buffers
from planner.strategies.registry import choose
from planner.strategies.solving import make_request
from tests.support.plain_pool_stack import plain_pool_stack


def planning(count):
    """Mostly short lifetimes, and a tenth that pin the stack as saved activations do."""
    random = np.random.default_rng(0)
    start = np.arange(count)
    longest = np.where(random.random(count) < 0.1, count // 4, 20)
    end = start + random.integers(1, longest + 1)
    size = 512 * random.integers(1, 200, count)
    trace = Trace(Buffers.of([str(i) for i in range(count)], size=size, start=start, end=end))
    request, choice = make_request(trace), choose("pool-stack")
    _ = trace.digest
    rows = list(zip(size.tolist(), start.tolist(), end.tolist(), strict=True))
    return (lambda: choice.strategy.run(request, choice.options).plan), rows


def test_against_plain_python(gates):
    plan_it, rows = planning(gates.size(10_000, 500))
    plan, ours = gates.ours(plan_it, rounds=20)
    offsets, plain = gates.other(lambda: plain_pool_stack(rows))
    assert plan.offset.tolist() == offsets
    gates.at_least("pool-stack, speed-up over plain Python on 10,000 buffers", plain / ours, 30)


def test_growth(gates):
    _, large = gates.ours(planning(gates.size(1_000_000, 1000))[0])
    _, small = gates.other(planning(gates.size(100_000, 100))[0], rounds=5)
    gates.show(f"pool-stack, a million buffers: {large:.3f} s")
    gates.at_most("pool-stack, growth from 100,000 buffers to a million", large / small, 15)
