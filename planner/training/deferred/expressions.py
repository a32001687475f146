"""A matrix as a function of its operands, in which each row depends on the same row of those."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule
from torch.fx.node import map_aggregate

from planner.pytorch_internals.eager import dispatcher_restored, unwatched, version_of
from planner.training.tensors import key_of

Fetch = Callable[[Tensor], Tensor]

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Operand:
    """A tensor as it was when an expression took it.

    A small one is copied. A large one is copied only if a write to it is seen coming, and is
    otherwise checked when it is read.
    """

    living: ClassVar[weakref.WeakSet["Operand"]] = weakref.WeakSet()  # those that are not copies

    def __init__(self, tensor: Tensor, copies: bool, fetched: Tensor | None = None) -> None:
        """`fetched` is given for a weight: the same tensor, or its copy if it lives on the host."""
        tensor = tensor if torch.is_grad_enabled() else tensor.detach()
        self.tensor = tensor.clone() if copies else tensor
        self.device = (tensor if fetched is None else fetched).device
        self._version, self._checksum = version_of(self.tensor), None
        if not copies:
            self.living.add(self)
        if fetched is not None:
            self._checksum = _checksum(fetched)

    def before_writes(self, storages: set[int], to_host: bool = False) -> None:
        if key_of(self.tensor) not in storages:
            return
        with dispatcher_restored(), torch.enable_grad():
            self.tensor = _on_host(self.tensor) if to_host else self.tensor.clone()
        self._version, self._checksum = version_of(self.tensor), None
        self.living.discard(self)

    def value(self, fetch: Fetch, was_watched: bool) -> Tensor:
        """`was_watched` says that every write since it was taken would have been seen."""
        is_gone = self.tensor.numel() and not self.tensor.untyped_storage().nbytes()
        if not is_gone and version_of(self.tensor) == self._version:
            value = fetch(self.tensor).to(self.device)
            if (
                was_watched
                or self._checksum is None
                or _checksum(value).item() == self._checksum.item()
            ):
                return value
        raise RuntimeError(
            "planner.compile never computed these logits whole, and the weights have changed since "
            "the call. Read the logits earlier, or pass split=False"
        )


def _checksum(tensor: Tensor) -> Tensor:
    """Writes through `.data` leave no other sign."""
    with unwatched():
        bits = tensor.detach().view(_INTEGERS[tensor.itemsize])
        total = torch.zeros((), dtype=bits.dtype, device=bits.device)
        return torch.sum(bits, tuple(range(bits.dim())), dtype=bits.dtype, out=total)


def _on_host(tensor: Tensor) -> Tensor:
    """On a CPU too, this is memory outside PyTorch's allocator."""
    memory = torch.from_numpy(np.empty(tensor.nbytes, np.uint8))
    return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())


@dataclass(frozen=True, eq=False)
class Leaf:
    operand: Operand
    has_rows: bool
    chosen: Tensor | None = None  # the indices of the rows, where they are not all in order


@dataclass(frozen=True, eq=False)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def operands(self) -> list["Expression"]:
        found: list[Expression] = []
        _mapped(self, found.append)
        return found


Expression = Leaf | Call


def _mapped(call: Call, function: Callable[[Expression], Any]) -> tuple[Any, Any]:
    def each(value: Any) -> Any:
        return function(value) if isinstance(value, Leaf | Call) else value

    return map_aggregate((call.args, call.kwargs), each)


def _in_order(expressions: Sequence[Expression]) -> list[Expression]:
    """Each part once, after its operands."""
    found: dict[Expression, None] = {}
    pending = list(expressions)[::-1]
    while pending:
        part = pending[-1]
        operands = part.operands if isinstance(part, Call) else []
        if missing := [operand for operand in operands if operand not in found]:
            pending += missing[::-1]
        else:
            found[pending.pop()] = None
    return list(found)


def leaves_of(expressions: Sequence[Expression]) -> list[Leaf]:
    return [part for part in _in_order(expressions) if isinstance(part, Leaf)]


def with_rows(expression: Expression, chosen: Tensor) -> Expression:
    """Choosing rows commutes with every operator of an expression."""
    made: dict[Expression, Expression] = {}
    for part in _in_order([expression]):
        if isinstance(part, Call):
            made[part] = Call(part.function, *_mapped(part, made.__getitem__))
        elif part.has_rows:
            made[part] = replace(
                part, chosen=chosen if part.chosen is None else part.chosen[chosen]
            )
        else:
            made[part] = part
    return made[expression]


_modules: dict[str, GraphModule] = {}


def function_of(expressions: Sequence[Expression]) -> tuple[GraphModule, list[Leaf]]:
    """Like expressions get the same module, which is then compiled once."""
    parts = _in_order(expressions)
    leaves = [part for part in parts if isinstance(part, Leaf)]
    names = {part: f"<{at}>" for at, part in enumerate(parts)}
    calls = [
        (names[p], p.function, _mapped(p, names.__getitem__)) for p in parts if isinstance(p, Call)
    ]
    if (key := repr((calls, [names[expression] for expression in expressions]))) not in _modules:
        graph = Graph()
        made: dict[Expression, Any] = {
            leaf: graph.placeholder(f"operand{at}") for at, leaf in enumerate(leaves)
        }
        for part in parts:
            if isinstance(part, Call):
                made[part] = graph.call_function(part.function, *_mapped(part, made.__getitem__))
        graph.output(tuple(made[expression] for expression in expressions))
        _modules[key] = GraphModule({}, graph)
    return _modules[key], leaves


def values_of(leaves: Sequence[Leaf], fetch: Fetch, was_watched: bool) -> list[Tensor]:
    values = (leaf.operand.value(fetch, was_watched) for leaf in leaves)
    pairs = zip(values, leaves, strict=True)
    return [
        value if leaf.chosen is None else value.index_select(0, leaf.chosen)
        for value, leaf in pairs
    ]
