"""Finding the regions of a functional ATen graph whose rows are independent.

A region grows from a product, through every operator that can be cut along the same rows. What
mixes rows, such as attention, stays whole, and divides the region into loops that run in turn.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from math import prod

from torch import Tensor
from torch.fx import Node

from planner.pytorch_internals.compiler import size_hint
from planner.training.rewrites.rows import (
    PRODUCTS,
    Rows,
    Size,
    Split,
    bytes_of,
    is_random,
    is_view,
    name_of,
    operands_of,
    quotient,
    results_of,
    shape_of,
    source_of,
    splits_of,
)

_FEWEST_ROWS = 2


@dataclass(eq=False)
class Region:
    count: Size  # of its rows
    splits: dict[Node, Split] = field(default_factory=dict)

    def rows_of(self, node: Node) -> Rows | None:
        """Of a value that the region makes."""
        return self.splits[node].outputs[0]

    def passes(self, operand: Node, user: Node) -> bool:
        """Whether `user` can take `operand` a part at a time, as that is made."""
        if operand not in self.splits or user not in self.splits:
            return False
        if name_of(user) == "getitem":
            return True
        wanted = self.splits[user].inputs.get(operand)
        return wanted is not None and wanted == self.rows_of(operand)


@dataclass
class Loop:
    region: Region
    nodes: list[Node]  # in the graph's order
    results: list[Node]  # those that are needed whole


def find_loops(nodes: Sequence[Node], tangents: Collection[Node] = ()) -> list[Loop]:
    """In an order in which they can run. With `tangents`, the nodes are a backward pass."""
    regions = _regions(nodes)
    region_of = {node: region for region in regions for node in region.splits}
    known = set(nodes)
    homes = _homes(nodes, region_of, tangents)

    # A node without a home is cheap or a repeat, and each loop that needs it makes its own.
    inside: dict[Node, int] = defaultdict(int)  # the first turn in which a loop can have it
    whole: dict[Node, int] = defaultdict(int)  # the first turn before which it can be whole
    last_effect = 0
    for node in nodes:
        region, inputs = region_of.get(node), node.all_input_nodes
        whole[node] = max((whole[n] for n in inputs), default=0)
        if has_effect(node):
            whole[node] = last_effect = max(whole[node], last_effect)
        if region:
            turns = (inside[n] if region.passes(n, node) else whole[n] for n in inputs)
            inside[node] = max(turns, default=0)
        if node in homes:
            whole[node] = inside[node] + 1

    members: dict[tuple[int, int], set[Node]] = defaultdict(set)
    for node in homes:
        members[inside[node], regions.index(region_of[node])].add(node)
    bodies = {key: _with_copies(own, regions[key[1]], homes) for key, own in members.items()}

    needed: set[Node] = set()
    pending = [n for n in nodes if not n.users or not known.issuperset(n.users)]
    for (_, at), body in bodies.items():
        pending += [n for user in body for n in outside_inputs(user, body, regions[at])]
    while pending:
        if (node := pending.pop()) in known and node not in needed:
            needed.add(node)
            pending += [] if node in homes else node.all_input_nodes
    loops = [
        Loop(
            regions[key[1]],
            [n for n in nodes if n in bodies[key]],
            [n for n in nodes if n in own & needed],
        )
        for key, own in sorted(members.items())
    ]
    return [loop for loop in loops if loop.results]


def has_effect(node: Node) -> bool:
    """Whether its place among others of its kind matters."""
    return node.op == "call_function" and (is_random(node) or node.is_impure())


def outside_inputs(node: Node, body: Collection[Node], region: Region) -> list[Node]:
    return [n for n in node.all_input_nodes if not (n in body and region.passes(n, node))]


def _homes(
    nodes: Sequence[Node], region_of: dict[Node, Region], tangents: Collection[Node]
) -> set[Node]:
    """The nodes that run in exactly one loop."""
    driven = set(tangents)
    heavy, homes, follows = set[Node](), set[Node](), set[Node]()
    for node in nodes:
        if driven.intersection(node.all_input_nodes):
            driven.add(node)
        if not (region := region_of.get(node)):
            continue
        parts = [n for n in node.all_input_nodes if region.passes(n, node)]
        is_product = name_of(node) in PRODUCTS
        if is_product or heavy.intersection(parts):
            heavy.add(node)
        if (
            (is_product and (node in driven or not tangents))
            or follows.intersection(parts)
            or (
                region.rows_of(node) is None
                and name_of(node) != "getitem"
                and (node in driven or not tangents)
            )
            or (node in heavy and _is_needed_whole(node, region))
        ):
            follows.add(node)
            if not is_view(node):
                homes.add(node)
    return homes


def _is_needed_whole(node: Node, region: Region) -> bool:
    return any(
        not region.passes(node, user)
        or ((is_view(user) or name_of(user) == "getitem") and _is_needed_whole(user, region))
        for user in node.users
    )


def _with_copies(own: set[Node], region: Region, homes: set[Node]) -> set[Node]:
    body, pending = set(own), list(own)
    while pending:
        user = pending.pop()
        for node in user.all_input_nodes:
            if node not in body and node not in homes and region.passes(node, user):
                body.add(node)
                pending.append(node)
    return body


def _regions(nodes: Sequence[Node]) -> list[Region]:
    free, regions = {node for node in nodes if node.op == "call_function"}, []
    tensors = {shape_of(result): result for node in nodes for result in results_of(node)}
    for seed in sorted(filter(_is_seed, nodes), key=bytes_of, reverse=True):
        if seed in free:
            # Of two that reach as far, the first has more rows, and so can have smaller parts.
            grown = (_grown(seed, *choice, free) for choice in _choices(seed, tensors.values()))
            if (best := max(grown, key=_reach, default=None)) and seed in best.splits:
                regions.append(best)
                free.difference_update(best.splits)
    return regions


def _reach(region: Region) -> int:
    return sum(bytes_of(node) for node in region.splits if not is_view(node))


def _is_seed(node: Node) -> bool:
    if name_of(node) not in ("mm", "addmm"):
        return name_of(node) in PRODUCTS and name_of(node) != "bmm"
    # A transposed left operand makes a weight's gradient, whose rows are not the batch's.
    return name_of(_row_operand(node)) not in ("t", "permute", "transpose")


def _choices(seed: Node, tensors: Iterable[Tensor]) -> list[tuple[Rows, Size]]:
    """The rows and their count: a whole axis, or one of the axes that were flattened into it."""
    first = results_of(_row_operand(seed))[0]
    axes = range(1 if name_of(seed).startswith("convolution") else first.dim() - 1)
    hints = {(Rows(axis), shape_of(first)[axis]): size_hint(first.shape[axis]) for axis in axes}
    for tensor in tensors if first.dim() == 2 else ():
        shape = shape_of(tensor)
        if 0 not in shape and quotient(prod(shape[:-1]), shape_of(first)[0]) == 1:
            for axis in range(len(shape) - 1):
                outer, inner = prod(shape[:axis]), prod(shape[axis + 1 : -1])
                if isinstance(outer, int) or isinstance(inner, int):
                    hints[Rows(0, outer), shape[axis]] = size_hint(tensor.shape[axis])
    return sorted((c for c in hints if hints[c] >= _FEWEST_ROWS), key=lambda c: -hints[c])


def _row_operand(seed: Node) -> Node:
    return operands_of(seed)[-2 if name_of(seed) in ("mm", "addmm") else 0]


def _grown(seed: Node, first_rows: Rows, count: Size, free: Collection[Node]) -> Region:
    start, region = _row_operand(seed), Region(count)
    pending, seen = [(start, first_rows)], set()

    def add(node: Node, given: Node, rows: Rows) -> None:
        if node in region.splits or node not in free or _makes_a_mask(node):
            return
        if not (split := next(splits_of(node, given, rows, count), None)):
            return
        region.splits[node] = split
        pending.extend((operand, r) for operand, r in split.inputs.items() if r)
        value = node.meta["val"]
        if isinstance(value, tuple | list):
            outputs = iter(split.outputs)
            each = [None if part is None else next(outputs) for part in value]
            for user in node.users:
                if name_of(user) == "getitem":
                    made = each[user.args[1]]  # type: ignore[index]
                    region.splits[user] = Split({}, (made,))
                    pending.extend([(user, made)] if made else [])
        elif split.outputs[0]:
            pending.append((node, split.outputs[0]))

    add(seed, start, first_rows)
    while pending:
        if (entry := pending.pop(0)) not in seen:
            seen.add(entry)
            value, rows = entry
            maker = source_of(value) if name_of(value) == "getitem" else value
            add(maker, maker, rows)
            for user in value.users:
                add(user, value, rows)
    return region


def _makes_a_mask(node: Node) -> bool:
    """Fused with the draw before it, this holds a byte for each element and not a float."""
    operands = operands_of(node)
    return len(operands) == 1 and (
        is_random(operands[0]) or "inductor_random" in name_of(operands[0])
    )
