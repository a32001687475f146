"""Writing a trace or a plan."""

from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.formats import plan_file, trace_file
from planner.formats.files import StrPath, write_whole


def save(item: Trace | Plan, path: StrPath) -> None:
    """Write the whole file or nothing, gzipped if its name ends in .gz."""
    write_whole(
        path, trace_file.encode(item) if isinstance(item, Trace) else plan_file.encode(item)
    )
