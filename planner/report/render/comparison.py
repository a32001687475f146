"""What `compare` says: a table for each trace, and a summary of several."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from planner.core.text import counted
from planner.core.units import format_bytes, format_seconds
from planner.report.render.document import Cell, Document, Heading, Paragraph, Style, Table, styled
from planner.report.results import Result, TraceReport

_HEADINGS = ("strategy", "peak", "/ bound", "overhead", "time", "")
_SUMMARY_HEADINGS = ("trace", "reserved", "chosen", "saving", "best recompute", "replay")


def describe(reports: Sequence[TraceReport]) -> Document:
    for report in reports:
        yield from describe_trace(report)
    if len(reports) > 1:
        yield from summary(reports)


def title(name: str, device: str | None) -> str:
    return name + (f" on {device}" if device else "")


def describe_trace(report: TraceReport) -> Document:
    yield Heading(title(report.name, report.device))
    yield from (Paragraph(line, "faint") for line in _facts(report))
    rows = [styled(_cells(report, result), _style(report, result)) for result in report.results]
    yield Table("<>>>><", rows, _HEADINGS)
    yield from (Paragraph(line, "faint", indented=True) for line in _footnotes(report))
    yield Paragraph(_verdict(report), "good" if report.ok else "bad")


def _facts(report: TraceReport) -> Iterator[str]:
    counts = counted(report.buffers, "buffer")
    counts += f", {counted(report.ops, 'operator')}" if report.ops else ""
    sizes = {
        "live peak": report.live_bytes,
        "lower bound": report.lower_bound_bytes,
        "live peak before the split": report.unsplit_live_bytes,
        "recorded allocator reserved": report.recorded_reserved_bytes,
        "PyTorch's allocator would reserve (modelled)": report.modelled_reserved_bytes,
        "budget" if report.budget_on == "arena" else "budget on live bytes": report.budget_bytes,
    }
    known = [f"{what} {format_bytes(size)}" for what, size in sizes.items() if size is not None]
    yield ", ".join([counts, *known[:2]])
    if rest := [*known[2:], *filter(None, [cost_caveat(report)])]:
        yield ", ".join(rest)


def cost_caveat(report: TraceReport) -> str | None:
    if report.costs == "estimated":
        return "costs are estimated" + (
            f" for {report.cost_model.upper()}" if report.cost_model else ""
        )
    return "costs include launch time" if report.costs == "measured-with-launch" else None


def _style(report: TraceReport, result: Result) -> Style:
    if result.strategy == report.chosen:
        return "strong"
    return "plain" if result.status == "ok" else "bad" if result.status == "invalid" else "faint"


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
    as_recorded = not result.recomputed_ops and result.plan and result.plan.version == 1
    return "optimal" if result.optimal and as_recorded else ""


def _cells(report: TraceReport, result: Result) -> list[str]:
    peak, bound = result.peak_bytes, report.lower_bound_bytes
    return [
        result.strategy,
        "-" if peak is None else format_bytes(peak),
        "-" if peak is None or bound == 0 else f"{peak / bound:.3f}",
        "-" if result.overhead is None else f"{result.overhead:.1%}",
        format_seconds(result.seconds),
        _remark(report, result),
    ]


def _footnotes(report: TraceReport) -> Iterator[str]:
    cost = max(report.unsplit_cost or report.cost, 1)
    for result in report.results:
        # The table already shows by how much a placement misses the budget.
        plain_miss = result.status == "over-budget" and result.role == "placement"
        remarks = [None if plain_miss else result.reason, result.note]
        if result.host_bytes:
            remarks.append(
                f"it holds up to {format_bytes(result.host_bytes)} on the host, and "
                f"waiting for copies adds {(result.stall_cost or 0) / cost:.1%}"
            )
        if any(remarks):
            yield f"{result.strategy}: {'; '.join(filter(None, remarks))}"
    if report.unsplit_cost is not None:
        yield f"Each overhead includes {report.cost / cost - 1:.1%} for the split."
    if report.bound_overhead is not None:
        yield (
            "In the recorded order and without offloading, no plan of that size can have "
            f"less than {report.bound_overhead:.1%} overhead."
        )


def _verdict(report: TraceReport) -> str:
    if report.chosen is None:
        smallest = report.smallest
        if report.fits:
            return "No plan to choose."
        if smallest and smallest.status == "ok":
            return (
                f"Only {smallest.strategy} fits the budget; choose it with -s {smallest.strategy}."
            )
        if smallest is None or report.budget_on == "live":
            return "Nothing fits the budget."
        size = format_bytes(smallest.peak_bytes or 0)
        return f"Nothing fits the budget; the smallest is {smallest.strategy}, {size}."
    chosen = report[report.chosen]
    replay = report.replay
    failure = f": {replay.reason}" if replay and replay.reason else ""
    size = format_bytes(chosen.peak_bytes or 0)
    return f"Chosen: {chosen.strategy}, {size}; {replay or 'not replayed'}{failure}."


def summary(reports: Sequence[TraceReport]) -> Document:
    yield Heading(f"Summary of {len(reports)} traces")
    caveats = defaultdict(list)
    for report in reports:
        caveats[cost_caveat(report)].append(report.name)
    legend = "Reserved is what the real allocator reserved, or else the live peak."
    if any(report.modelled_reserved_bytes for report in reports):
        legend += " With ~ it is modelled: what PyTorch's allocator would reserve."
    yield Paragraph(legend, "faint")
    for caveat, names in caveats.items():
        if caveat:
            yield Paragraph(f"{caveat[0].upper()}{caveat[1:]} in {', '.join(names)}.", "faint")
    yield Table("<>>>><", list(map(_summary_row, reports)), _SUMMARY_HEADINGS)


def _summary_row(report: TraceReport) -> list[str | Cell]:
    def plan(result: Result | None) -> str:
        if result is None:
            return "-"
        overhead = f" {result.overhead:+.1%}" if result.overhead else ""
        return f"{result.strategy} {_short(result.peak_bytes or 0)}{overhead}"

    modelled = report.modelled_reserved_bytes
    reserved = report.recorded_reserved_bytes or modelled
    recorded = reserved or report.unsplit_live_bytes or report.live_bytes
    chosen = None if report.chosen is None else report[report.chosen]
    saving = f"{1 - (chosen.peak_bytes or 0) / recorded:z.1%}" if chosen and recorded else "-"
    best = report.best_recompute
    if best and chosen and not best.overhead and (best.peak_bytes or 0) >= (chosen.peak_bytes or 0):
        best = best if best is chosen else None  # it found nothing to recompute
    replay = Cell("-")
    if report.replay:
        replay = Cell("passed", "good") if report.replay.ok else Cell("FAILED", "bad")
    return [
        report.name,
        ("~" if modelled else "") + _short(recorded),
        plan(chosen),
        saving,
        plan(best),
        replay,
    ]


def _short(size: int) -> str:
    """In three digits, so that a row fits a terminal."""
    number, unit = format_bytes(size).split()
    digits = f"{float(number):#.3g}".rstrip(".") if 1 <= float(number) < 999 else number
    return f"{number if unit == 'B' else digits} {unit}"
