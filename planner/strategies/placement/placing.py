"""The step from a schedule to a plan, shared by every strategy."""

from collections.abc import Callable

import numpy as np

from planner.core.columns import Column
from planner.core.errors import NotApplicableError
from planner.core.lifetimes import Blocks, Lifetimes
from planner.core.plan import Plan
from planner.strategies.strategy import Request

Packer = Callable[[Blocks], Column]


def place(request: Request, packer: Packer, schedule: Column | None = None) -> Plan:
    """Lay out a schedule, by default the recorded one."""
    return place_lifetimes(request, packer, Lifetimes(request.trace, request.alignment, schedule))


def place_lifetimes(request: Request, packer: Packer, lifetimes: Lifetimes) -> Plan:
    blocks = lifetimes.blocks
    if blocks.constrained and (blocks.offset[blocks.offset > 0] % request.alignment).any():
        raise NotApplicableError(f"a fixed offset is not a multiple of {request.alignment}")
    if not request.separate_streams:
        return lifetimes.plan(packer(blocks))

    # Streams run in no fixed order against one another, so each gets a part of the arena.
    if blocks.constrained:
        raise NotApplicableError("fixed offsets and alignments cannot be kept apart by stream")
    stream = lifetimes.per_block(request.trace.buffers.stream)
    offsets, base = np.zeros(len(blocks), np.int64), 0
    for value in np.unique(stream):
        rows = np.flatnonzero(stream == value)
        part = blocks.select(rows)
        offsets[rows] = base + packer(part)
        base = part.top(offsets[rows])
    return lifetimes.plan(offsets)


def unconstrained(packer: Packer) -> Packer:
    """For a rule that has no way to honour a fixed offset or a buffer's own alignment."""

    def declining(blocks: Blocks) -> Column:
        if blocks.constrained:
            raise NotApplicableError("it cannot honour fixed offsets or per-buffer alignment")
        return packer(blocks)

    return declining
