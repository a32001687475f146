import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from planner.cli import console, options
from planner.cli.command import Command
from planner.cli.paths import expand, file_stems
from planner.core.budget import Budget
from planner.core.errors import InputError, quote, suggest
from planner.core.trace import Trace
from planner.execution.replay.replaying import pick_backend
from planner.formats.files import naming_file
from planner.formats.loading import load
from planner.formats.saving import save
from planner.passes import PASSES, apply_passes
from planner.report.baseline import Baseline, parse_tolerance
from planner.report.evaluation import evaluate
from planner.report.results import Report
from planner.report.tables import print_report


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


class ImageFormat(StrEnum):
    png = "png"
    svg = "svg"
    pdf = "pdf"


def compare(
    files: Annotated[list[str], Argument(metavar="FILE...", help="Traces, wildcards or folders.")],
    strategies: options.Strategies = None,
    budget: options.Budget = None,
    budget_on: options.BudgetOn = options.BudgetMeasure.arena,
    bound: Annotated[bool, Option("--bound", help="Add the lower bound on overhead.")] = False,
    passes: Annotated[
        list[str] | None,
        Option("--pass", metavar="NAME", help=f"Transform each trace first: {', '.join(PASSES)}."),
    ] = None,
    device: options.Device = None,
    align: options.Align = None,
    capacity: options.Capacity = None,
    separate_streams: Annotated[
        bool, Option("--separate-streams", help="Keep each stream's memory apart.")
    ] = False,
    time_limit: options.TimeLimit = None,
    replay: Annotated[ReplayOn, Option(help="Where to replay the chosen plan.")] = ReplayOn.auto,
    as_json: options.AsJson = False,
    output: Annotated[Format, Option("--format", help="How to print the report.")] = Format.table,
    save_plan: Annotated[
        str | None,
        Option(metavar="PATH", help="The chosen plan, as JSON or .csv; a folder for several."),
    ] = None,
    plot: Annotated[Path | None, Option(metavar="DIR", help="Draw figures here.")] = None,
    plot_format: Annotated[ImageFormat, Option(help="Their file type.")] = ImageFormat.png,
    baseline: Annotated[
        Path | None, Option(metavar="REPORT", help="Fail if memory grew since this --json report.")
    ] = None,
    tolerance: Annotated[str, Option(metavar="SHARE", help="Growth to allow, as in 2%.")] = "0%",
    jobs: options.Jobs = None,
) -> int:
    """Compare strategies on each trace, choose a plan and replay it."""
    options.check_strategies(strategies)
    for name in passes or []:
        if name not in PASSES:
            raise InputError(f"unknown pass {quote(name)}; {suggest(name, PASSES)}")
    limit = None if budget is None else Budget.parse(budget)
    if replay == ReplayOn.gpu:
        pick_backend("gpu")
    gate = None if baseline is None else Baseline(baseline, parse_tolerance(tolerance))

    traces, errors = _load_all(files, device, passes or [])
    with console.stdout_kept_clean():
        report = evaluate(
            traces,
            strategies,
            limit,
            budget_on=budget_on.value,
            alignment=align,
            capacity=capacity,
            time_limit=time_limit,
            separate_streams=separate_streams,
            bound=bound,
            replay=replay.value,
            jobs=jobs,
        )
    saves = []
    if save_plan is not None:
        several = len(traces) + len(errors) > 1
        saves.append(lambda: _save_plans(report, save_plan, several, with_traces=bool(passes)))
    with console.saving_first(*saves):
        _show(report, errors, Format.json if as_json else output)
    if plot is not None:
        from planner.report.render.figures.saving import save_figures

        for stem, trace in zip(file_stems(t.name for t in traces), report.traces, strict=True):
            save_figures(trace, plot / stem, plot_format.value, jobs)
    passed = gate is None or _passes(gate, report)
    needs_plan = not strategies or save_plan is not None
    planned = not needs_plan or all(trace.chosen for trace in report.traces)
    return InputError.exit_status if errors else int(not (report.ok and passed and planned))


def _load_all(
    arguments: list[str], device: str | None, passes: list[str]
) -> tuple[list[Trace], list[str]]:
    """One bad file does not stop the others."""
    traces, errors = [], []
    for argument in arguments:
        try:
            paths = expand(argument)
        except InputError as error:
            paths = []
            errors.append(str(error))
        for path in paths:
            try:
                traces.append(_transformed(load(path, device), passes))
            except InputError as error:
                errors.append(str(error))
    for message in errors:
        console.error(message)
    return traces, errors


def _transformed(trace: Trace, passes: list[str]) -> Trace:
    with naming_file(trace.path or trace.name):
        return apply_passes(trace, passes)


def _show(report: Report, errors: list[str], output: Format) -> None:
    for trace in report.traces:
        for note in trace.notes:
            console.note(f"{trace.path}: {note}")
    if output == Format.json:
        console.print_json({**report.to_dict(), "errors": errors})
    elif output == Format.table:
        print_report(report, console.out)
    else:
        sys.stdout.write(report.to_csv() if output == Format.csv else report.to_markdown())


def _save_plans(report: Report, target: str, several: bool, with_traces: bool) -> None:
    in_folder = several or target.endswith(("/", "\\")) or Path(target).is_dir()
    stems = file_stems(trace.name for trace in report.traces)
    for stem, trace in zip(stems, report.traces, strict=True):
        if trace.plan is None or (trace.replay and not trace.replay.ok):
            console.note(f"{trace.path}: there is no plan to save")
            continue
        path = Path(target, f"{stem}.plan.json") if in_folder else Path(target)
        base = path.name.removesuffix(".gz").rsplit(".", 1)[0].removesuffix(".plan")
        beside = path.with_name(f"{base}.trace.json")
        save(trace.plan, path, trace=trace.trace)
        if with_traces:
            save(trace.trace, beside)
            console.note(f"{path} belongs to the transformed trace, saved as {beside}")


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
