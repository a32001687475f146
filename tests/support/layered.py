"""Random layered graphs, after the description in Gagrani et al., 2022 (arXiv 2207.05899)."""

from itertools import pairwise
from random import Random

from tests.support.traces import op, trace_of

SIZES = [(500, 500), (1000, 1000), (3000, 1000), (5000, 1000)]  # means and deviations


def layered_graph(nodes, seed=0, width=0.35, edge_density=0.2, skip_density=0.14):
    """Each node reads a run of neighbours in the layer before, and a few edges skip layers."""
    rng, layers, count = Random(seed), [], 0
    mean = nodes / (nodes * (1 / width - 1)) ** 0.5
    while count < nodes:
        size = min(max(round(mean * rng.uniform(0.25, 1.75)), 1), nodes - count)
        layers.append(range(count, count + size))
        count += size

    inputs = [set() for _ in range(nodes)]
    for upper, lower in pairwise(layers):
        wide, narrow = sorted((upper, lower), key=len, reverse=True)
        reach = round(1 + edge_density * (len(narrow) - 1) + rng.uniform(-0.5, 0.5))
        for i, node in enumerate(wide):
            first = round(i / max(len(wide) - 1, 1) * (len(narrow) - reach))
            for other in narrow[first : first + reach]:
                inputs[max(node, other)].add(min(node, other))
    for _ in range(round(sum(map(len, inputs)) * skip_density / (1 - skip_density))):
        source = rng.randrange(len(layers) - 2)
        target, place = rng.randrange(source + 2, len(layers)), rng.random()
        there = min(place + 0.2 * rng.random(), 0.999)
        reader = layers[target][int(there * len(layers[target]))]
        inputs[reader].add(layers[source][int(place * len(layers[source]))])

    buffers, ops = [], []
    for layer in layers:
        size = max(rng.gauss(*rng.choice(SIZES)), 100)
        for node in rng.sample(layer, len(layer)):
            buffers.append({"id": str(node), "size": int(size * rng.uniform(0.7, 1.3))})
            reads = " ".join(map(str, sorted(inputs[node])))
            ops.append(op("node", reads, str(node), rng.randint(1, 1000)))
    return trace_of(buffers, ops, name=f"layered-{nodes}")
