"""Finding a model's output projection and loss in Dynamo's graph, and splitting them by rows."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.nn import functional

from planner.core import rowwise
from planner.execution.pytorch.compile.lazy_logits import LazyLogits
from planner.execution.pytorch.compile.split_loss import Tail, register, split_loss
from planner.pytorch_internals.compiler import size_hint

_CASTS = ("float", "double", "bfloat16", "half", "to", "type", "type_as", "contiguous", "clone")
_RESHAPES = ("view", "reshape", "flatten", "squeeze", "unsqueeze")
_OUT_OF_PLACE: dict[Any, Any] = {
    operator.itruediv: operator.truediv,
    operator.imul: operator.mul,
    operator.iadd: operator.add,
    operator.isub: operator.sub,
}


@dataclass
class Loss:
    """A cross entropy, and the steps that lead to it from the projection, in order."""

    node: Node
    arguments: dict[str, Any]
    chain: list[Node] = field(default_factory=list)
    projection: Node | None = None  # None where the logits are an input of the graph

    @property
    def has_head(self) -> bool:
        return self.projection is not None

    @property
    def logits_bytes(self) -> int:
        return 4 * size_hint(_example(self.arguments["input"]).numel())


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _name(node: Node) -> str:
    if node.op not in ("call_function", "call_method"):
        return ""
    target = _OUT_OF_PLACE.get(node.target, node.target)
    return (
        target
        if isinstance(target, str)
        else getattr(target, "__name__", "").replace("truediv", "div")
    )


def find_loss(module: GraphModule) -> Loss | None:
    """The largest loss that could be split, if the graph has one."""
    losses = filter(None, map(_as_loss, module.graph.nodes))
    return max(losses, key=lambda loss: loss.logits_bytes, default=None)


def _as_loss(node: Node) -> Loss | None:
    if node.target is not functional.cross_entropy:
        return None
    call = inspect.signature(functional.cross_entropy).bind(*node.args, **node.kwargs)
    call.apply_defaults()
    loss = Loss(node, dict(call.arguments))
    logits, labels = _example(loss.arguments["input"]), _example(loss.arguments["target"])
    unusual = any(loss.arguments[name] is not None for name in ("weight", "size_average", "reduce"))
    unusual |= any(isinstance(loss.arguments[n], Node) for n in ("ignore_index", "label_smoothing"))
    if unusual or logits.dim() != 2 or labels.is_floating_point() or not logits.requires_grad:
        return None
    step = loss.arguments["input"]
    while step.op != "placeholder" and _name(step) != "linear":
        loss.chain.insert(0, step)
        if (step := _logits_operand(step)) is None:
            return None
    if step.op != "placeholder":
        loss.projection = step
        if _example(_projection_operands(step)[1]).dim() != 2:
            return None
    inside = {node, *loss.chain}
    for made in [step, *loss.chain] if loss.projection else loss.chain:
        if any(
            user not in inside and user.op != "output" and not _is_about_shape(user)
            for user in made.users
        ):
            return None
    return loss


def _is_about_shape(node: Node) -> bool:
    return _name(node) in ("size", "dim") or (_name(node) == "getattr" and node.args[1] == "shape")


def _projection_operands(node: Node) -> tuple[Node, Node, Node | None]:
    def operands(input: Node, weight: Node, bias: Node | None = None) -> Any:
        return input, weight, bias

    return operands(*node.args, **node.kwargs)  # type: ignore[arg-type, no-any-return]


def _logits_operand(node: Node) -> Node | None:
    """What it makes its result from, if each row of that comes from one row and nothing more."""
    result = _example(node)
    tensors = [n for n in node.all_input_nodes if isinstance(_example(n), torch.Tensor)]
    trained = [n for n in tensors if _example(n).requires_grad]
    if len(trained) != 1 or not isinstance(result, torch.Tensor) or not result.dim():
        return None
    [operand], classes = trained, size_hint(result.shape[-1])
    if not _example(operand).dim() or size_hint(_example(operand).shape[-1]) != classes:
        return None
    if _name(node) in _CASTS:
        return operand if result.device == _example(operand).device else None
    if _name(node) in _RESHAPES:
        return operand
    if node.target is operator.getitem:
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        reaches_classes = ... in index or len(index) == _example(operand).dim()
        is_basic = len(tensors) == 1 and not any(isinstance(part, list) for part in index)
        return (
            operand
            if is_basic and (not reaches_classes or index[-1] in (slice(None), ...))
            else None
        )
    constants = (_example(n) for n in tensors if n is not operand)
    same_for_all_rows = all(
        size_hint(c.numel()) in (1, *map(size_hint, c.shape[-1:])) for c in constants
    )
    overwrites_unseen = node.target not in _OUT_OF_PLACE or len(operand.users) == 1
    is_pointwise = rowwise.is_pointwise(_name(node)) and not _name(node).endswith("_")
    return operand if is_pointwise and same_for_all_rows and overwrites_unseen else None


def split(
    module: GraphModule, compiles: bool, on_use: Callable[[], Callable[[], None]]
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Rewrites the graph. The result wraps its compiled form, to put back the logits it returned.

    The old steps stay, to answer for their shapes, until the compiler drops them as unused.
    """
    loss = find_loss(module)
    if loss is None or loss.projection is None:
        return lambda compiled: compiled
    graph, made = module.graph, [loss.projection, *loss.chain]
    hidden, weight, bias = _projection_operands(loss.projection)
    tail, constants = _tail(loss, made, compiles)
    with graph.inserting_before(loss.node):
        for step in loss.chain:
            if step.target is operator.getitem:
                hidden = graph.call_function(_same_rows, (hidden, *step.args))
        operands = hidden, weight, bias, loss.arguments["target"], constants
        settings = register(tail), loss.arguments["reduction"], _example(loss.node).dtype
        whole = graph.call_function(split_loss, (*operands, *settings))
    whole.meta = dict(loss.node.meta)
    loss.node.replace_all_uses_with(whole)
    graph.erase_node(loss.node)

    [output] = graph.find_nodes(op="output")
    results: list[Any] = list(output.args[0])
    recipes = {at: _recipe(graph, made[0], r) for at, r in enumerate(results) if r in made}
    inputs = graph.find_nodes(op="placeholder")
    needed = dict.fromkeys(node for _, operands in recipes.values() for node in operands)
    extra = [node for node in needed if node.op != "placeholder"]
    output.args = ((*(result for result in results if result not in made), *extra),)
    module.recompile()
    places = {node: at for at, node in enumerate([*inputs, *extra])}
    lazy = [(at, recipe, [places[n] for n in nodes]) for at, (recipe, nodes) in recipes.items()]
    returned = len(results) - len(recipes)

    def wrap(compiled: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> list[Any]:
            outputs = list(compiled(*args))
            known, outputs = [*args, *outputs[returned:]], outputs[:returned]
            for at, recipe, operands in lazy:
                outputs.insert(at, LazyLogits.of(recipe, [known[k] for k in operands], on_use()))
            return outputs

        return run

    return wrap


def _same_rows(hidden: torch.Tensor, logits: torch.Tensor, index: Any) -> torch.Tensor:
    """Choosing rows, as a shift by one token does, commutes with the projection."""
    return hidden.reshape(*logits.shape[:-1], hidden.shape[-1])[index]


def _tail(loss: Loss, made: list[Node], compiles: bool) -> tuple[Tail, list[Node]]:
    """The pointwise steps as a function of some rows of logits, and their other operands."""
    steps = [
        step
        for step in loss.chain
        if _name(step) not in _RESHAPES and step.target is not operator.getitem
    ]
    computing = [step for step in steps if _name(step) not in _CASTS]
    constants = [n for step in computing for n in step.all_input_nodes if n not in made]
    graph = Graph()
    rows = graph.placeholder("logits")
    given = {
        node: graph.placeholder(f"constant{at}") for at, node in enumerate(dict.fromkeys(constants))
    }
    for step in steps:
        if step in computing:
            rows = graph.node_copy(step, lambda node, rows=rows: given.get(node, rows))  # type: ignore[misc]
            rows.target, rows.meta = _OUT_OF_PLACE.get(step.target, step.target), {}
        rows = graph.call_method("to", (rows, _example(step).dtype))
    graph.output(rows)
    settings = loss.arguments["ignore_index"], loss.arguments["label_smoothing"], compiles
    return Tail(GraphModule({}, graph), _example(made[0]).dtype, *settings), list(given)


def _recipe(whole: Graph, projection: Node, result: Node) -> tuple[GraphModule, list[Node]]:
    """A function that computes `result` as the graph did, and the nodes that are its operands."""
    descendants, steps = {projection}, {result}
    for node in whole.nodes:
        if descendants.intersection(node.all_input_nodes):
            descendants.add(node)
    for node in reversed(whole.nodes):
        if node in steps:
            steps.update(descendants.intersection(node.all_input_nodes))
    ordered = [node for node in whole.nodes if node in steps]
    operands = list(dict.fromkeys(n for s in ordered for n in s.all_input_nodes if n not in steps))
    graph = Graph()
    copies = {node: graph.placeholder(f"operand{at}") for at, node in enumerate(operands)}
    dtype = _example(projection).dtype  # which autocast may have chosen
    for step in ordered:
        if step is projection:
            casts = [
                n and graph.call_method("to", (copies[n], dtype))
                for n in _projection_operands(step)
            ]
            copies[step] = graph.call_function(functional.linear, tuple(casts))
        else:
            copies[step] = graph.node_copy(step, copies.__getitem__)
            copies[step].meta = {}
    graph.output(graph.call_method("to", (copies[result], _example(result).dtype)))
    return GraphModule({}, graph), operands
