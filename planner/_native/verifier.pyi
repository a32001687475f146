from planner.core.plan import Plan
from planner.core.trace import Trace

def check(
    trace: Trace, plan: Plan
) -> tuple[tuple[str, int, int, int] | None, tuple[int, int, int, int, int]]: ...
