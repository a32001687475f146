"""Options that several commands share."""

from collections.abc import Callable
from enum import StrEnum
from os.path import expanduser
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from planner.cli import console
from planner.core.errors import InputError, quote, suggest
from planner.core.trace import Trace
from planner.formats.files import protect
from planner.formats.loading import load
from planner.formats.outputs import check_output
from planner.passes import PASSES
from planner.strategies.registry import choose


class BudgetMeasure(StrEnum):
    arena = "arena"
    live = "live"


class ImageFormat(StrEnum):
    png = "png"
    svg = "svg"
    pdf = "pdf"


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
Plot = Annotated[Path | None, Option(metavar="DIR", help="Draw figures here.")]
PlotFormat = Annotated[ImageFormat, Option(help="Their file type.")]
Top = Annotated[int, Option(min=1, metavar="N", help="Rows in each list.")]
Bound = Annotated[bool, Option("--bound", help="Add the lower bound on overhead.")]
Passes = Annotated[
    list[str] | None,
    Option("--pass", metavar="NAME", help=f"Transform each trace first: {', '.join(PASSES)}."),
]
SeparateStreams = Annotated[
    bool, Option("--separate-streams", help="Keep each stream's memory apart.")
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


def check_passes(names: list[str] | None) -> None:
    for name in names or []:
        if name not in PASSES:
            raise InputError(f"unknown pass {quote(name)}; {suggest(name, PASSES)}")


def check_outputs(*paths: str | None) -> None:
    """Call it once the inputs are read, and before long work."""
    for path in filter(None, paths):
        check_output(path)


def load_with_notes(
    path: str, device: str | None = None, read: Callable[[str, str | None], Trace] = load
) -> Trace:
    trace = read(path, device)
    for note in trace.notes:
        console.note(f"{path}: {note}")
    return trace
