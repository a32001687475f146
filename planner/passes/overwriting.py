"""optnet's in-place switch."""

from planner.core.records import OpRecord
from planner.core.trace import Trace
from planner.passes.editing import Draft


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
                target = next((name for name in spare if draft.extent(name) == output.size), None)
                if target is not None:
                    output.overwrites = target
                    spare.remove(target)
                    overwritten.add(draft.storage(target).id)
    draft.free_after_last_read(overwritten)
    return draft.finished()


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
