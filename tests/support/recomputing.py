"""Traces and shortcuts for the tests of recompute strategies."""

import random

import numpy as np

import planner
from planner.core.columns import Lists
from planner.core.tables import Buffers, Ops
from tests.support import corpus
from tests.support.traces import op, trace_of

RECOMPUTERS = ["checkpoint", "dtr", "dtr-online", "remat"]
RECORDED = sorted(path.name for path in (corpus.ROOT / "traces").glob("*.json"))


def result_of(trace, strategy, budget=None, budget_on="live", **more):
    report = planner.evaluate(trace, strategy, budget, budget_on=budget_on, replay="off", **more)
    return report.traces[0].results[0]


def budgets_of(name):
    """The corpus's budgets for a DTR log, each with its reference figures."""
    return corpus.EXPECTED[name]["budgets"]


def chain_training(layers):
    """A chain forward, then a chain backward that reads each activation. Built as columns."""
    rng, count = np.random.default_rng(0), 2 * layers
    made = np.arange(1, count + 1)
    backward = np.column_stack([made[layers:] - 1, count - made[layers:]]).ravel()
    inputs = Lists.from_lengths([1] * layers + [2] * layers, np.r_[made[:layers] - 1, backward])
    buffers = Buffers.of(
        list(map(str, range(count + 1))),
        size=512 * rng.integers(1, 9, count + 1),
        keep=np.arange(count + 1) == count,
    )
    outputs, cost = Lists.from_lengths([1] * count, made), rng.integers(1, 1000, count)
    ops = Ops.of(["layer"] * count, inputs=inputs, outputs=outputs, cost=cost)
    return planner.Trace(buffers, ops, name="chain")


def small_graph(seed):
    """Ten operators with random edges, of which some run once and some are read much later."""
    rng = random.Random(seed)
    buffers, ops = [{"id": "b0", "size": rng.randint(1, 4)}], []
    for i in range(1, 11):
        inputs = {f"b{i - 1}"} if rng.random() < 0.8 else set()
        inputs |= {f"b{rng.randrange(i)}" for _ in range(rng.choice([0, 0, 1]))}
        inputs |= {f"b{11 - i}"} if i > 5 else set()
        buffers.append({"id": f"b{i}", "size": rng.randint(1, 9), "keep": i == 10})
        cost, once = rng.randint(1, 20), rng.random() < 0.1
        ops.append(op("op", " ".join(sorted(inputs)), f"b{i}", cost, recomputable=not once))
    return trace_of(buffers, ops)
