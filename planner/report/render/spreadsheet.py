"""Results as CSV, one row for each strategy."""

import csv
import io
from collections.abc import Sequence

from planner.core.text import csv_cell
from planner.report.results import TraceReport

_TRACE_FIELDS = ("path", "name", "device", "lower_bound_bytes", "budget_bytes")
# New columns go last, since a sheet may refer to the others by position.
_RESULT_FIELDS = (
    "strategy",
    "status",
    "peak_bytes",
    "live_bytes",
    "recompute_cost",
    "recompute_overhead",
    "recomputed_ops",
    "seconds",
    "reason",
    "note",
    "chosen",
    "stall_cost",
    "host_bytes",
    "overhead",
)


def as_csv(reports: Sequence[TraceReport]) -> str:
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow([*_TRACE_FIELDS, *_RESULT_FIELDS])
    for report in reports:
        for result in report.results:
            fields = {**vars(result), "chosen": int(result.strategy == report.chosen)}
            values = [getattr(report, name) for name in _TRACE_FIELDS]
            values += [fields[name] for name in _RESULT_FIELDS]
            writer.writerow(csv_cell(v) if isinstance(v, str) else v for v in values)
    return stream.getvalue()
