"""Seeded packing problems of any size, shaped like those that real programs make."""

import random

import numpy as np

from planner import Trace
from planner.core.tables import Buffers

KiB = 2**10


def from_columns(start, end, size, name="problem", **columns):
    ids = [f"b{row}" for row in range(len(size))]
    return Trace(Buffers.of(ids, start=start, end=end, size=size, **columns), name=name)


def _tensor_sizes(rng, rows):
    return rng.choice([1, 2, 3, 4, 6], rows) * 4 * KiB << rng.integers(0, 9, rows)


def _step(rng, buffers):
    """Time is counted in births. A third of the buffers wait for the backward pass."""
    start = np.arange(buffers)
    end = start + 1 + rng.geometric(0.4, buffers)
    saved = (start < buffers // 2) & (rng.random(buffers) < 2 / 3)
    end[saved] = buffers - start[saved] + rng.integers(0, 8, saved.sum())
    parameter_gradient = (start >= buffers // 2) & (rng.random(buffers) < 0.1)
    end[parameter_gradient] = buffers + 8
    return start, np.minimum(end, buffers + 8), _tensor_sizes(rng, buffers)


def deep_step(buffers, seed=0):
    """One training step of a very deep model: nearly nested lifetimes, among short ones."""
    return from_columns(*_step(np.random.default_rng(seed), buffers), name="deep-step")


def micro_batches(buffers, seed=0, batch=1000):
    """Steps of differing sequence length over shared weights, each overlapping the next."""
    rng = np.random.default_rng(seed)
    weights = min(100, buffers // 10)
    start, end, size = _step(rng, batch)
    number, row = np.divmod(np.arange(buffers - weights), batch)
    scale = rng.integers(4, 9, number[-1] + 1)[number]
    start, end = start[row] + number * batch, end[row] + number * batch
    return from_columns(
        np.concatenate([np.zeros(weights, int), start]),
        np.concatenate([np.full(weights, end.max()), end]),
        np.concatenate([_tensor_sizes(rng, weights), size[row] * scale // 8]),
        name="micro-batches",
    )


def scattered(buffers, seed=0, mean_life=20):
    """Lifetimes with no structure."""
    rng = np.random.default_rng(seed)
    start = np.sort(rng.integers(0, buffers, buffers))
    end = start + rng.geometric(1 / mean_life, buffers)
    return from_columns(start, end, _tensor_sizes(rng, buffers), name="scattered")


def jigsaw(buffers, seed=0, missing=0.05, arena=1024 * KiB):
    """A full arena cut into pieces, a share of which is left out. It fits `arena` again."""
    rng = random.Random(seed)
    pieces = [(0, 1000, arena // KiB)]
    while len(pieces) * (1 - missing) < buffers:
        weights = [((end - start) * size) ** 0.5 for start, end, size in pieces]
        [chosen] = rng.choices(range(len(pieces)), weights)
        start, end, size = pieces[chosen]
        if end - start < 3 or size < 3:
            continue
        early, late = sorted(rng.sample(range(start + 1, end), 2))
        low, high = sorted(rng.sample(range(1, size), 2))
        in_time = [(start, early, size), (early, end, size)]
        in_space = [(start, end, low), (start, end, size - low)]
        pinwheel = [(start, late, low), (late, end, high), (early, late, high - low)]
        pinwheel += [(early, end, size - high), (start, early, size - low)]
        pieces[chosen : chosen + 1] = rng.choices([in_time, in_space, pinwheel], [3, 3, 1])[0]
    start, end, size = np.array(rng.sample(pieces, buffers)).T
    return from_columns(start, end, size * KiB, name="jigsaw")


def mirrored(trace, seed=0):
    """The same problem with time running backwards and its rows shuffled."""
    buffers = trace.buffers
    rows = np.random.default_rng(seed).permutation(len(buffers))
    start, end = buffers.end.max() - buffers.end[rows], buffers.end.max() - buffers.start[rows]
    return from_columns(start, end, buffers.size[rows], name=f"{trace.name}-mirrored")


def chained(trace, times):
    """The problem repeated, each copy beginning before the last has ended: many equal peaks."""
    buffers = trace.buffers
    shift = np.arange(times)[:, None] * (np.ptp(buffers.start) * 9 // 10)
    start, end = (buffers.start + shift).ravel(), (buffers.end + shift).ravel()
    return from_columns(start, end, np.tile(buffers.size, times), name=f"{trace.name}-chained")
