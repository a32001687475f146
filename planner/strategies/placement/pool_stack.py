"""The stack planner of nntrainer's tensor pool."""

from planner._native import pool_stack
from planner.strategies.options import Options
from planner.strategies.placement.placing import place, unconstrained
from planner.strategies.strategy import Planned, Request, Strategy


def _run(request: Request, options: Options) -> Planned:
    return Planned(place(request, unconstrained(pool_stack.place)))


POOL_STACK = Strategy(
    "pool-stack", "placement", "A stack, whose ended entries serve buffers of the same size.", _run
)
