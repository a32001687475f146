"""The backward pass of a forward-only trace, derived as autobw's tape does."""

from dataclasses import replace

from planner.core.costs import card_of, fused_kernel_ns
from planner.core.errors import InputError, quote, suggest
from planner.core.records import BufferRecord, OpRecord
from planner.core.trace import Trace
from planner.passes.editing import Draft, only_views
from planner.passes.layouts import element_bytes, elements, span_bytes

# The gradients of their inputs are their output's gradient, or parts of it, and take no memory.
_HANDS_ON = ("add", "clone", "contiguous")
_JOINS = ("cat", "stack")


def derive_backward(trace: Trace, loss: str | None = None) -> Trace:
    """A forward-only trace gains the backward pass of its loss.

    `loss` is a buffer's id; by default, the last output that requires a gradient.
    """
    draft = Draft(trace)
    draft.need_operators()
    if draft.backward_start() < len(draft.ops):
        raise InputError(f"{quote(trace.name)} has a backward pass already")
    notes = _complete_marks(draft)
    loss = _find_loss(draft, loss)
    survivor = _survivors(draft)
    saved = {draft.storage(survivor[name]).id for op in draft.ops for name in op.saves}
    for name, buffer in draft.buffers.items():
        if (storage := draft.storage(name).id) in saved:
            buffer.end = None
            buffer.keep &= storage not in draft.producer  # only the pending pass was keeping it
    draft.buffers[loss].keep, draft.storage(loss).end = True, None
    _Walk(draft, survivor).run(loss)
    draft.does_other_work = True
    derived = draft.finished()
    source = {**derived.source, "backward": "derived"}
    return replace(derived, source=source, notes=(*trace.notes, *notes))


def _complete_marks(draft: Draft) -> list[str]:
    """Fill in `requires_grad` and `saves` where the trace has none, and say what was assumed."""
    buffers, notes = draft.buffers, []
    if not any(buffer.requires_grad for buffer in buffers.values()):
        updated = {draft.storage(name).id for op in draft.ops for name in op.updates}
        for name, buffer in buffers.items():
            buffer.requires_grad = buffer.kind == "parameter" and name not in updated
        notes.append("nothing is marked requires_grad, so every parameter gets a gradient")
    if not any(buffers[name].requires_grad for name in draft.producer):
        for op in draft.ops:
            if any(_needs_gradient(draft, name) for name in op.inputs):
                for name in op.outputs:
                    buffers[name].requires_grad = buffers[name].kind != "workspace"
    if not any(op.saves for op in draft.ops):
        for op in draft.ops:
            if _plain_name(op) not in _HANDS_ON + _JOINS and not only_views(draft, op):
                op.saves = [name for name in op.inputs if name not in op.updates]
                # What an in-place operator read is gone, so it must work from its result.
                for output in map(buffers.__getitem__, op.outputs):
                    op.saves = [output.id if n == output.overwrites else n for n in op.saves]
        notes.append("no operator lists what it saves, so each backward step reads its inputs")
    return notes


def _needs_gradient(draft: Draft, name: str) -> bool:
    inherits = name not in draft.producer and draft.storage(name).requires_grad
    return draft.buffers[name].requires_grad or inherits


def _plain_name(op: OpRecord) -> str:
    return op.name.removeprefix("aten::").removesuffix("_")


def _find_loss(draft: Draft, loss: str | None) -> str:
    if loss is not None and loss not in draft.buffers:
        raise InputError(f"there is no buffer {quote(loss)}; {suggest(loss, draft.producer)}")
    outputs = (name for op in reversed(draft.ops) for name in op.outputs)
    for name in outputs:
        if loss in (None, name) and draft.buffers[name].requires_grad:
            return name
    what = "no output depends" if loss is None else f"{quote(loss)} is not an output that depends"
    raise InputError(f"{what} on a parameter, or on a buffer marked requires_grad")


def _survivors(draft: Draft) -> dict[str, str]:
    """Where each saved value is found once the forward pass is over.

    A write to one slice leaves the others intact, as with an LSTM's gates, so the storage's last
    version serves them all.
    """
    last_version: dict[str, str] = {}
    for op in reversed(draft.ops):
        for output in map(draft.buffers.__getitem__, op.outputs):
            if output.overwrites is not None:
                old = draft.storage(output.overwrites)
                if any(draft.storage(n) is old and draft.extent(n) != old.size for n in op.inputs):
                    last_version[old.id] = last_version.get(output.id, output.id)
    saved = (name for op in draft.ops for name in op.saves)
    return {name: last_version.get(draft.storage(name).id, name) for name in saved}


class _Walk:
    """Visits the forward operators in reverse, adding their backward operators to the draft."""

    def __init__(self, draft: Draft, survivor: dict[str, str]) -> None:
        self._draft, self._survivor = draft, survivor
        self._gradient: dict[str, str] = {}  # what has reached each buffer so far
        self._accumulating: set[str] = set()
        self._sizes = _dense_sizes(draft)

    def run(self, loss: str) -> None:
        draft = self._draft
        forward = list(draft.ops)
        seed = self._gradient[loss] = self._new_gradient(loss)
        draft.ops.append(OpRecord("loss_backward", [loss], [seed]))
        has_phases = any(op.phase for op in forward)
        draft.ops[-1].phase = "backward" if has_phases else None
        for op in reversed(forward):
            if any(name in self._gradient for name in op.outputs):
                first = len(draft.ops)
                self._differentiate(op)
                for added in draft.ops[first:]:
                    added.module, added.line = op.module, op.line
                    added.phase = "backward" if has_phases else None
        for name, gradient in self._gradient.items():
            if name not in draft.producer:
                draft.storage(gradient).keep = True

    def _differentiate(self, op: OpRecord) -> None:
        draft = self._draft
        targets = self._targets(op)
        if not targets:
            return
        outputs = [name for name in op.outputs if draft.buffers[name].requires_grad]
        incoming = [self._gradient.get(name) or self._zero_gradient(name) for name in outputs]
        inputs = dict.fromkeys([*incoming, *map(self._survivor.__getitem__, op.saves)])
        backward = OpRecord(f"{op.name.removesuffix('_')}_backward", list(inputs))
        backward.elementwise = op.elementwise

        yielded: dict[str, str] = {}
        joined = 0
        for target in targets:
            size = self._sizes[target]
            if len(outputs) == 1 and self._hands_on(op, outputs[0], target):
                yielded[target] = incoming[0]
                continue
            if self._is_part(op, target, incoming, joined):
                part = BufferRecord(self._unused_id(target), view_of=incoming[0], view_size=size)
                part.view_offset = draft.buffers[incoming[0]].view_offset + joined
                yielded[target] = draft.add(part)
                joined += size
            else:
                yielded[target] = self._new_gradient(target)
                backward.cost = min(backward.cost + op.cost, 2 * op.cost)
            backward.outputs.append(yielded[target])
        if backward.outputs:
            draft.ops.append(backward)
        for target, gradient in yielded.items():
            self._contribute(target, gradient)

    def _targets(self, op: OpRecord) -> list[str]:
        """The buffers that an operator passes a gradient to."""
        draft = self._draft
        old_versions = (draft.buffers[name].overwrites for name in op.outputs)
        replaced = {draft.storage(name).id: name for name in old_versions if name is not None}
        targets = []
        for name in op.inputs:
            if _needs_gradient(draft, name):
                target = replaced.get(draft.storage(name).id, name)
                # A view that no operator made has no step of its own on the way back.
                targets.append(target if target in draft.producer else draft.storage(target).id)
        return list(dict.fromkeys(targets))

    def _hands_on(self, op: OpRecord, output: str, target: str) -> bool:
        if self._sizes[target] != self._sizes[output]:
            return False
        if self._draft.storage(output) is self._draft.storage(target):
            return True
        one, other = self._draft.buffers[target], self._draft.buffers[output]
        broadcast = None not in (one.shape, other.shape) and elements(one) != elements(other)
        return _plain_name(op) in _HANDS_ON and not (broadcast or self._is_leaf(target))

    def _is_part(self, op: OpRecord, target: str, incoming: list[str], offset: int) -> bool:
        joins = _plain_name(op) in _JOINS and len(incoming) == 1 and not self._is_leaf(target)
        return joins and offset + self._sizes[target] <= self._draft.extent(incoming[0])

    def _is_leaf(self, name: str) -> bool:
        return self._draft.storage(name).id not in self._draft.producer

    def _contribute(self, target: str, gradient: str) -> None:
        """The first is adopted, the second makes a buffer, and the rest add into that."""
        earlier = self._gradient.get(target)
        if earlier is None:
            self._gradient[target] = gradient
            return
        total = self._gradient[target] = self._new_gradient(target)
        if target in self._accumulating:
            self._draft.buffers[total].overwrites = earlier
        self._accumulating.add(target)
        cost = fused_kernel_ns(3 * self._sizes[target], 0, card_of(self._draft.trace))
        inputs = list(dict.fromkeys([earlier, gradient]))
        self._draft.ops.append(OpRecord("accumulate", inputs, [total], cost, elementwise=True))

    def _unused_id(self, target: str) -> str:
        return self._draft.unused_id(f"{target}.grad")

    def _new_gradient(self, target: str) -> str:
        trained = self._is_leaf(target) and self._draft.storage(target).kind != "input"
        kind = "parameter-gradient" if trained else "gradient"
        gradient = BufferRecord(self._unused_id(target), self._sizes[target], kind)
        like = self._draft.buffers[target]
        if like.shape is not None and elements(like) * element_bytes(like) == gradient.size:
            # Autograd gives a gradient its tensor's strides, unless those leave gaps.
            gradient.shape, gradient.dtype = like.shape, like.dtype
            gradient.strides = like.strides if span_bytes(like) == gradient.size else None
        return self._draft.add(gradient)

    def _zero_gradient(self, output: str) -> str:
        return self._draft.add(BufferRecord(self._unused_id(output), 0, "gradient"))


def _dense_sizes(draft: Draft) -> dict[str, int]:
    """The size of each buffer's gradient. A strided view spans more bytes than it has."""
    sizes = {name: draft.extent(name) for name in draft.buffers}
    for op in draft.ops:
        if only_views(draft, op) and len(op.inputs) == 1:
            share = sizes[op.inputs[0]]
            if sum(sizes[name] for name in op.outputs) > share:  # the parts of a split interleave
                share //= len(op.outputs)
            for name in op.outputs:
                sizes[name] = min(sizes[name], share)
    return sizes
