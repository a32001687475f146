"""optnet's greedy sharing."""

from dataclasses import replace

import numpy as np

from planner._native import classic
from planner.core.columns import NONE
from planner.core.lifetimes import Lifetimes
from planner.core.tables import KINDS
from planner.strategies.options import ByteCount, Options
from planner.strategies.placement.placing import place_lifetimes, unconstrained
from planner.strategies.strategy import Planned, Request, Strategy


class SharingOptions(Options, frozen=True):
    min_size: ByteCount = 0  # smaller buffers share with nothing, as optnet treats scalars


def _run(request: Request, options: SharingOptions) -> Planned:
    trace, buffers = request.trace, request.trace.buffers
    lifetimes = Lifetimes(trace, request.alignment)
    unshared = (buffers.size < options.min_size) & (buffers.view_of == NONE)
    unshared |= (buffers.kind == KINDS.index("input")) & (trace.producer == NONE)
    unshared[trace.storage[buffers.keep != 0]] = True
    if unshared.any() and len(blocks := lifetimes.blocks):
        throughout = lifetimes.per_block(unshared.astype(np.int64)) != 0
        lifetimes.blocks = replace(
            blocks,
            start=np.where(throughout, blocks.start.min(), blocks.start),
            end=np.where(throughout, blocks.end.max(), blocks.end),
        )
    return Planned(place_lifetimes(request, unconstrained(classic.sharing), lifetimes))


SHARING = Strategy(
    "sharing",
    "placement",
    "Buffers that are never live together share the block nearest their size.",
    _run,
    SharingOptions,
)
