"""Options that several commands share."""

from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from planner.cli import console
from planner.core.trace import Trace
from planner.formats.loading import load


class BudgetMeasure(StrEnum):
    arena = "arena"
    live = "live"


TraceFile = Annotated[str, Argument(metavar="TRACE", help="A trace in any supported format.")]
Strategies = Annotated[
    list[str] | None,
    Option(
        "-s",
        "--strategy",
        metavar="NAME[:key=value,...]",
        help="Repeatable. `planner strategies` lists them.",
    ),
]
Budget = Annotated[
    str | None, Option(metavar="SIZE", help="Such as 6GiB, or 50% of the trace's live peak.")
]
BudgetOn = Annotated[
    BudgetMeasure, Option(help="Count the packed arena, or only live bytes as papers do.")
]
Capacity = Annotated[
    str | None, Option(metavar="SIZE", help="The device's memory, for allocator models.")
]
Device = Annotated[
    str | None, Option(metavar="cuda:N", help="Default: the device with the highest peak.")
]
Align = Annotated[
    int | None, Option(metavar="N", help="Round sizes and offsets to N. Default: the trace's.")
]
TimeLimit = Annotated[
    float | None, Option(metavar="SECONDS", help="Stop each search then; plans may vary.")
]
Jobs = Annotated[int | None, Option(min=1, metavar="N", help="Threads. Default: all cores.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]


def load_with_notes(path: str, device: str | None = None) -> Trace:
    trace = load(path, device)
    for note in trace.notes:
        console.note(f"{path}: {note}")
    return trace
