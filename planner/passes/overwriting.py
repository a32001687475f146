"""optnet's in-place switch."""

from planner.core.records import BufferRecord, OpRecord
from planner.core.trace import Trace
from planner.passes.editing import Draft
from planner.passes.layouts import same_layout

_REORDERING_VIEWS = ("t", "transpose", "permute", "movedim", "swapaxes", "as_strided", "unfold")


def in_place(trace: Trace) -> Trace:
    """Element-wise operators write over an input that nothing needs later."""
    draft = Draft(trace)
    draft.need_operators()
    backward_start = draft.backward_start()
    saved = {draft.storage(name).id for op in draft.ops for name in op.saves}
    overwritten = set()
    for at, op in enumerate(draft.ops):
        if not op.elementwise:
            continue
        spare = [name for name in _dying_inputs(draft, op, at) if name not in _taken(draft, op)]
        if at < backward_start:
            spare = [name for name in spare if draft.storage(name).id not in saved]
        for output in map(draft.buffers.__getitem__, op.outputs):
            if output.view_of is None and output.overwrites is None and output.offset is None:
                target = next((name for name in spare if _lines_up(draft, op, name, output)), None)
                if target is not None:
                    output.overwrites = target
                    spare.remove(target)
                    overwritten.add(draft.storage(target).id)
    draft.free_after_last_read(overwritten)
    return draft.finished()


def _lines_up(draft: Draft, op: OpRecord, name: str, output: BufferRecord) -> bool:
    """Whether the kernel would write each element just where it has read that element's input."""
    old = draft.buffers[name]
    if draft.extent(name) != output.size:
        return False
    if old.shape is not None and output.shape is not None:
        return same_layout(old, output)
    # With no shapes to go by, any sign of a broadcast or of another order rules it out.
    if any(draft.extent(other) > draft.extent(name) for other in op.inputs):
        return False
    return old.strides is None and output.strides is None and not _is_reordered(draft, name)


def _is_reordered(draft: Draft, name: str) -> bool:
    while draft.buffers[name].view_of is not None and name in draft.producer:
        maker = draft.ops[draft.producer[name]]
        if maker.name.removeprefix("aten::") in _REORDERING_VIEWS:
            return True
        if not maker.inputs:
            break
        name = maker.inputs[0]
    return False


def _taken(draft: Draft, op: OpRecord) -> list[str | None]:
    return [draft.buffers[name].overwrites for name in op.outputs]


def _dying_inputs(draft: Draft, op: OpRecord, at: int) -> list[str]:
    """Inputs that fill a storage which this operator is the last to need."""
    inputs = list(dict.fromkeys(op.inputs))
    # Seen through two views, as in `a + a.T`, a storage would change while it is being read.
    operands = [draft.storage(name).id for name in inputs + op.outputs]
    return [
        name
        for name in inputs
        if (storage := draft.storage(name)).id in draft.producer
        and draft.readers[storage.id][-1] == at
        and storage.id not in draft.kept
        and storage.offset is None
        and draft.extent(name) == storage.size
        and operands.count(storage.id) == 1
    ]
