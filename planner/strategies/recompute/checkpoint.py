"""Segment checkpointing (Chen et al., 2016), which is what most training code does today."""

from planner.strategies.options import ByteCount, Options
from planner.strategies.recompute.fitting import fit
from planner.strategies.recompute.floor import scheduler_for
from planner.strategies.strategy import Planned, Request, Strategy


class CheckpointOptions(Options, frozen=True, kw_only=True):
    segment_size: ByteCount | None = None  # the most that one segment saves for the backward pass


def plan_checkpoints(request: Request, options: CheckpointOptions) -> Planned:
    scheduler = scheduler_for(request)
    return fit(request, lambda limit: scheduler.checkpoint(limit, options.segment_size or 0))


CHECKPOINT = Strategy(
    "checkpoint",
    "recompute",
    "Keep the boundaries of segments and run each segment again, searching their size.",
    plan_checkpoints,
    CheckpointOptions,
)
