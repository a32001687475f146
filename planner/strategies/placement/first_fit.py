"""The first-fit planner of nntrainer's tensor pool."""

from planner._native import classic
from planner.strategies.options import Options
from planner.strategies.placement.placing import place, unconstrained
from planner.strategies.strategy import Planned, Request, Strategy


def _run(request: Request, options: Options) -> Planned:
    return Planned(place(request, unconstrained(classic.first_fit)))


FIRST_FIT = Strategy(
    "first-fit", "placement", "In order of birth, into the lowest gap that is large enough.", _run
)
