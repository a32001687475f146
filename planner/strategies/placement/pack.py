"""Our own packer. docs/algorithms.md describes the method."""

import time
from typing import Annotated

import msgspec

from planner._native import lifetimes, packing
from planner.core.columns import NONE, Column
from planner.core.lifetimes import Blocks
from planner.core.plan import Plan
from planner.core.schedule import ScheduleLike
from planner.core.units import MAX_BYTES
from planner.strategies.options import Options
from planner.strategies.placement.fixed_offsets import placeable_lifetimes
from planner.strategies.placement.placing import place_lifetimes
from planner.strategies.strategy import Planned, Request, Strategy


class PackOptions(Options, frozen=True, kw_only=True):
    effort: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 1


def pack_schedule(
    request: Request, schedule: ScheduleLike | None = None, effort: float = 1
) -> Planned:
    """Lay out a schedule, stopping as soon as the arena fits the request's budget."""
    # Streams share the budget, so no one of them can tell when it has done enough.
    target = 0 if request.separate_streams else min(max(request.arena_budget or 0, 0), MAX_BYTES)
    began = time.monotonic()
    proofs = []

    def packer(blocks: Blocks) -> Column:
        seconds = 0.0
        if request.time_limit is not None:
            seconds = max(request.time_limit - (time.monotonic() - began), 1e-9)
        offsets, optimal = packing.pack(blocks, target, effort, seconds)
        proofs.append(optimal)
        return offsets

    plan = place_lifetimes(request, packer, placeable_lifetimes(request, schedule))
    return Planned(plan, optimal=all(proofs) and _proof_covers(request, plan))


def _proof_covers(request: Request, plan: Plan) -> bool:
    """The packer is told which writes are in place. Only the bound holds for any other choice."""
    trace, unit = request.trace, request.alignment
    if (trace.buffers.overwrites == NONE).all():
        return True
    arena = plan.peak_bytes - trace.external_bytes(unit)
    tables = plan.transfer_table, plan.on_host_rows
    return arena == lifetimes.peak(trace, plan.schedule, unit, False, *tables)


def _run(request: Request, options: PackOptions) -> Planned:
    return pack_schedule(request, effort=options.effort)


PACK = Strategy(
    "pack", "placement", "A search for the smallest arena, aimed at the bound.", _run, PackOptions
)
