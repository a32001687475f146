"""optnet's switch for reusing buffers."""

from collections import defaultdict
from math import lcm

from planner.core.records import BufferRecord
from planner.core.trace import Trace
from planner.passes.editing import Draft


def share_scratch(trace: Trace) -> Trace:
    """The scratch buffers of like operators become one, as large as the largest."""
    draft = Draft(trace)
    draft.need_operators()
    needed = draft.kept | {draft.storage(name).id for op in draft.ops for name in op.saves}
    needed |= {draft.storage(name).id for name, b in draft.buffers.items() if b.view_of is not None}

    # The nth scratch buffer of one operator is like the nth of the others of its name.
    groups: dict[tuple[str, int, int], list[tuple[int, BufferRecord]]] = defaultdict(list)
    for at, op in enumerate(draft.ops):
        operands = map(draft.buffers.__getitem__, dict.fromkeys(op.outputs + op.inputs))
        scratch = (b for b in operands if b.id not in needed and _is_scratch(draft, b))
        for nth, buffer in enumerate(scratch):
            groups[op.name, nth, buffer.stream].append((at, buffer))

    replaced = set()
    for (_, _, stream), members in groups.items():
        if len(members) == 1:
            continue
        # A source that is only read: its contents never matter, so recomputation stays free.
        shared = BufferRecord(
            draft.unused_id(f"{members[0][1].id}.shared"),
            max(buffer.size or 0 for _, buffer in members),
            kind="workspace",
            start=members[0][0],
            end=members[-1][0] + 1,
            alignment=lcm(*(buffer.alignment for _, buffer in members)),
            stream=stream,
        )
        for at, buffer in members:
            draft.ops[at].inputs.append(shared.id)
            replaced.add(buffer.id)
        draft.add(shared)
    draft.remove((), replaced)
    return draft.finished()


def _is_scratch(draft: Draft, buffer: BufferRecord) -> bool:
    """An output that nothing reads, or a workspace that one operator holds for itself."""
    if not buffer.size or buffer.external or (buffer.offset, buffer.overwrites) != (None, None):
        return False
    readers = len(draft.readers.get(buffer.id, ()))
    if buffer.id in draft.producer:
        return readers == 0
    return buffer.kind == "workspace" and readers == 1
