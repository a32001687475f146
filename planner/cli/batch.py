from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from planner.cli import console, options
from planner.cli.command import Command
from planner.core.errors import InputError, quote
from planner.core.units import format_bytes, parse_bytes
from planner.formats.saving import save
from planner.passes.batch_size import BatchModel
from planner.report.batch_search import LargestBatch, largest_batch
from planner.report.render.document import Document, Heading, Paragraph, Table


def batch(
    first: Annotated[str, Argument(metavar="TRACE", help="A step at one batch size.")],
    second: Annotated[str, Argument(metavar="TRACE", help="The same step at another.")],
    sizes: Annotated[str, Option(metavar="N,M", help="The two recordings' batch sizes, in order.")],
    budget: Annotated[
        str | None, Option(metavar="SIZE", help="Find the largest batch that fits, as in 24GiB.")
    ] = None,
    strategies: options.Strategies = None,
    at: Annotated[int | None, Option(min=1, metavar="N", help="Predict this batch size.")] = None,
    output: Annotated[
        str | None, Option("-o", "--output", metavar="PATH", help="Save the trace for --at.")
    ] = None,
    budget_on: options.BudgetOn = options.BudgetMeasure.arena,
    device: options.Device = None,
    align: options.Align = None,
    as_json: options.AsJson = False,
    jobs: options.Jobs = None,
) -> int:
    """From a step at two batch sizes: its trace at another, or the largest batch that fits."""
    batches = _parse_sizes(sizes)
    if budget is None and (at is None or strategies):
        raise InputError("give --budget to find the largest batch, or --at N to predict one")
    if output is not None and at is None:
        raise InputError("--output needs --at N, the batch size of the trace to save")
    limit = None if budget is None else parse_bytes(budget)
    options.check_strategies(strategies)

    traces = [options.load_with_notes(path, device) for path in (first, second)]
    options.check_outputs(output)
    model = BatchModel(dict(zip(batches, traces, strict=True)))
    prediction = None
    if at is not None:
        trace = model.at(at)
        bound = trace.lower_bound_bytes(align)
        prediction = {"batch": at, "live_bytes": trace.live_bytes, "lower_bound_bytes": bound}
        if output is not None:
            save(trace, output)
    results = []
    if limit is not None:
        results = largest_batch(
            model, limit, strategies, budget_on=budget_on.value, alignment=align, jobs=jobs
        )

    if as_json:
        listed = list(map(asdict, results))
        console.print_json({"at": prediction, "budget_bytes": limit, "results": listed})
    else:
        if prediction:
            live = format_bytes(prediction["live_bytes"])
            console.out.print(f"At batch {at}: live peak {live}, lower bound {format_bytes(bound)}")
        if limit is not None:
            console.show(_describe(results, limit))
    return int(limit is not None and all(result.batch is None for result in results))


def _parse_sizes(text: str) -> list[int]:
    try:
        first, second = map(int, text.split(","))
    except ValueError:
        raise InputError(f"--sizes takes two batch sizes, as in 8,16, not {quote(text)}") from None
    return [first, second]


def _describe(results: list[LargestBatch], budget: int) -> Document:
    yield Heading(f"The largest batch in {format_bytes(budget)}")
    rows = [
        (
            result.strategy,
            "none" if result.batch is None else str(result.batch),
            "-" if result.peak_bytes is None else format_bytes(result.peak_bytes),
            "-" if result.recompute_overhead is None else f"{result.recompute_overhead:.1%}",
        )
        for result in results
    ]
    yield Table("<>>>", rows, ("strategy", "batch", "peak", "recompute"))
    for result in results:
        if result.reason:
            yield Paragraph(f"{result.strategy}: {result.reason}", "faint")


COMMAND = Command("batch", batch)
