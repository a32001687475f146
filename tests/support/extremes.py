"""Traces that are extreme in one way each, for tests of time limits, Ctrl-C and growth."""

from random import Random

from tests.support.recomputing import chain_training
from tests.support.traces import op, spans, trace_of


def _sized(names, rng):
    return [{"id": name, "size": 512 * rng.randint(1, 1000)} for name in names]


def long_chain(count):
    return chain_training(count // 2)


def many_outputs(count):
    """One operator makes everything, as `unbind` does, and each part is read after a peak."""
    rng, parts = Random(0), [f"part{i}" for i in range(count)]
    buffers = [*_sized(["x", *parts], rng), {"id": "wide", "size": 256_000 * count}]
    ops = [op("unbind", "x", " ".join(parts)), op("widen", "", "wide")]
    return trace_of(buffers, ops + [op("use", part, cost=rng.randint(1, 999)) for part in parts])


def many_inputs(count):
    """One operator reads everything and writes it in place, as a fused optimizer does."""
    rng = Random(0)
    weights, grads, scaled = ([f"{kind}{i}" for i in range(count)] for kind in "wgs")
    buffers = [{"id": name, "size": 512} for name in weights] + _sized(grads, rng)
    buffers += [
        {"id": name, "size": grad["size"], "overwrites": grad["id"]}
        for name, grad in zip(scaled, buffers[count:], strict=True)
    ]
    buffers.append({"id": "wide", "size": 256_000 * count})
    ops = [op("grad", w, g, rng.randint(1, 999)) for w, g in zip(weights, grads, strict=True)]
    ops += [op("widen", "", "wide"), op("clip", " ".join(grads), " ".join(scaled))]
    step = op("step", " ".join(weights + scaled), updates=weights, repeat_skips_updates=True)
    return trace_of(buffers, [*ops, step])


def many_readers(count):
    """Every operator reads one storage, as attention reads a mask, through ever deeper views."""
    rng, layers = Random(0), count // 3
    buffers = _sized(["v0", *(f"a{i}" for i in range(layers))], rng)
    buffers += [{"id": f"v{i + 1}", "view_of": f"v{i}"} for i in range(layers)]
    ops = [op("mask", "", "v0")]
    for i in range(layers):
        ops += [op("view", f"v{i}", f"v{i + 1}"), op("layer", f"v{i + 1}", f"a{i}", 100)]
    ops += [op("backward", f"a{i} v{i + 1}", cost=100) for i in reversed(range(layers))]
    return trace_of(buffers, ops)


def unequal_spans(count):
    """Lifetimes alone, of which a third are live together, and no two of one size."""
    rng = Random(0)
    ends = (sorted(rng.sample(range(count), 2)) for _ in range(count))
    return spans(*((rng.randint(1, 10**9), start, end) for start, end in ends))


SHAPES = [long_chain, many_outputs, many_inputs, many_readers]
