from planner.core.columns import Column
from planner.core.trace import Trace

def schedule(
    trace: Trace,
    *,
    threshold: int,
    minimum_size: int,
    unit: int,
    max_steps: int,
    memory_factor: float,
    time_factor: float,
    time_from_bytes: bool,
) -> Column: ...
