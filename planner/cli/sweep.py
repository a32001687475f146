import sys
from enum import StrEnum
from typing import Annotated

from typer import Option

from planner.cli import console, options
from planner.cli.command import Command
from planner.core.budget import Budget
from planner.report import sweeping
from planner.report.render.sweep import describe


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


def sweep(
    file: options.TraceFile,
    strategies: options.Strategies = None,
    budgets: Annotated[
        list[str] | None,
        Option("--budget", metavar="SIZE", help="Repeatable; such as 6GiB or 50%."),
    ] = None,
    steps: Annotated[
        int,
        Option(min=2, max=sweeping.MAX_STEPS, metavar="N", help="How many budgets, if none given."),
    ] = 10,
    budget_on: options.BudgetOn = options.BudgetMeasure.arena,
    bound: options.Bound = False,
    passes: options.Passes = None,
    link: options.Link = None,
    host_budget: options.HostBudget = None,
    separate_streams: options.SeparateStreams = False,
    device: options.Device = None,
    align: options.Align = None,
    time_limit: options.TimeLimit = None,
    as_json: options.AsJson = False,
    output: Annotated[Format, Option("--format", help="How to print the curves.")] = Format.table,
    jobs: options.Jobs = None,
) -> int:
    """Show overhead against budget."""
    options.check_strategies(strategies)
    options.check_passes(passes)
    limits = [Budget.parse(budget) for budget in budgets or []]

    with console.stdout_kept_clean():
        curves = sweeping.sweep(
            options.load_with_notes(file, device),
            strategies,
            limits,
            steps=steps,
            budget_on=budget_on.value,
            alignment=align,
            time_limit=time_limit,
            separate_streams=separate_streams,
            link=link,
            host_budget=host_budget,
            passes=passes or (),
            bound=bound,
            jobs=jobs,
        )
    if as_json or output == Format.json:
        console.print_json(curves.to_dict())
    elif output == Format.csv:
        sys.stdout.write(curves.to_csv())
    else:
        console.show(describe(curves.points))
    return int(not curves.ok)


COMMAND = Command("sweep", sweep)
