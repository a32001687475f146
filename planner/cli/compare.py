import sys
from collections.abc import Callable, Iterable
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from planner.cli import console, options
from planner.cli.command import Command
from planner.cli.paths import expand, file_stems
from planner.core.budget import Budget
from planner.core.errors import InputError
from planner.core.trace import Trace
from planner.execution.replay.replaying import pick_backend
from planner.formats.files import naming_file
from planner.formats.loading import load
from planner.formats.outputs import check_output
from planner.formats.saving import save
from planner.passes import apply_passes
from planner.report.baseline import Baseline, parse_tolerance
from planner.report.evaluation import against_unsplit, evaluate
from planner.report.outcomes import Report
from planner.report.render.comparison import describe
from planner.report.series import Overheads
from planner.report.sweeping import overheads_for_chart
from planner.strategies.solving import parse_link


class ReplayOn(StrEnum):
    auto = "auto"
    gpu = "gpu"
    host = "host"
    off = "off"


class Format(StrEnum):
    table = "table"
    json = "json"
    markdown = "markdown"
    csv = "csv"


def compare(
    files: Annotated[list[str], Argument(metavar="FILE...", help="Traces, wildcards or folders.")],
    strategies: options.Strategies = None,
    budget: options.Budget = None,
    budget_on: options.BudgetOn = options.BudgetMeasure.arena,
    bound: options.Bound = False,
    passes: options.Passes = None,
    link: options.Link = None,
    host_budget: options.HostBudget = None,
    device: options.Device = None,
    align: options.Align = None,
    capacity: options.Capacity = None,
    separate_streams: options.SeparateStreams = False,
    time_limit: options.TimeLimit = None,
    replay: Annotated[ReplayOn, Option(help="Where to replay the chosen plan.")] = ReplayOn.auto,
    as_json: options.AsJson = False,
    output: Annotated[Format, Option("--format", help="How to print the report.")] = Format.table,
    save_plan: Annotated[
        str | None,
        Option(metavar="PATH", help="The chosen plan, as JSON or .csv; a folder for several."),
    ] = None,
    html: options.Html = None,
    plot: options.Plot = None,
    plot_format: options.PlotFormat = options.ImageFormat.png,
    baseline: Annotated[
        Path | None, Option(metavar="REPORT", help="Fail if memory grew since this --json report.")
    ] = None,
    tolerance: Annotated[str, Option(metavar="SHARE", help="Growth to allow, as in 2%.")] = "0%",
    jobs: options.Jobs = None,
) -> int:
    """Compare strategies on each trace, choose a plan and replay it."""
    options.check_strategies(strategies)
    options.check_passes(passes)
    limit = None if budget is None else Budget.parse(budget)
    speed = None if link is None else parse_link(link)
    if replay == ReplayOn.gpu:
        pick_backend("gpu")
    gate = None if baseline is None else Baseline(baseline, parse_tolerance(tolerance))

    traces, errors = _load_all(files, device, passes or [], limit)
    several = len(traces) + len(errors) > 1
    plan_is_file = save_plan is not None and not _is_folder(save_plan, several)
    options.check_outputs(html, save_plan if plan_is_file else None)

    def run(some: Iterable[Trace]) -> Report:
        return evaluate(
            some,
            strategies,
            limit,
            budget_on=budget_on.value,
            alignment=align,
            capacity=capacity,
            time_limit=time_limit,
            separate_streams=separate_streams,
            link=speed,
            host_budget=host_budget,
            bound=bound,
            replay=replay.value,
            jobs=jobs,
        )

    with console.stdout_kept_clean():
        originals = list(traces.values())
        report = Report(
            [
                against_unsplit(each, original, passes or [], lambda whole: run([whole]).traces[0])
                for each, original in zip(run(traces).traces, originals, strict=True)
            ]
        )

    @cache
    def overheads() -> list[Overheads | None]:
        with console.stdout_kept_clean():
            return [
                overheads_for_chart(*pair, jobs)
                for pair in zip(report.traces, originals, strict=True)
            ]

    saves: list[Callable[[], None]] = []
    if save_plan is not None:
        saves.append(lambda: _save_plans(report, save_plan, plan_is_file, bool(passes)))
    if html is not None and traces:
        saves.append(lambda: _save_page(report, overheads(), html))
    if plot is not None:
        saves.append(lambda: _save_figures(report, overheads(), plot, plot_format.value))
    with console.saving_first(*saves):
        _show(report, errors, Format.json if as_json else output)
    passed = gate is None or _passes(gate, report)
    needs_plan = not strategies or save_plan is not None
    planned = not needs_plan or all(trace.chosen for trace in report.traces)
    return InputError.exit_status if errors else int(not (report.ok and passed and planned))


def _load_all(
    arguments: list[str], device: str | None, passes: list[str], budget: Budget | None
) -> tuple[dict[Trace, Trace], list[str]]:
    """Each transformed trace with its original. One bad file does not stop the others."""
    traces, errors = {}, []
    for argument in arguments:
        try:
            paths = expand(argument)
        except InputError as error:
            paths = []
            errors.append(str(error))
        for path in paths:
            try:
                trace = load(path, device)
                traces[_transformed(trace, passes, budget)] = trace
            except InputError as error:
                errors.append(str(error))
    for message in errors:
        console.error(message)
    return traces, errors


def _transformed(trace: Trace, passes: list[str], budget: Budget | None) -> Trace:
    with naming_file(trace.path or trace.name):
        return apply_passes(trace, passes, budget)


def _show(report: Report, errors: list[str], output: Format) -> None:
    for trace in report.traces:
        for note in trace.notes:
            console.note(f"{trace.path}: {note}")
    if output == Format.json:
        console.print_json({**report.to_dict(), "errors": errors})
    elif output == Format.table:
        console.show(describe(report.traces))
    else:
        sys.stdout.write(report.to_csv() if output == Format.csv else report.to_markdown())


def _is_folder(target: str, several: bool) -> bool:
    with naming_file(target):
        return several or target.endswith(("/", "\\")) or Path(target).is_dir()


def _save_plans(report: Report, target: str, is_file: bool, with_traces: bool) -> None:
    stems = file_stems(trace.name for trace in report.traces)
    for stem, trace in zip(stems, report.traces, strict=True):
        if trace.plan is None or (trace.replay and not trace.replay.ok):
            console.note(f"{trace.path}: there is no plan to save")
            continue
        path = Path(target) if is_file else Path(target, f"{stem}.plan.json")
        base = path.name.removesuffix(".gz").rsplit(".", 1)[0].removesuffix(".plan")
        beside = path.with_name(f"{base}.trace.json")
        if with_traces:
            check_output(beside)  # the plan is of no use without it
        save(trace.plan, path, trace=trace.trace)
        if with_traces:
            save(trace.trace, beside)
            console.note(f"{path} belongs to the transformed trace, saved as {beside}")


def _save_page(report: Report, overheads: list[Overheads | None], path: str) -> None:
    from planner.report.pages import save_comparison_page

    save_comparison_page(path, report.traces, overheads)


def _save_figures(
    report: Report, overheads: list[Overheads | None], folder: Path, extension: str
) -> None:
    from planner.report import figure_files  # matplotlib is slow to import

    stems = file_stems(trace.name for trace in report.traces)
    for stem, trace, curves in zip(stems, report.traces, overheads, strict=True):
        figures = figure_files.comparison_figures(trace, curves)
        figure_files.save_figures(figures, folder / stem, extension)


def _passes(gate: Baseline, report: Report) -> bool:
    unmatched = gate.unmatched(report)
    if unmatched and len(unmatched) == len(report.traces):
        raise InputError("the baseline holds none of these traces, by path or by name")
    for name in unmatched:
        console.note(f"{name} is not in the baseline")
    regressions = list(gate.regressions(report))
    for line in regressions:
        console.error(line)
    return not regressions


COMMAND = Command("compare", compare)
