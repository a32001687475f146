"""Taking out the parts of a training step that inference does not need."""

from collections import Counter

from planner.core.errors import InputError, quote
from planner.core.trace import Trace
from planner.passes.editing import GRADIENT_KINDS, Draft


def drop_parameter_gradients(trace: Trace) -> Trace:
    """Parameter gradients, and the operators that only make or use them, are left out."""
    draft = Draft(trace)
    gone = _of_kinds(draft, "parameter-gradient", "optimizer-state")
    ops = _dependants(draft, gone)
    _add_orphans(draft, ops, gone)
    _cut(draft, ops, gone)
    return draft.finished()


def forward_only(trace: Trace) -> Trace:
    """Only the operators before the backward pass remain, and nothing is saved for it."""
    draft = Draft(trace)
    draft.need_operators()
    stop = draft.backward_start()
    if stop == 0:
        raise InputError(f"{quote(trace.name)} has no operator before its backward pass")
    gone = _of_kinds(draft, *GRADIENT_KINDS, "optimizer-state")
    ops = _dependants(draft, gone).union(range(stop, len(draft.ops)))
    saved = {draft.storage(name).id for op in draft.ops for name in op.saves}
    late = {name for name, b in draft.buffers.items() if (b.end or 0) > stop}
    draft.free_after_last_read(saved | late)
    if stop == len(draft.ops):  # there, only the pending backward pass kept them
        for name, buffer in draft.buffers.items():
            storage = draft.storage(name).id
            buffer.keep &= storage not in saved or draft.producer.get(storage) == stop - 1
    for op in draft.ops:
        op.saves = []
    for name, buffer in draft.buffers.items():
        buffer.requires_grad = False
        if buffer.view_of is None and (buffer.start or 0) >= stop:
            gone.add(name)
    _cut(draft, ops, gone)
    return draft.finished()


def _of_kinds(draft: Draft, *kinds: str) -> set[str]:
    return {draft.storage(name).id for name, b in draft.buffers.items() if b.kind in kinds}


def _dependants(draft: Draft, gone: set[str]) -> set[int]:
    """The operators that read what is gone, or make nothing else. Their outputs go too."""
    ops, lost_views = set(), set()
    for at, op in enumerate(draft.ops):
        made = {draft.storage(name).id for name in op.outputs}
        starved = any(name in lost_views or draft.storage(name).id in gone for name in op.inputs)
        if starved or (made and made <= gone):
            ops.add(at)
            lost_views.update(op.outputs)
            gone.update(made.intersection(op.outputs))
    return ops


def _add_orphans(draft: Draft, ops: set[int], gone: set[str]) -> None:
    """Add the operators whose results served only those that are going."""
    read = {name for op in draft.ops for name in op.inputs}
    still_read: Counter[str] = Counter()  # by name, and by storage
    for at in reversed(range(len(draft.ops))):
        op = draft.ops[at]
        if at in ops:
            continue
        outputs = [name for name in op.outputs if draft.storage(name).id not in gone]
        had_use = len(outputs) < len(op.outputs) or any(
            name in read or name in draft.readers for name in outputs
        )
        has_use = any(
            still_read[name] or name in draft.kept or draft.buffers[name].keep for name in outputs
        )
        if had_use and not has_use and op.recomputable and not (op.updates or op.random):
            ops.add(at)
        else:
            still_read.update(op.inputs)
            still_read.update(draft.storage(name).id for name in op.inputs + op.outputs)


def _cut(draft: Draft, ops: set[int], gone: set[str]) -> None:
    """Remove them, with what only they read; free earlier what they were the last to read."""
    draft.free_after_last_read({name for name, at in draft.readers.items() if at[-1] in ops})
    used = {
        draft.storage(name).id
        for at, op in enumerate(draft.ops)
        if at not in ops
        for name in op.inputs + op.outputs
    }
    idle = {name for name in draft.readers if name not in used}
    draft.remove(ops, gone | {name for name in idle if draft.buffers[name].kind != "parameter"})
