"""Rewrites AOTAutograd's graphs so that their rowwise regions run as loops over parts."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.utils.checkpoint import CheckpointPolicy

from planner.core import rowwise
from planner.pytorch_internals.compiler import Backend, Rewrites, size_hint
from planner.training.rewrites import loops
from planner.training.rewrites.regions import Loop, find_loops, has_effect, outside_inputs
from planner.training.rewrites.rows import (
    RESHAPES,
    Rows,
    Size,
    is_view,
    name_of,
    operator_of,
    quotient,
    results_of,
    shape_of,
    size_of,
)

aten = torch.ops.aten
_FILLERS = {"new_zeros": 0, "new_ones": 1, "new_full": None}


def in_loops(backend: Backend | None) -> Rewrites:
    """`backend` compiles the body of each loop."""
    return Rewrites(_choose_what_is_saved, partial(_replace_regions, backend=backend))


def _choose_what_is_saved(joint: GraphModule, forward_results: int) -> None:
    """What exists only a part at a time cannot be saved, so the backward pass makes it again."""
    [output] = joint.graph.find_nodes(op="output")
    forward: set[Node] = set()
    pending = [n for n in output.args[0][:forward_results] if isinstance(n, Node)]
    while pending:
        if (node := pending.pop()) not in forward:
            forward.add(node)
            pending += node.all_input_nodes
    # The loops are found in a copy, in which no node has the backward pass among its users.
    alone, copies = Graph(), dict[Node, Node]()
    for node in joint.graph.nodes:
        if node in forward:
            copies[node] = alone.node_copy(node, copies.__getitem__)
    alone.output(map_arg(output.args[0][:forward_results], copies.__getitem__))
    found = find_loops(list(alone.nodes))
    made = {node for loop in found for node in loop.results}
    partial_only = {node for loop in found for node in loop.nodes} - made
    for node, copy in copies.items():
        node.meta.pop("recompute", None)
        node.meta.pop("ac_graph_id", None)
        if copy in partial_only:
            node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}
        elif copy in made:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for node in joint.graph.nodes:  # the results of such a node that only the backward pass takes
        is_partial = name_of(node) == "getitem" and copies.get(node.args[0]) in partial_only
        if is_partial and copies.get(node) not in made:
            node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}


def _drop_idle_operands(graph: Graph) -> None:
    """An operand whose values are never read would have to be whole for nothing."""
    for node in list(graph.nodes):
        name, args = name_of(node), node.args
        if name == "nll_loss_backward" and args[4] != rowwise.MEAN:
            node.update_arg(6, _filled(node, [], 0))
        elif name in _FILLERS:
            value = args[2] if name == "new_full" else _FILLERS[name]
            node.replace_all_uses_with(_filled(node, args[1], value))
            graph.erase_node(node)


def _filled(like: Node, size: Any, value: Any) -> Node:
    [result] = results_of(like)
    options = {"dtype": result.dtype, "device": result.device}
    with like.graph.inserting_before(like), result.fake_mode:  # type: ignore[attr-defined]
        return _add(like.graph, aten.full.default, size, value, **options)


def _replace_regions(module: GraphModule, backend: Backend | None) -> None:
    _drop_idle_operands(old := module.graph)
    module.recompile()
    tangents = [n for n in old.find_nodes(op="placeholder") if n.name.startswith("tangents")]
    if not (found := find_loops(list(old.nodes), tangents)):
        return
    new, made = Graph(), dict[Node, Node]()
    order = {node: at for at, node in enumerate(old.nodes)}
    effects = [node for node in old.nodes if has_effect(node)]

    def whole(node: Node) -> Node:
        missing, pending = set(), [node]
        while pending:
            if (last := pending.pop()) not in made and last not in missing:
                missing.add(last)
                pending += last.all_input_nodes
                pending += effects[: effects.index(last)] if last in effects else []
        for next_node in sorted(missing, key=order.__getitem__):
            made[next_node] = new.node_copy(next_node, made.__getitem__)
        return made[node]

    for node in old.find_nodes(op="placeholder"):
        whole(node)
    for loop in found:
        made |= _call(new, loop, whole, backend)
    for node in [*effects, *old.find_nodes(op="output")]:
        whole(node)
    module.graph = new
    module.recompile()


def _add(graph: Graph, function: Any, *args: Any, **kwargs: Any) -> Node:
    node = graph.call_function(function, args, kwargs)
    node.meta["val"] = function(*map_arg(args, lambda n: n.meta["val"]), **kwargs)
    return node


def _call(
    graph: Graph, loop: Loop, whole: Callable[[Node], Node], backend: Backend | None
) -> dict[Node, Node]:
    region, inside = loop.region, set(loop.nodes)
    given = dict.fromkeys(
        (node, region.splits[user].inputs.get(node))
        for user in loop.nodes
        for node in outside_inputs(user, inside, region)
    )
    tensors = [entry for entry in given if results_of(entry[0])]
    numbers = [entry for entry in given if not results_of(entry[0])]
    key = loops.register(_body(loop, tensors, numbers, backend))
    operands = [whole(node) for node, _ in tensors]
    sizes = [_computed(graph, region.count), *(whole(node) for node, _ in numbers)]
    with results_of(operands[0])[0].fake_mode:  # type: ignore[attr-defined]
        call = _add(graph, torch.ops.planner.in_parts.default, operands, sizes, key)
    return {node: _add(graph, operator.getitem, call, at) for at, node in enumerate(loop.results)}


def _computed(graph: Graph, size: Size) -> Any:
    """A node that gives the size, from those of the values that the graph has so far."""
    if isinstance(size, int) or size.is_number:
        return int(size)
    for node in graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt) and size_of(value) == size:
            return node
        if isinstance(value, torch.Tensor) and size in shape_of(value):
            return _add(graph, aten.sym_size.int, node, shape_of(value).index(size))
    if not (size.is_Add or size.is_Mul):
        return _from_a_multiple(graph, size)
    combine = partial(_add, graph, operator.add if size.is_Add else operator.mul)
    return reduce(combine, [_computed(graph, term) for term in size.args])


def _from_a_multiple(graph: Graph, size: Size) -> Node:
    """A backward pass may be given a flattened batch, and not the length itself."""
    shapes = [shape_of(result) for node in graph.nodes for result in results_of(node)]
    factors = ((side, quotient(side, size)) for shape in shapes for side in shape)
    side, factor = next(entry for entry in factors if isinstance(entry[1], int) and entry[1])
    return _add(graph, operator.floordiv, _computed(graph, side), factor)


def _axis(node: Node, rows: Rows | None, count: Size) -> loops.Axis | None:
    if rows is None:
        return None
    inner = quotient(shape_of(results_of(node)[0])[rows.axis], rows.outer * count)
    return loops.Axis(rows.axis, *(s if isinstance(s, int) else -1 for s in (rows.outer, inner)))


def _body(
    loop: Loop,
    tensors: list[tuple[Node, Rows | None]],
    numbers: list[tuple[Node, Rows | None]],
    backend: Backend | None,
) -> loops.Body:
    region, graph = loop.region, Graph()
    given = {entry: graph.placeholder(f"tensor{at}") for at, entry in enumerate(tensors)}
    total = graph.placeholder("total")
    given |= {entry: graph.placeholder(f"size{at}") for at, entry in enumerate(numbers)}
    count, made = graph.placeholder("count"), dict[Node, Any]()

    def scaled(size: Any) -> Any:
        if size == -1:
            return size
        return graph.call_function(
            operator.floordiv, (graph.call_function(operator.mul, (size, count)), total)
        )

    for node in loop.nodes:
        name, split = name_of(node), region.splits[node]

        def operand(other: Node, user: Node = node) -> Any:
            if other in made and region.passes(other, user):
                return made[other]
            return given[other, region.splits[user].inputs.get(other)]

        target: Any = aten.reshape.default if name in RESHAPES else node.target
        args: list[Any] = list(map_arg(node.args, operand))
        kwargs = dict(map_arg(node.kwargs, operand))
        rows = split.outputs[0]
        if rows and (at := _size_argument(node)) is not None:
            args[at] = [scaled(s) if a == rows.axis else s for a, s in enumerate(args[at])]
        if rows and name == "slice" and _slices_the_rows(node, rows):
            made[node] = args[0]
            continue
        if not rows and name == "mm":
            made[node] = args
            continue
        if not rows and name in ("sum", "mean") and results_of(node)[0].is_floating_point():
            kwargs["dtype"] = torch.promote_types(results_of(node)[0].dtype, torch.float32)
        made[node] = graph.call_function(target, tuple(args), kwargs)
        if not rows and name == "mean":  # each part has its share of it
            made[node] = graph.call_function(aten.mul.Scalar, (made[node], count))
            made[node] = graph.call_function(aten.div.Scalar, (made[node], total))

    results = [
        _result(node, _axis(node, region.rows_of(node), region.count), made[node])
        for node in loop.results
    ]
    values = [made[node] for node in loop.results]
    graph.output([part for v in values for part in (v if isinstance(v, list) else [v])])
    inputs = tuple(_axis(node, rows, region.count) for node, rows in tensors)
    return loops.Body(GraphModule({}, graph), inputs, tuple(results), backend)


def _size_argument(node: Node) -> int | None:
    known = operator_of(node)
    if not known or (is_view(node) and name_of(node) not in (*RESHAPES, "expand")):
        return None
    names = list(known.given(node.args, {}))
    return next((names.index(n) for n in (*rowwise.SIZE_ARGUMENTS, "shape") if n in names), None)


def _slices_the_rows(node: Node, rows: Rows) -> bool:
    dim: Any = node.args[1] if len(node.args) > 1 else 0
    return bool(dim % results_of(node)[0].dim() == rows.axis)


def _result(node: Node, rows: loops.Axis | None, value: Any) -> loops.Result:
    [like] = results_of(node)
    order = sorted(range(like.dim()), key=lambda axis: -size_hint(like.stride(axis)))
    return loops.Result(rows, like.dtype, tuple(order), isinstance(value, list))
