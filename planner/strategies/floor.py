"""The memory that no amount of recomputation can save."""

from planner.strategies.strategy import Request


def explain_miss(request: Request) -> str:
    """Whether a budget that was not met is proved impossible, or only not found."""
    return "no plan that fits was found"
