"""Follows the storages of an execution trace, whose ids are recycled and whose nodes nest.

Each outermost operator is a call. What it calls in turn reveals its temporaries, and results
that it does not return but that the backward pass reads, such as a dropout mask.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from planner.formats.pytorch import execution_effects as effects
from planner.formats.pytorch.execution_nodes import Node, Tensor

_ACCUMULATE = "torch::autograd::AccumulateGrad"
_BACKWARD = "autograd::engine::evaluate_function"
_STATE_MAKERS = ("aten::zeros", "aten::full", "aten::clone", "aten::empty")


@dataclass(eq=False)
class Storage:
    device: str
    maker: "Call | None"  # None if it was there before, or was made unseen
    first_seen: int  # on a clock that ticks at each node
    last_seen: int
    born: int  # the first call at which it may have existed
    kind: str = "unknown"
    size: int = 0
    last_call: int = 0
    freed: bool = False  # its id has gone to another storage
    lasting: bool = False  # it is meant to outlive the step
    forms: set[Tensor] = field(default_factory=set)
    styles: set[tuple[int, bool]] = field(default_factory=set)

    def may_hold(self, tensor: Tensor) -> bool:
        """Whether a tensor with this storage's id can be in it, and not in an unseen successor."""
        if tensor in self.forms:
            return True
        if tensor.device != self.device:
            return False
        if self.maker is None or not self.size:
            return True
        return _style(tensor) in self.styles and tensor.end <= self.size


def _style(tensor: Tensor) -> tuple[int, bool]:
    """Python numbers become one-element tensors unseen, and take the id of any dead storage."""
    return tensor.element_bytes, tensor.elements == 1 and tensor.device == "cpu"


class Operand(NamedTuple):
    storage: Storage
    tensor: Tensor

    @property
    def span(self) -> tuple[int, int]:
        start = self.tensor.offset * self.tensor.element_bytes
        return start, self.tensor.end - start

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def strides(self) -> tuple[int, ...] | None:
        return self.tensor.strides

    @property
    def dtype(self) -> None:
        return None


@dataclass(eq=False)
class Call:
    node: Node
    index: int
    inputs: list[Operand] = field(default_factory=list)
    outputs: list[Operand] = field(default_factory=list)
    created: list[Storage] = field(default_factory=list)
    written: dict[Storage, bool] = field(default_factory=dict)  # True: as running statistics only
    opaque: bool = False
    random: bool = False
    phase: str = "forward"

    def results(self) -> list[Storage]:
        """What it made, apart from its temporaries."""
        returned = {operand.storage for operand in self.outputs}
        return [s for s in self.created if s in returned or s.last_call > self.index]

    def temporary_bytes(self, device: str) -> int:
        """The most that its temporaries hold at once, each from its first mention to its last."""
        changes: dict[int, int] = defaultdict(int)
        for storage in set(self.created).difference(self.results()):
            if storage.device == device:
                changes[storage.first_seen] += storage.size
                changes[storage.last_seen + 1] -= storage.size
        return max(accumulate(size for _, size in sorted(changes.items())), default=0)


class _Follower:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._by_id: dict[int, Storage] = {}
        self._clock = 0
        self._gradients: list[Storage] = []
        self._in_model: set[Storage] = set()

    def follow(self, node: Node, labels: tuple[str, ...]) -> None:
        call = Call(node, len(self.calls))
        self.calls.append(call)
        pending: list[tuple[Node, tuple[int, list[Operand]] | None]] = [(node, None)]
        while pending:
            inner, entered = pending.pop()
            self._clock += 1
            if entered is None:
                pending.append((inner, (self._clock, self._enter(call, inner))))
                pending += ((child, None) for child in reversed(inner.children))
            else:
                call.outputs = self._leave(call, inner, *entered)  # the outermost leaves last
        self._label(call, labels)

    def _enter(self, call: Call, node: Node) -> list[Operand]:
        inputs = [self._input(call, node, tensor) for tensor in node.inputs]
        storage_of = {operand.tensor: operand.storage for operand in inputs}
        statistics = effects.running_statistics(node)
        for tensor in statistics + effects.written(node):
            if (storage := storage_of[tensor]).maker is not call:
                call.written[storage] = call.written.get(storage, True) and tensor in statistics
        call.opaque |= effects.is_opaque(node)
        call.random |= effects.is_random(node)
        return inputs

    def _input(self, call: Call, node: Node, tensor: Tensor) -> Operand:
        storage = self._by_id.get(tensor.storage_id)
        if node is not call.node:
            is_current = storage and storage.last_call == call.index
            if storage and is_current and (storage.maker is not call or storage.may_hold(tensor)):
                return self._mention(storage, tensor, call)
            # PyTorch's own operators get all that they read as arguments, and so made the rest.
            if is_current or call.node.name.startswith("aten::"):
                return self._mention(self._new(tensor, call), tensor, call)
        if storage is None or not storage.may_hold(tensor):
            storage = self._new(tensor, None)
        call.inputs.append(self._mention(storage, tensor, call))
        return call.inputs[-1]

    def _leave(self, call: Call, node: Node, entered: int, inputs: list[Operand]) -> list[Operand]:
        read = {(o.tensor.storage_id, o.storage.device): o.storage for o in inputs}
        may_resize = "resize" in node.name or bool(effects.written(node))
        outputs = []
        for tensor in node.outputs:
            storage = read.get((tensor.storage_id, tensor.device))
            if storage is None:
                storage = self._by_id.get(tensor.storage_id)
                from_child = storage and storage.maker is call and storage.first_seen > entered
                if not storage or not from_child or storage.device != tensor.device:
                    storage = self._new(tensor, call)
            elif tensor.strides is None and not may_resize:
                storage.forms.add(tensor)  # an expanded view would seem to enlarge its storage
            outputs.append(self._mention(storage, tensor, call))
        return outputs

    def _new(self, tensor: Tensor, maker: Call | None) -> Storage:
        previous = self._by_id.get(tensor.storage_id)
        born = len(self.calls) - 1 if previous or maker else 0
        storage = Storage(tensor.device, maker, self._clock, self._clock, born)
        self._by_id[tensor.storage_id] = storage
        if previous:
            previous.freed = True
        if maker:
            maker.created.append(storage)
        return storage

    def _mention(self, storage: Storage, tensor: Tensor, call: Call) -> Operand:
        if tensor not in storage.forms:
            storage.size = max(storage.size, tensor.end)
            storage.forms.add(tensor)
        storage.styles.add(_style(tensor))
        storage.last_seen, storage.last_call = self._clock, call.index
        return Operand(storage, tensor)

    def _label(self, call: Call, labels: tuple[str, ...]) -> None:
        """Kinds, from the labels that PyTorch puts around its operators."""
        in_optimizer = "Optimizer.step" in labels
        if in_optimizer or _BACKWARD in labels:
            call.phase = "backward" if _BACKWARD in labels else "optimizer"
        for storage in call.created:
            if in_optimizer:
                storage.lasting = call.node.name.startswith(_STATE_MAKERS)
                storage.kind = "optimizer-state" if storage.lasting else "workspace"
            else:
                storage.kind = "gradient" if _BACKWARD in labels else "activation"
        if _ACCUMULATE in labels:
            for storage in {operand.storage for operand in call.inputs + call.outputs}:
                storage.kind = "parameter-gradient"
            for storage in {operand.storage for operand in call.outputs}:
                storage.lasting = True
                self._gradients.append(storage)
        if not in_optimizer:
            self._in_model.update(operand.storage for operand in call.inputs)
            return
        for storage in call.written:
            if storage.kind == "unknown":
                storage.kind = "parameter" if storage in self._in_model else "optimizer-state"

    def drop_gradients(self) -> None:
        while self._gradients:
            self._gradients.pop().lasting = False


def _outermost(roots: list[Node]) -> Iterator[tuple[Node, tuple[str, ...]]]:
    """Operators and labels that lie inside no operator, each with the labels around it."""
    pending: list[tuple[Node, tuple[str, ...]]] = [(root, ()) for root in roots]
    while pending:
        node, labels = pending.pop()
        yield node, labels
        if node.parameters is None and not node.is_kernel:
            known = (_ACCUMULATE, _BACKWARD, "Optimizer.step")
            new = (label for label in known if node.name.startswith(label) and label not in labels)
            labels = (*labels, *new)
            pending += ((child, labels) for child in node.children)


def follow_calls(roots: list[Node]) -> list[Call]:
    follower = _Follower()
    # Threads are separate trees, and ids give the order across them.
    for node, labels in sorted(_outermost(roots), key=lambda pair: pair[0].id):
        if node.parameters is not None or node.is_kernel:
            follower.follow(node, labels)
        elif node.name.startswith("Optimizer.zero_grad"):
            follower.drop_gradients()
    return follower.calls
