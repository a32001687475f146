from typing import Annotated

from typer import Option

from planner.cli import console, options
from planner.cli.command import Command
from planner.diagnosis import explaining


def explain(
    path: options.TraceFile,
    at: Annotated[
        str | None,
        Option(
            metavar="POINT",
            help="oom, oom:N, peak, reserved, start, end or a time. "
            "Default: the last failed request, or else the peak.",
        ),
    ] = None,
    capacity: options.Capacity = None,
    device: options.Device = None,
    top: Annotated[int, Option(min=1, metavar="N", help="Rows in each list.")] = 8,
    as_json: options.AsJson = False,
) -> None:
    """Show what holds the memory at an OOM or at the peak, and what would help."""
    trace = explaining.load_any_state(path, device)
    for note in trace.notes:
        console.note(f"{path}: {note}")
    explanation = explaining.explain(trace, at, capacity=capacity, top=top)
    if as_json:
        console.print_json(explanation.to_dict())
    else:
        console.out.print(str(explanation), soft_wrap=True)


COMMAND = Command("explain", explain)
