"""Explanations and tunings as text for an 80-column terminal."""

import re
import shlex
import textwrap
from collections.abc import Iterable, Iterator

from planner.core.text import printable
from planner.core.units import format_bytes
from planner.diagnosis.results import Explanation, FailedRequest, Remedy, Trial, Tuning

WIDTH = 80
_NOISE = 0.01  # of the peak: growth below this is not shown
_POINTS = {
    "peak": "at the peak of live bytes",
    "reserved": "at the peak of reserved bytes",
    "oom": "at a failed request",
    "start": "at the start",
    "end": "at the end",
}


def _size(count: int | None) -> str:
    return f"{'' if count is None else format_bytes(count):>11}"


def _share(part: int, whole: int) -> str:
    return f"{part / max(whole, 1):6.1%}"


def _paragraph(text: str, lead: str = "") -> str:
    """Words stay whole, so that a settings string can be copied."""
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _fitted(lead: str, name: str) -> str:
    """A name that is too long loses its folders, and then its end."""
    name, room = printable(name), WIDTH - len(lead)
    while len(name) > room and "/" in name.partition(" (")[0]:
        name = name.partition("/")[2]
    return lead + (name if len(name) <= room else name[: room - 3] + "...")


def _sections(*sections: Iterable[str]) -> str:
    return "\n\n".join(filter(None, ("\n".join(lines) for lines in sections)))


def _title(name: str, device: str | None) -> str:
    return name + (f" on {device}" if device else "")


def _notes(notes: list[str]) -> Iterator[str]:
    return (_paragraph(note, "- ") for note in notes)


def explanation_text(shown: Explanation) -> str:
    when = "in its final state"
    if shown.point != "final state":
        when = f"at time {shown.time}"
        when = f"{_POINTS[shown.point]} (time {shown.time})" if shown.point in _POINTS else when
    model = ", as PyTorch's default allocator would hold it" if shown.modelled else ""
    return _sections(
        [_paragraph(f"{_title(shown.name, shown.device)}, {when}{model}")],
        _breakdown(shown),
        _failure(shown.failed_request, shown.capacity_bytes),
        _holders(shown),
        _pinned(shown),
        _growth(shown),
        _verdict(shown),
        _notes(shown.notes),
    )


def _breakdown(shown: Explanation) -> Iterator[str]:
    reserved, peak = shown.reserved_bytes, shown.peak_reserved_bytes
    yield f"Reserved  {_size(reserved)}" + f"          at its peak, {format_bytes(peak)}" * (
        peak > reserved
    )
    for name, count, meaning in [
        ("live", shown.live_bytes, "what the program asked for"),
        ("rounding", shown.rounding_bytes, "added to live blocks"),
        ("pending", shown.pending_bytes, "freed, but in use on another stream"),
        (
            "stranded",
            shown.stranded_bytes,
            f"free; {format_bytes(shown.releasable_bytes)} of it can be released",
        ),
    ]:
        yield f"  {name:8}{_size(count)}  {_share(count, reserved)}  {meaning}"
    yield f"The largest free block is {format_bytes(shown.largest_free_block_bytes)}."


def _failure(failed: FailedRequest | None, capacity: int | None) -> Iterator[str]:
    if failed is None:
        return
    lead = f"{'Failed request':26}{_size(failed.size_bytes)}  "
    yield _fitted(lead, failed.source or "").rstrip()
    for name, count in [
        ("largest block it can use", failed.largest_usable_block_bytes),
        ("free on the device", failed.device_free_bytes),
        ("capacity", capacity),
    ]:
        if count is not None:
            yield f"  {name:24}{_size(count)}"


def _blocks(count: int) -> str:
    return f"{count:,} block{'s' * (count != 1)}"


def _holders(shown: Explanation) -> Iterator[str]:
    if not shown.holders:
        return
    yield f"Live bytes by {'operator and kind' if shown.modelled else 'source line'}"
    for holder in shown.holders:
        share = _share(holder.live_bytes, shown.live_bytes)
        lead = f"  {_size(holder.live_bytes)} {share} {_blocks(holder.blocks):>12}  "
        yield _fitted(lead, holder.source + (f", {holder.kind}" if holder.kind else ""))
        if holder.inside:
            yield _fitted(f"{'in ':>{len(lead)}}", holder.inside)
    if rest := shown.live_bytes - sum(holder.live_bytes for holder in shown.holders):
        yield f"  {_size(rest)} {_share(rest, shown.live_bytes)} {'':12}  the rest"


def _pinned(shown: Explanation) -> Iterator[str]:
    if shown.pinned_segments:
        yield "Small blocks that pin large segments"
    for pinned in shown.pinned_segments:
        lead = f"  {_size(pinned.live_bytes)} pins {_size(pinned.segment_bytes)}  "
        yield _fitted(lead, pinned.source)


def _growth(shown: Explanation) -> Iterator[str]:
    growth, peak = shown.growth, shown.peak_reserved_bytes
    if growth is None:
        if shown.remedies and not shown.modelled:
            yield "Growth is unknown: the recording does not hold three like iterations."
        return
    rates = {
        "live between iterations": growth.held_bytes_per_iteration,
        "live at each iteration's peak": growth.peak_bytes_per_iteration,
        "reserved": growth.reserved_bytes_per_iteration,
    }
    if not growth.sources and max(rates.values()) * growth.iterations <= _NOISE * peak:
        yield f"Memory is steady over the {growth.iterations:,} iterations."
        return
    yield f"Growth in each of {growth.iterations:,} iterations"
    yield from (f"  {_size(rate)}  {name}" for name, rate in rates.items())
    for grower in growth.sources:
        yield _fitted(f"  {_size(grower.bytes_per_iteration)}  kept by ", grower.source)


def _verdict(shown: Explanation) -> Iterator[str]:
    yield "Verdict"
    yield _paragraph(shown.verdict, "  ")
    if shown.baseline_bytes not in (None, shown.peak_reserved_bytes):
        yield f"  {'as it is':15}it would peak at {_size(shown.baseline_bytes).strip()}"
    yield from map(_remedy, shown.remedies)


def _remedy(remedy: Remedy) -> str:
    lead = f"  {remedy.remedy:15}"
    if remedy.peak_bytes is None:
        return _paragraph(remedy.detail, lead)
    saving = format_bytes(remedy.saving_bytes) if remedy.saving_bytes else "nothing"
    fit = {None: "", True: ", and fits", False: ", and does not fit"}[remedy.fits]
    summary = f"{lead}saves {saving}: it peaks at {format_bytes(remedy.peak_bytes)}{fit}"
    longest_word = max(map(len, remedy.detail.split()))
    indent = max(min(len(lead), WIDTH - longest_word), 0)
    return f"{summary}\n{_paragraph(remedy.detail, ' ' * indent)}"


def tuning_text(shown: Tuning) -> str:
    title = f"{_title(shown.name, shown.device)}: live peak {format_bytes(shown.live_bytes)}"
    if shown.capacity_bytes is not None:
        title += f", capacity {format_bytes(shown.capacity_bytes)}"
    fits = "" if shown.capacity_bytes is None else "fits  "
    trials = [shown.best, *shown.alternatives] if shown.helps else shown.alternatives
    table = [
        f"{'peak':>11}  {'smallest':>11}",
        f"{'reserved':>11}  {'capacity':>11}  {fits}settings",
        _trial(shown.current, " (current)"),
        *map(_trial, trials),
    ]
    return _sections([_paragraph(title)], table, _recommendation(shown), _notes(shown.notes))


def _trial(trial: Trial, remark: str = "") -> str:
    fits = {None: "", True: "yes   ", False: "no    "}[trial.survives]
    lead = f"{_size(trial.peak_reserved_bytes)}  {_size(trial.smallest_capacity_bytes)}  {fits}"
    return _paragraph(re.sub(r",(?=[a-z])", ", ", trial.settings) + remark, lead)


def _export(settings: str) -> str:
    return f"  export PYTORCH_CUDA_ALLOC_CONF={shlex.quote(printable(settings))}"


def _recommendation(shown: Tuning) -> Iterator[str]:
    best, current = shown.best, shown.current
    if shown.helps:
        share = shown.saving_bytes / max(current.peak_reserved_bytes, 1)
        outcome = ""
        if current.survives is False:
            outcome = f", and the run {'survives' if best.survives else 'still does not fit'}"
        yield f"This saves {format_bytes(shown.saving_bytes)} ({share:.1%}){outcome}:"
        yield _export(best.settings)
    else:
        yield _paragraph(
            f"No setting helps: none of the {shown.settings_tried - 1} others that were tried "
            + ("makes the run fit." if current.survives is False else "saves enough to matter.")
        )
    smallest = _exactly(best.smallest_capacity_bytes or 0)
    which = "it" if shown.helps else "the current settings"
    yield _paragraph(
        f"With {which}, the smallest capacity at which the run survives is {smallest}."
    )
    if shown.smallest_capacity_settings != best.settings:
        least = _exactly(shown.smallest_capacity_bytes)
        if shown.smallest_capacity_settings == current.settings:
            yield _paragraph(f"The current settings survive in {least}, with retries.")
            return
        yield f"This survives in as little as {least}:"
        yield _export(shown.smallest_capacity_settings)


def _exactly(count: int) -> str:
    """In a form that --capacity takes."""
    whole = f"{count >> 20}MiB" if count % 2**20 == 0 else str(count)
    return format_bytes(count) + f" ({whole})" * (count >= 2**30 or count % 2**20 > 0)
