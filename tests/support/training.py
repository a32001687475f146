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


def training_with_weights(layers, seed=0):
    """Five operators a layer. The backward pass reads the view of each weight that the forward pass
    made, and the updates, each with a state of its own, come last."""
    rng = random.Random(seed)
    buffers, ops, updates = [{"id": "x0", "size": 2048, "kind": "input"}], [], []
    for i in range(layers):
        size, cost = rng.randrange(1000, 9000), rng.randrange(100, 1000)
        buffers += [
            {"id": f"w{i}", "size": size, "kind": "parameter"},
            {"id": f"t{i}", "view_of": f"w{i}"},
        ]
        buffers += [{"id": f"m{i}", "size": 2 * size, "kind": "optimizer-state"}]
        buffers += [{"id": f"dw{i}", "size": size, "kind": "parameter-gradient"}]
        buffers += [{"id": name, "size": 2048} for name in (f"x{i + 1}", f"dx{i}")]
        ops += [op("t", f"w{i}", f"t{i}", 0), op("layer", f"x{i} t{i}", f"x{i + 1}", cost)]
        updates.append(op("update", f"w{i} m{i} dw{i}", "", 50, updates=[f"w{i}", f"m{i}"]))
    buffers.append({"id": f"dx{layers}", "size": 2048})
    ops.append(op("loss", f"x{layers}", f"dx{layers}", 100))
    for i in reversed(range(layers)):
        ops.append(op("weight_backward", f"dx{i + 1} x{i}", f"dw{i}", ops[2 * i + 1]["cost"]))
        ops.append(op("input_backward", f"dx{i + 1} t{i}", f"dx{i}", ops[2 * i + 1]["cost"]))
    return trace_of(buffers, ops + updates, name=f"weights-{layers}")
