"""Finding the heads in a graph of Dynamo's, and cutting the graph so that they run eagerly.

A *head* is a product that widens its rows beyond what any product reads, and that no other product
follows. In eager code its result can be deferred, and then serves readers outside the call too.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.nn import functional

from planner.pytorch_internals.compiler import Traced, symbol_of
from planner.pytorch_internals.eager import ENTER_AUTOCAST, EXIT_AUTOCAST, SET_GRAD_ENABLED

WIDENING = 2
_PRODUCTS = (functional.linear, torch.matmul, operator.matmul, torch.mm, "matmul", "mm")
_HEAVY = ("linear", "matmul", "mm", "einsum", "conv", "attention", "checkpoint", "function_apply")


@dataclass(frozen=True)
class Heads:
    products: list[Node]
    readers: set[Node]  # those, and all that is computed from them
    is_exposed: bool  # the graph returns their result and no loss made of it

    def elements(self, examples: Sequence[Any], args: Sequence[Any]) -> int:
        """Of the largest result, in a call with these arguments."""
        pairs = zip(examples, args, strict=True)
        sizes = {symbol_of(e): a for e, a in pairs if isinstance(e, torch.SymInt)}
        counts = (_example(product).numel() for product in self.products)
        return max(n if isinstance(n, int) else int(symbol_of(n).subs(sizes)) for n in counts)

    @property
    def itemsize(self) -> int:
        return int(_example(self.products[0]).element_size())


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _is_heavy(node: Node) -> bool:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return (
        node.op.startswith("call")
        and name != "logsumexp"
        and any(name.endswith(word) or name.startswith(word) for word in _HEAVY)
    )


def _widens(node: Node) -> bool:
    if node.op == "placeholder" or node.target not in _PRODUCTS or len(node.args) < 2:
        return False
    rows, weight, result = map(_example, (*node.args[:2], node))
    if not all(isinstance(t, torch.Tensor) for t in (rows, weight, result)) or weight.dim() != 2:
        return False
    widths = rows.shape[-1], result.shape[-1]
    sizes_are_known = all(not isinstance(s, torch.SymInt) or s.node.hint for s in result.shape)
    return sizes_are_known and rows.dim() > 1 and _hint(widths[1]) >= WIDENING * _hint(widths[0])


def _hint(size: Any) -> int:
    return int(size if isinstance(size, int) else size.node.hint)


def find_heads(module: GraphModule) -> Heads | None:
    leads_on: set[Node] = set()  # to another product
    for node in reversed(module.graph.nodes):
        if any(user in leads_on or _is_heavy(user) for user in node.users):
            leads_on.add(node)
    products = [node for node in module.graph.nodes if node not in leads_on and _widens(node)]
    read = (
        _example(node.args[0])
        for node in module.graph.nodes
        if node.target is functional.linear and node.args
    )
    widest = max((_hint(rows.shape[-1]) for rows in read), default=0)
    products = [node for node in products if _hint(_example(node).shape[-1]) > widest]
    if not products:
        return None
    readers = set(products)
    for node in module.graph.nodes:
        if node.op != "output" and readers.intersection(node.all_input_nodes):
            readers.add(node)
    [output] = module.graph.find_nodes(op="output")
    returned = [_example(node) for node in output.all_input_nodes if node in readers]
    has_loss = any(isinstance(t, torch.Tensor) and t.dim() == 0 for t in returned)
    width = min(_hint(_example(product).shape[-1]) for product in products)
    has_wide = any(
        isinstance(t, torch.Tensor)
        and any(isinstance(s, int) and s >= width / WIDENING for s in t.shape[1:])
        for t in returned
    )
    return Heads(products, readers, has_wide and not has_loss)


def cut(traced: Traced, heads: Heads, compiled: Callable[[Traced], Callable[..., Any]]) -> Any:
    """The graph as eager code, which calls what `compiled` makes of each stretch between heads."""
    module = traced.module
    nodes = [node for node in module.graph.nodes if node.op.startswith("call")]
    eager = set(heads.readers)
    for _, group in groupby(nodes, heads.readers.__contains__):
        stretch = set(group)
        for node in stretch:  # a compiled piece must leave autocast as it found it
            if node.target in (ENTER_AUTOCAST, EXIT_AUTOCAST):
                partners = node.users if node.target is ENTER_AUTOCAST else node.all_input_nodes
                eager |= set() if stretch.issuperset(partners) else {node}
    outer, made = Graph(), dict[Node, Node]()
    for node in module.graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            made[node] = outer.node_copy(node)
    examples = dict(zip(module.graph.find_nodes(op="placeholder"), traced.examples, strict=True))
    for is_eager, group in groupby(nodes, eager.__contains__):
        stretch_nodes = list(group)
        piece = None if is_eager else _piece(traced, stretch_nodes, examples)
        if piece is None:
            for node in stretch_nodes:
                made[node] = outer.node_copy(node, made.__getitem__)
            continue
        inner, inputs, results = piece
        call = outer.call_function(_calling(compiled(inner)), tuple(made[n] for n in inputs))
        made |= {
            n: outer.call_function(operator.getitem, (call, at)) for at, n in enumerate(results)
        }
        for node in [node for node in stretch_nodes if node.target is SET_GRAD_ENABLED][-1:]:
            outer.node_copy(node)
    outer.node_copy(module.graph.find_nodes(op="output")[0], made.__getitem__)
    return GraphModule(module, outer).forward


def _calling(function: Callable[..., Any]) -> Callable[..., Any]:
    def piece(*args: Any) -> Any:
        return function(*args)

    return piece


def _piece(
    traced: Traced, nodes: list[Node], examples: dict[Node, Any]
) -> tuple[Traced, list[Node], list[Node]] | None:
    inside = set(nodes)
    read = dict.fromkeys(n for node in nodes for n in node.all_input_nodes if n not in inside)
    sizes = [node for node, example in examples.items() if isinstance(example, torch.SymInt)]
    inputs = list(dict.fromkeys([*sizes, *(n for n in read if n.op != "get_attr")]))
    results = [node for node in nodes if not inside.issuperset(node.users)]
    crossing = (_example(node) for node in [*inputs, *results] if node not in examples)
    if not any(map(_is_heavy, nodes)) or not all(
        isinstance(value, torch.Tensor | torch.SymInt) for value in crossing
    ):
        return None
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, copy in copies.items():
        copy.meta["example_value"] = _example(node)
    for node in [*(n for n in read if n.op == "get_attr"), *nodes]:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in results))
    given = [examples[n] if n in examples else traced.like(_example(n)) for n in inputs]
    return traced.piece(GraphModule(traced.module, graph), given), inputs, results
