from typing import Annotated

from typer import Option

from planner.cli import console, options
from planner.cli.command import Command
from planner.cli.paths import file_stems
from planner.diagnosis.explaining import find_explanation, heap_at, load_any_state
from planner.report.render.explanation import describe, moment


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
    top: options.Top = 8,
    as_json: options.AsJson = False,
    html: options.Html = None,
    plot: options.Plot = None,
    plot_format: options.PlotFormat = options.ImageFormat.png,
) -> None:
    """Show what holds the memory at an OOM or at the peak, and what would help."""
    trace = options.load_with_notes(path, device, load_any_state)
    options.check_outputs(html)
    found = find_explanation(trace, at, capacity, top)

    def save_page() -> None:
        if html is not None:
            from planner.report.pages import save_trace_page

            save_trace_page(
                html,
                f"The memory of {trace.name}",
                describe(found),
                trace,
                at=at,
                capacity=capacity,
                budget=found.capacity_bytes,
                with_overheads=True,
            )

    def save_figures() -> None:
        if plot is not None:
            from planner.report import figure_files  # matplotlib is slow to import

            point, time, heap = heap_at(trace, at, capacity)
            figures = figure_files.explanation_figures(trace, heap, moment(point, time))
            figure_files.save_figures(
                figures, plot / file_stems([trace.name])[0], plot_format.value
            )

    with console.saving_first(save_page, save_figures):
        if as_json:
            console.print_json(found.to_dict())
        else:
            console.show(describe(found))


COMMAND = Command("explain", explain)
