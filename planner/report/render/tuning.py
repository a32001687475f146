"""What `tune` says."""

import re
import shlex

from planner.core.units import format_bytes
from planner.diagnosis.results import Trial, TuningData
from planner.report.render.comparison import title
from planner.report.render.document import Code, Document, Gap, Heading, Paragraph, Table
from planner.report.render.explanation import notes


def describe(shown: TuningData) -> Document:
    heading = f"{title(shown.name, shown.device)}: live peak {format_bytes(shown.live_bytes)}"
    if shown.capacity_bytes is not None:
        heading += f", capacity {format_bytes(shown.capacity_bytes)}"
    if shown.most_capacity_bytes != shown.capacity_bytes:
        heading += f" to {format_bytes(shown.most_capacity_bytes or 0)}"
    yield Heading(heading)
    trials = [shown.best, *shown.alternatives] if shown.helps else shown.alternatives
    fits, unsure = ("", "") if shown.capacity_bytes is None else ("fits", "maybe")
    rows = [_row(shown.current, unsure, " (current)"), *(_row(each, unsure) for each in trials)]
    yield Table(">>><", rows, ("reserved", "survives in", fits, "settings"))
    yield Gap()
    yield from _recommendation(shown)
    yield from notes(shown.notes)


def _row(trial: Trial, unsure: str, remark: str = "") -> tuple[str, ...]:
    least = trial.smallest_capacity_bytes
    return (
        format_bytes(trial.peak_reserved_bytes),
        "" if least is None else format_bytes(least),
        {None: unsure, True: "yes", False: "no"}[trial.survives],
        re.sub(r",(?=[a-z])", ", ", trial.settings) + remark,
    )


def _export(settings: str) -> Code:
    return Code(f"export PYTORCH_CUDA_ALLOC_CONF={shlex.quote(settings)}")


def _recommendation(shown: TuningData) -> Document:
    best, current = shown.best, shown.current
    if shown.helps:
        share = shown.saving_bytes / max(current.peak_reserved_bytes, 1)
        outcome = ""
        if current.survives is False:
            fates = {True: "survives", False: "still does not fit", None: "may survive"}
            outcome = f", and the run {fates[best.survives]}"
        yield Paragraph(f"This saves {format_bytes(shown.saving_bytes)} ({share:.1%}){outcome}:")
        yield _export(best.settings)
    else:
        yield Paragraph(
            f"No setting helps: none of the {shown.settings_tried - 1} others that were tried "
            + ("makes the run fit." if current.survives is False else "saves enough to matter.")
        )
    smallest = _exactly(best.smallest_capacity_bytes or 0)
    which = "it" if shown.helps else "the current settings"
    yield Paragraph(f"With {which}, the smallest capacity at which the run survives is {smallest}.")
    least = _exactly(shown.smallest_capacity_bytes)
    if shown.smallest_capacity_settings not in (best.settings, current.settings):
        yield Paragraph(f"This survives in as little as {least}:")
        yield _export(shown.smallest_capacity_settings)
    elif shown.smallest_capacity_settings != best.settings:
        yield Paragraph(f"The current settings survive in {least}, with retries.")


def _exactly(count: int) -> str:
    """In a form that --capacity takes."""
    whole = f"{count >> 20}MiB" if count % 2**20 == 0 else str(count)
    return format_bytes(count) + f" ({whole})" * (count >= 2**30 or count % 2**20 > 0)
