"""Options that several commands share."""

from enum import StrEnum
from os.path import expanduser
from typing import Annotated

from typer import Argument, Option

from planner.cli import console
from planner.core.trace import Trace
from planner.formats.files import protect
from planner.formats.loading import load
from planner.formats.outputs import check_output
from planner.strategies.registry import choose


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
Html = Annotated[
    str | None, Option(metavar="FILE", help="Also write the report as a page that works offline.")
]
Link = Annotated[
    str | None, Option(metavar="SPEED", help="Such as 25GB/s. It lets joint offload to the host.")
]
HostBudget = Annotated[
    str | None, Option(metavar="SIZE", help="The most that joint may hold on the host.")
]


def check_strategies(texts: list[str] | None) -> None:
    """A slip in an option should show before a large file has been read."""
    for text in texts or []:
        protect(expanduser(text.rpartition(":")[0]))  # noqa: PTH111 (a user's FILE.py:FUNCTION)
        choose(text)


def check_outputs(*paths: str | None) -> None:
    """Call it once the inputs are read, and before long work."""
    for path in filter(None, paths):
        check_output(path)


def load_with_notes(path: str, device: str | None = None) -> Trace:
    trace = load(path, device)
    for note in trace.notes:
        console.note(f"{path}: {note}")
    return trace
