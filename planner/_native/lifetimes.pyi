from planner.core.columns import Column
from planner.core.trace import Trace

def peak(
    trace: Trace,
    schedule: Column,
    unit: int,
    as_recorded: bool,
    transfer_table: Column | None = None,
    on_host: Column | None = None,
) -> int: ...
def copies_and_blocks(
    trace: Trace,
    schedule: Column,
    unit: int,
    as_recorded: bool,
    transfer_table: Column | None = None,
    on_host: Column | None = None,
) -> tuple[
    tuple[Column, Column, Column, Column], tuple[Column, Column, Column, Column, Column]
]: ...
