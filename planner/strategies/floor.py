"""The memory that no amount of recomputation can save."""

from typing import NamedTuple

import numpy as np

from planner.core.columns import NONE, UNSET
from planner.core.errors import quote
from planner.core.units import format_bytes
from planner.strategies.strategy import Request


class Floor(NamedTuple):
    bytes: int
    op: int  # the operator during which that much is held


def size_unit(request: Request) -> int:
    """What sizes are rounded to before they count against the budget."""
    return request.alignment if request.budget_on == "arena" else 1


def memory_floor(request: Request) -> Floor:
    """No plan is smaller: sources, with one operator's operands or with everything kept."""
    trace, unit = request.trace, size_unit(request)
    b, ops, count = trace.buffers, trace.ops, len(trace.ops)
    size = np.where(b.external != 0, 0, -(-b.size // unit) * unit)
    source = trace.producer[trace.storage] == NONE
    change = np.zeros(count + 1, np.int64)
    np.add.at(change, np.clip(b.start, 0, count - 1)[source], size[source])
    ends = np.where(b.end == UNSET, count, np.minimum(b.end, count))
    np.subtract.at(change, ends[source], size[source])
    held = np.cumsum(change)[:count]
    kept = np.unique(trace.storage[(b.keep != 0) & ~source])
    at_finish = int(held[-1] + size[kept].sum())
    for lists in (ops.inputs, ops.outputs):
        op, storage = np.divmod(
            np.unique(lists.owners() * len(b) + trace.storage[lists.values]), len(b)
        )
        counted = ~source[storage]
        if lists is ops.outputs:
            counted &= (trace.producer[storage] == op) & (b.overwrites[storage] == NONE)
        np.add.at(held, op[counted], size[storage[counted]])
    held[-1] = max(held[-1], at_finish)
    return Floor(int(held.max()) + trace.external_bytes(unit), int(held.argmax()))


def target_bytes(request: Request) -> int:
    """The budget; without one, halfway between the floor and no recomputation."""
    if request.budget is not None:
        return request.budget
    return (memory_floor(request).bytes + request.trace.lower_bound_bytes(size_unit(request))) // 2


def explain_miss(request: Request) -> str:
    """Whether a budget that was not met is proved impossible, or only not found."""
    floor = memory_floor(request)
    if target_bytes(request) >= floor.bytes:
        return "no plan that fits was found, but one may exist"
    name = quote(request.trace.ops.names[floor.op])
    return f"proved impossible: {format_bytes(floor.bytes)} is held at operator {floor.op} ({name})"
