"""No reuse: the figure that the others are measured against."""

from planner._native import classic
from planner.strategies.options import Options
from planner.strategies.placement.placing import place, unconstrained
from planner.strategies.strategy import Planned, Request, Strategy


def _run(request: Request, options: Options) -> Planned:
    return Planned(place(request, unconstrained(classic.naive)))


NAIVE = Strategy("naive", "placement", "One buffer after another, with no reuse.", _run)
