"""Our own packer."""

from planner._native import classic
from planner.core.columns import Column
from planner.strategies.options import Options
from planner.strategies.placing import place, unconstrained
from planner.strategies.strategy import Planned, Request


def pack_schedule(request: Request, schedule: Column | None = None, effort: float = 1) -> Planned:
    """Lay out a schedule, stopping as soon as the arena fits the request's budget."""
    return Planned(place(request, unconstrained(classic.first_fit), schedule))


def _run(request: Request, options: Options) -> Planned:
    return pack_schedule(request)
