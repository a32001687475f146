from planner.core.columns import Column
from planner.core.plan import Plan
from planner.core.trace import Trace

def run_on_host(trace: Trace, plan: Plan, compact: bool) -> tuple[str, int, int] | None: ...
def program(
    trace: Trace, plan: Plan, compact: bool
) -> tuple[tuple[str, int, int] | None, Column]: ...
