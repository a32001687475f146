from typing import Annotated

from typer import Option

from planner.cli import console, options
from planner.cli.command import Command
from planner.core.budget import Budget
from planner.diagnosis import advice
from planner.report.render.advice import advice_blocks


def advise(
    file: options.TraceFile,
    budget: Annotated[
        str, Option(metavar="SIZE", help="Such as 6GiB, or 50% of the trace's live peak.")
    ],
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> int:
    """Name the modules to checkpoint for a budget, and print the code that does it."""
    limit = Budget.parse(budget)
    result = advice.advise(options.load_with_notes(file, device), limit)
    if as_json:
        console.print_json(result.to_dict())
    else:
        console.show(advice_blocks(result))
        if result.code:  # unindented, so that it runs where it is pasted
            print(f"\n{result.code}", end="")
    return int(not result.fits)


COMMAND = Command("advise", advise)
