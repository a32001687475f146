"""One search over order, recomputation and transfers. docs/joint.md describes the method."""

from planner.strategies.recompute.remat import RematOptions, plan_remat
from planner.strategies.strategy import Planned, Request, Strategy


class JointOptions(RematOptions, frozen=True, kw_only=True):
    reorder: bool = True
    recompute: bool = True
    offload: bool = True  # only where the request has a link


def _run(request: Request, options: JointOptions) -> Planned:
    return plan_remat(request, RematOptions(effort=options.effort, seed=options.seed))


JOINT = Strategy(
    "joint",
    "recompute",
    "A search over order, recomputation and, given a link, offloading to the host.",
    _run,
    JointOptions,
    reorders=True,
)
