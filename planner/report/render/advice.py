"""What `planner advise` prints above its code."""

from collections.abc import Iterator

from planner.core.units import format_bytes
from planner.diagnosis.advice import Advice, Alternative
from planner.report.render.document import Block, Cell, Gap, Paragraph, Table


def _row(label: str, figures: Alternative, recorded: int) -> list[str | Cell]:
    return [
        label,
        format_bytes(figures.peak_bytes),
        f"{figures.peak_bytes / max(recorded, 1):.0%}",
        f"{figures.recompute_overhead:.1%}",
        Cell("yes", "good") if figures.fits else Cell("no", "bad"),
    ]


def advice_blocks(advice: Advice) -> Iterator[Block]:
    budget, count = format_bytes(advice.budget_bytes), len(advice.modules)
    modules = f"{count} module{'s' * (count != 1)}"
    if not advice.fits:
        least = format_bytes(advice.peak_bytes)
        verdict = f"No checkpoints were found that fit {advice.name} in {budget}."
        yield Paragraph(f"{verdict} The least peak found is {least}.", "bad")
    elif count:
        yield Paragraph(f"Checkpoint {modules} to fit {advice.name} in {budget}.", "strong")
    else:
        yield Paragraph(f"{advice.name} already fits in {budget}.", "strong")

    own = Alternative(advice.peak_bytes, advice.recompute_overhead, advice.fits)
    choices = {
        "as recorded": Alternative(advice.live_bytes, 0, advice.live_bytes <= advice.budget_bytes),
        f"checkpointing the {modules} below": own if count else None,
        "checkpointing every block": advice.every_block,
        "joint, which repeats single operators": advice.joint,
    }
    rows = [
        _row(label, figures, advice.live_bytes) for label, figures in choices.items() if figures
    ]
    yield Gap()
    yield Table("<>>><", rows, ["", "live peak", "share", "overhead", "fits"])
    for note in advice.notes:
        yield from (Gap(), Paragraph(note, "faint"))
    if count:
        yield from (Gap(), Paragraph("Run this once, before training:"))
