"""A report as terminal tables, Markdown, CSV or HTML."""

import csv
import html
import io
from collections.abc import Iterator

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from planner.core.text import counted, csv_cell, markdown_cell, printable
from planner.core.units import format_bytes, format_seconds
from planner.report.results import Report, Result, TraceReport

_HEADINGS = ("strategy", "peak", "/ bound", "recompute", "time", "")
_CSV_TRACE_FIELDS = ("path", "name", "device", "lower_bound_bytes", "budget_bytes")
_CSV_RESULT_FIELDS = [
    "strategy",
    "status",
    "peak_bytes",
    "live_bytes",
    "recompute_cost",
    "recompute_overhead",
    "recomputed_ops",
    "seconds",
    "reason",
    "note",
]


def _title(report: TraceReport) -> str:
    return report.name + (f" on {report.device}" if report.device else "")


def _facts(report: TraceReport) -> list[str]:
    counts = counted(report.buffers, "buffer")
    counts += f", {counted(report.ops, 'operator')}" if report.ops else ""
    sizes = {
        "live peak": report.live_bytes,
        "lower bound": report.lower_bound_bytes,
        "recorded allocator reserved": report.recorded_reserved_bytes,
        "budget" if report.budget_on == "arena" else "budget on live bytes": report.budget_bytes,
    }
    known = [f"{what} {format_bytes(size)}" for what, size in sizes.items() if size is not None]
    return [", ".join([counts, *known[:2]]), *filter(None, [", ".join(known[2:])])]


def _remark(report: TraceReport, result: Result) -> str:
    if result.status != "ok":
        return result.status.replace("-", " ")
    if result.target_bytes is not None:
        return f"aimed at {format_bytes(result.target_bytes)}"
    if result.role == "allocator":
        fidelity = {True: ", matches the run", False: ", departs from the run", None: ""}
        return f"model{fidelity[result.reproduced]}"
    if report.budget_on == "live" and result.recomputed_ops and result.live_bytes is not None:
        return f"live {format_bytes(result.live_bytes)}"
    return "optimal" if result.optimal and not result.recomputed_ops else ""


def _cells(report: TraceReport, result: Result) -> list[str]:
    peak, bound = result.peak_bytes, report.lower_bound_bytes
    return [
        result.strategy,
        "-" if peak is None else format_bytes(peak),
        "-" if peak is None or bound == 0 else f"{peak / bound:.3f}",
        "-" if result.recompute_overhead is None else f"{result.recompute_overhead:.1%}",
        format_seconds(result.seconds),
        _remark(report, result),
    ]


def _footnotes(report: TraceReport) -> Iterator[str]:
    for result in report.results:
        # The table already shows by how much a placement misses the budget.
        plain_miss = result.status == "over-budget" and result.role == "placement"
        remarks = "; ".join(filter(None, [None if plain_miss else result.reason, result.note]))
        if remarks:
            yield f"{result.strategy}: {remarks}"
    if report.bound_overhead is not None:
        yield f"No plan of that size can recompute less than {report.bound_overhead:.1%}."


def _verdict(report: TraceReport) -> str:
    if report.chosen is None:
        smallest = report.smallest
        if report.fits:
            return "No plan to choose."
        if smallest is None or report.budget_on == "live":
            return "Nothing fits the budget."
        size = format_bytes(smallest.peak_bytes or 0)
        return f"Nothing fits the budget; the smallest is {smallest.strategy}, {size}."
    chosen = report[report.chosen]
    replay = report.replay
    failure = f": {replay.reason}" if replay and replay.reason else ""
    size = format_bytes(chosen.peak_bytes or 0)
    return f"Chosen: {chosen.strategy}, {size}; {replay or 'not replayed'}{failure}."


def for_terminal(report: TraceReport) -> Iterator[RenderableType]:
    yield Text(printable(_title(report)), style="bold")
    yield from (Text(line, style="dim") for line in _facts(report))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for heading in _HEADINGS:
        if heading in ("strategy", ""):
            table.add_column(heading, overflow="fold")
        else:
            table.add_column(heading, justify="right", no_wrap=True)
    styles = {"ok": "", "invalid": "red"}
    for result in report.results:
        style = "bold" if result.strategy == report.chosen else styles.get(result.status, "dim")
        table.add_row(*(Text(printable(cell)) for cell in _cells(report, result)), style=style)
    yield Padding(table, (0, 0, 0, 2), expand=False)
    for footnote in _footnotes(report):
        yield Padding(Text(printable(footnote), style="dim"), (0, 0, 0, 2), expand=False)
    yield Text(printable(_verdict(report)), style="green" if report.ok else "red")


def print_report(report: Report, console: Console) -> None:
    for index, trace in enumerate(report.traces):
        if index:
            console.print()
        for part in for_terminal(trace):
            console.print(part)


def as_text(report: Report) -> str:
    stream = io.StringIO()
    print_report(report, Console(file=stream, width=80, force_jupyter=False, color_system=None))
    return "".join(f"{line.rstrip()}\n" for line in stream.getvalue().splitlines())


def as_markdown(report: Report) -> str:
    def row(cells: list[str] | tuple[str, ...]) -> str:
        return f"| {' | '.join(map(markdown_cell, cells))} |"

    blocks = []
    for trace in report.traces:
        table = [row(_HEADINGS), "|:--|--:|--:|--:|--:|:--|"]
        table += [row(_cells(trace, result)) for result in trace.results]
        blocks += [f"### {markdown_cell(_title(trace))}", ", ".join(_facts(trace))]
        blocks += ["\n".join(table), *map(markdown_cell, [*_footnotes(trace), _verdict(trace)])]
    return "\n\n".join(blocks) + "\n"


def as_csv(report: Report) -> str:
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow([*_CSV_TRACE_FIELDS, *_CSV_RESULT_FIELDS, "chosen"])
    for trace in report.traces:
        for result in trace.results:
            values = [getattr(trace, name) for name in _CSV_TRACE_FIELDS]
            values += [getattr(result, name) for name in _CSV_RESULT_FIELDS]
            values.append(int(result.strategy == trace.chosen))
            writer.writerow(csv_cell(v) if isinstance(v, str) else v for v in values)
    return stream.getvalue()


def as_html(report: Report) -> str:
    def tagged(tag: str, text: str) -> str:
        return f"<{tag}>{html.escape(printable(text))}</{tag}>"

    parts = []
    for trace in report.traces:
        parts += [tagged("h4", _title(trace)), tagged("p", ", ".join(_facts(trace)))]
        parts.append(f"<table><tr>{''.join(tagged('th', text) for text in _HEADINGS)}</tr>")
        for result in trace.results:
            weight = ' style="font-weight:bold"' if result.strategy == trace.chosen else ""
            cells = "".join(tagged("td", cell) for cell in _cells(trace, result))
            parts.append(f"<tr{weight}>{cells}</tr>")
        parts += [
            "</table>",
            *(tagged("p", line) for line in [*_footnotes(trace), _verdict(trace)]),
        ]
    return "\n".join(parts)
