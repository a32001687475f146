"""A made-up training step of any depth."""

import random

from tests.support.traces import op, trace_of


def residual_training(layers, seed=0):
    """Two operators a layer forward, with a shortcut, and two backward."""
    rng = random.Random(seed)
    buffers, ops = [{"id": "x0", "size": 4096}], []

    def add(name, inputs, output):
        buffers.append({"id": output, "size": rng.randrange(1000, 9000)})
        ops.append(op(name, inputs, output, cost=rng.randrange(1, 1000)))

    for i in range(layers):
        add("branch", f"x{i}", f"h{i}")
        add("join", f"x{i} h{i}", f"x{i + 1}")
    add("loss", f"x{layers}", f"dx{layers}")
    for i in reversed(range(layers)):
        add("join_backward", f"dx{i + 1} h{i}", f"dh{i}")
        add("branch_backward", f"dx{i + 1} dh{i} x{i}", f"dx{i}")
    buffers[-1]["keep"] = True
    return trace_of(buffers, ops, name=f"residual-{layers}")
