"""Train a small NumPy network whose every tensor lives in one planned block."""

from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np

import planner

WIDTHS = [8, 64, 64, 64, 64, 1]
LAYERS = len(WIDTHS) - 1
STEPS = planner.TensorPool.layer_steps(LAYERS)
BATCH = 256


def request_tensors() -> planner.TensorPool:
    """Layer i computes `a{i+1} = tanh(a{i} @ w{i})`."""
    pool = planner.TensorPool("mlp")
    pool.placeholder("a0", (BATCH, WIDTHS[0]), batched=True)
    for i, (before, after) in enumerate(pairwise(WIDTHS)):
        layer = STEPS[i]
        pool.request(
            f"w{i}", (before, after), "permanent", layer, requires_grad=True, kind="parameter"
        )
        pool.request(
            f"a{i + 1}", (BATCH, after), "forward|gradient", layer, requires_grad=True, batched=True
        )
        pool.extend(f"a{i + 1}:grad", "derivative", layer)
        if i > 0:  # this layer reads its input twice, and writes the input's gradient
            pool.extend(f"a{i}:grad", "derivative", layer)
            pool.extend(f"a{i}", steps=[layer.forward])
    return pool


def train(
    t: Mapping[str, np.ndarray] | planner.TensorPool,
    target: np.ndarray,
    begin_step: Callable[[int], None],
) -> list[float]:
    random, losses = np.random.default_rng(1), []
    for i in range(LAYERS):
        t[f"w{i}"][:] = random.normal(0, WIDTHS[i] ** -0.5, t[f"w{i}"].shape)
    for _ in range(50):
        for i in range(LAYERS):
            begin_step(STEPS[i].forward)
            np.matmul(t[f"a{i}"], t[f"w{i}"], out=t[f"a{i + 1}"])
            np.tanh(t[f"a{i + 1}"], out=t[f"a{i + 1}"])
        for i in reversed(range(LAYERS)):
            output, gradient = t[f"a{i + 1}"], t[f"a{i + 1}:grad"]
            begin_step(STEPS[i].gradient)
            if i == LAYERS - 1:
                losses.append(float(np.mean((output - target) ** 2)))
                gradient += 2 * (output - target) / BATCH
            gradient *= 1 - output**2
            t[f"w{i}:grad"][:] += t[f"a{i}"].T @ gradient
            begin_step(STEPS[i].derivative)
            if i > 0:
                t[f"a{i}:grad"][:] += gradient @ t[f"w{i}"].T
            begin_step(STEPS[i].apply)
            t[f"w{i}"][:] -= 0.1 * t[f"w{i}:grad"]
    return losses


def main() -> None:
    inputs = np.random.default_rng(0).normal(size=(BATCH, WIDTHS[0])).astype(np.float32)
    target = np.tanh(inputs[:, :1] - inputs[:, 1:2])

    pool = request_tensors()
    pool.finalize(strategy="pack", alignment=64)
    pool.allocate()
    pool.bind("a0", inputs)
    apart = {name: pool[name].copy() for name in pool.to_trace().buffers.ids}
    losses = train(pool, target, pool.begin_step)

    def zero_gradients(step: int) -> None:
        for name, array in apart.items():
            if step == 0 and name.endswith(":grad"):
                array.fill(0)

    assert losses == train(apart, target, zero_gradients)
    assert all((pool[f"w{i}"] == apart[f"w{i}"]).all() for i in range(LAYERS))
    separate_bytes = sum(array.nbytes for array in apart.values()) - inputs.nbytes
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}, the same as with separate arrays")
    print(f"{pool.size_bytes} bytes in place of {separate_bytes}; minimum {pool.minimum_bytes}")


if __name__ == "__main__":
    main()
