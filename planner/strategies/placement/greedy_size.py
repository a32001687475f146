"""Largest first, the familiar baseline of TFLite and XLA."""

from planner._native import packing
from planner._native.cancel import stopped_after
from planner.core.columns import Column
from planner.core.errors import BudgetError, NotApplicableError
from planner.core.lifetimes import Blocks
from planner.strategies.placement.fixed_offsets import placeable_lifetimes
from planner.strategies.placement.pack import PackOptions
from planner.strategies.placement.placing import place_lifetimes
from planner.strategies.strategy import Planned, Request, Strategy


def _run(request: Request, options: PackOptions) -> Planned:
    def packer(blocks: Blocks) -> Column:
        offsets = packing.greedy_by_size(blocks, options.effort)
        if len(offsets) < len(blocks):
            raise NotApplicableError(
                "too many buffers of different sizes are live together for this rule to finish "
                "soon; use pack, or allow more work with greedy-size:effort=N"
            )
        return offsets

    try:
        with stopped_after(request.time_limit):
            return Planned(place_lifetimes(request, packer, placeable_lifetimes(request)))
    except TimeoutError:
        raise BudgetError("it reached the time limit before it had a plan") from None


GREEDY_SIZE = Strategy(
    "greedy-size",
    "placement",
    "Largest first, into the lowest gap that stays free.",
    _run,
    PackOptions,
)
