"""Largest first, the familiar baseline of TFLite and XLA."""

from planner._native import packing
from planner.strategies.fixed_offsets import placeable_lifetimes
from planner.strategies.options import Options
from planner.strategies.placing import place_lifetimes
from planner.strategies.strategy import Planned, Request, Strategy


def _run(request: Request, options: Options) -> Planned:
    return Planned(place_lifetimes(request, packing.greedy_by_size, placeable_lifetimes(request)))


GREEDY_SIZE = Strategy(
    "greedy-size", "placement", "Largest first, into the lowest gap that stays free.", _run
)
