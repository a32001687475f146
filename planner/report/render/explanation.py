"""What `explain` says."""

from collections.abc import Iterable, Iterator

from planner.core.text import counted
from planner.core.units import format_bytes
from planner.diagnosis.results import ExplanationData, FailedRequest, Holder, Remedy
from planner.report.render.comparison import title
from planner.report.render.document import (
    Cell,
    Code,
    Document,
    Gap,
    Heading,
    Paragraph,
    Row,
    Table,
)

_NOISE = 0.01  # of the peak: growth below this is not shown
_LONGEST_PLACE = 44  # what is left of 80 columns beside a holder's figures
_POINTS = {
    "peak": "at the peak of live bytes",
    "reserved": "at the peak of reserved bytes",
    "oom": "at a failed request",
    "start": "at the start",
    "end": "at the end",
}


def describe(shown: ExplanationData) -> Document:
    when = moment(shown.point, shown.time)
    model = ", as PyTorch's default allocator would hold it" if shown.modelled else ""
    yield Heading(f"{title(shown.name, shown.device)}, {when}{model}")
    yield from _breakdown(shown)
    if shown.failed_request:
        yield from _failure(shown.failed_request, shown.capacity_bytes)
    if shown.holders:
        yield Heading("Live bytes by source line or operator")
        yield Table(">>><", list(_holder_rows(shown)))
    if shown.pinned_segments:
        yield Heading("Small blocks that pin large segments")
        rows = [
            (format_bytes(p.live_bytes), "pins", format_bytes(p.segment_bytes), place(p.source))
            for p in shown.pinned_segments
        ]
        yield Table(">>><", rows)
    yield from _growth(shown)
    yield from _verdict(shown)
    yield from notes(shown.notes)


def moment(point: str, time: int) -> str:
    if point in _POINTS:
        return f"{_POINTS[point]} (time {time})"
    return "in its final state" if point == "final state" else f"at time {time}"


def notes(lines: Iterable[str]) -> Document:
    yield Gap()
    yield from (Paragraph(f"- {line}", "faint") for line in lines)


def place(name: str, room: int = _LONGEST_PLACE) -> str:
    """A source line that is too long loses its outer folders."""
    while len(name) > room and "/" in name.partition(" (")[0]:
        name = name.partition("/")[2]
    return name


def _share(part: int, whole: int) -> str:
    return f"{part / max(whole, 1):.1%}"


def _breakdown(shown: ExplanationData) -> Document:
    reserved, peak = shown.reserved_bytes, shown.peak_reserved_bytes
    releasable = format_bytes(shown.releasable_bytes)
    parts = [
        ("reserved", reserved, f"at its peak, {format_bytes(peak)}" * (peak > reserved)),
        ("live", shown.live_bytes, "what the program asked for"),
        ("rounding", shown.rounding_bytes, "added to live blocks"),
        ("pending", shown.pending_bytes, "freed, but in use on another stream"),
        ("stranded", shown.stranded_bytes, f"free; {releasable} of it can be released"),
    ]
    rows = [(name, format_bytes(size), _share(size, reserved), what) for name, size, what in parts]
    yield Table("<>><", rows)
    yield Paragraph(f"The largest free block is {format_bytes(shown.largest_free_block_bytes)}.")


def _failure(failed: FailedRequest, capacity: int | None) -> Document:
    source = f" by {place(failed.source)}" if failed.source else ""
    yield Heading(f"Failed request for {format_bytes(failed.size_bytes)}{source}")
    sizes = {
        "largest block it can use": failed.largest_usable_block_bytes,
        "free on the device": failed.device_free_bytes,
        "capacity": capacity,
    }
    yield Table("<>", [(name, format_bytes(n)) for name, n in sizes.items() if n is not None])


def _holder_rows(shown: ExplanationData) -> Iterator[Row]:
    def figures(size: int) -> tuple[str, str]:
        return format_bytes(size), _share(size, shown.live_bytes)

    caller = None
    for holder in shown.holders:
        yield *figures(holder.live_bytes), counted(holder.blocks, "block"), _name(holder)
        if holder.inside:
            yield "", "", Cell("in", "faint"), Cell(place(holder.inside), "faint")
        if holder.called_from and holder.called_from != caller:
            caller = holder.called_from
            yield "", "", Cell("called from", "faint"), Cell(place(caller), "faint")
    if rest := shown.live_bytes - sum(holder.live_bytes for holder in shown.holders):
        yield *figures(rest), "", "the rest"


def _name(holder: Holder) -> str:
    kind = None if holder.kind == "unknown" else holder.kind
    return ", ".join(filter(None, [place(holder.source), kind, holder.part]))


def _growth(shown: ExplanationData) -> Document:
    growth = shown.growth
    yield Gap()
    if growth is None:
        if shown.remedies and not shown.modelled:
            yield Paragraph("Growth is unknown: the recording does not hold three like iterations.")
        return
    repeat = "iteration" if growth.certain else "repeat"
    repeats = counted(growth.iterations, repeat)
    rates = {
        f"live between {repeat}s": growth.held_bytes_per_iteration,
        f"live at each {repeat}'s peak": growth.peak_bytes_per_iteration,
        "reserved": growth.reserved_bytes_per_iteration,
    }
    is_noise = max(rates.values()) * growth.iterations <= _NOISE * shown.peak_reserved_bytes
    if not growth.sources and is_noise:
        yield Paragraph(f"Memory is steady over the {repeats}.")
    elif growth.released and not growth.certain:
        yield Paragraph(
            f"Memory rises over {repeats} and is then freed, as it is over a model's layers."
        )
    else:
        yield Heading(f"Growth in each of {repeats}")
        rates |= {f"kept by {place(g.source)}": g.bytes_per_iteration for g in growth.sources}
        yield Table("><", [(format_bytes(rate), name) for name, rate in rates.items()])


def _verdict(shown: ExplanationData) -> Document:
    yield Heading("Verdict")
    yield Paragraph(shown.verdict, indented=True)
    if not shown.remedies:
        return
    rows = [("as it is", format_bytes(shown.baseline_bytes or 0), "", "")]
    rows += map(_remedy, shown.remedies)
    yield Gap()
    yield Table("<>><", rows, ("remedy", "peak", "saving", ""))
    for remedy in shown.remedies:
        if remedy.detail.startswith("PYTORCH_CUDA_ALLOC_CONF="):
            yield Paragraph("settings:", "faint", indented=True)
            yield Code(f"  {remedy.detail}")
        else:
            yield Paragraph(f"{remedy.remedy}: {remedy.detail}", "faint", indented=True)


def _remedy(remedy: Remedy) -> tuple[str, str, str, str]:
    if remedy.peak_bytes is None:
        return remedy.remedy, "-", "-", ""
    saving = format_bytes(remedy.saving_bytes) if remedy.saving_bytes else "nothing"
    fit = {None: "", True: "fits", False: "does not fit"}[remedy.fits]
    return remedy.remedy, format_bytes(remedy.peak_bytes), saving, fit
