"""Writing a trace or a plan."""

from planner.core.errors import InputError
from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.formats import plan_file, trace_file
from planner.formats.files import StrPath
from planner.formats.outputs import write_whole


def save(item: Trace | Plan, path: StrPath, *, trace: Trace | None = None) -> None:
    """Write the whole file or nothing, gzipped if its name ends in .gz.

    A plan is written as minimalloc's CSV if the name ends in .csv, which needs its `trace`.
    """
    if not isinstance(item, Trace | Plan):
        raise TypeError(f"save takes a Trace or a Plan first, not {type(item).__name__}")
    as_csv = str(path).lower().removesuffix(".gz").endswith(".csv")
    if not as_csv:
        data = trace_file.encode(item) if isinstance(item, Trace) else plan_file.encode(item)
    elif isinstance(item, Trace):
        raise InputError(f"{path}: a trace is saved as JSON, since CSV cannot hold all of it")
    elif trace is None:
        raise InputError(f"{path}: a CSV plan lists sizes, so pass its trace too")
    else:
        data = plan_file.encode_csv(trace, item)
    write_whole(path, data)
