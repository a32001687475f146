"""Keeps a backward pass from reading an input after the forward pass has changed it.

PyTorch's partitioner may save such an input, or a view of it, and compute from it again.
"""

import torch
from torch.fx import GraphModule, Node

from planner.pytorch_internals.compiler import Rewrites
from planner.training.rewrites.rows import is_view, name_of, results_of, source_of


def saving_old_values() -> Rewrites:
    counts: list[int] = []

    def half(module: GraphModule) -> None:
        if counts:  # the forward graph comes first
            _copy_what_is_saved(module, counts.pop())

    return Rewrites(lambda _, forward_results: counts.append(forward_results), half)


def _copy_what_is_saved(module: GraphModule, forward_results: int) -> None:
    graph = module.graph
    written = {source_of(node) for node in graph.nodes if name_of(node) == "copy_"}
    if not written:
        return
    [output] = graph.find_nodes(op="output")
    first = next(node for node in graph.nodes if node.op != "placeholder")

    def base_of(node: Node) -> Node:
        return base_of(source_of(node)) if is_view(node) else node

    def copied(node: Node) -> Node:
        if is_view(node):
            source = copied(source_of(node))
            with graph.inserting_before(output):
                return graph.node_copy(node, lambda n: source if n is source_of(node) else n)
        with graph.inserting_before(first), results_of(node)[0].fake_mode:  # type: ignore[attr-defined]
            copy = graph.call_function(torch.ops.aten.clone.default, (node,))
            copy.meta["val"] = node.meta["val"].clone()
        return copy

    results = list(output.args[0])
    for at, saved in enumerate(results[forward_results:], forward_results):
        if (
            isinstance(saved, Node)
            and base_of(saved).op == "placeholder"
            and base_of(saved) in written
        ):
            results[at] = copied(saved)
    output.args = (tuple(results),)
    module.recompile()
