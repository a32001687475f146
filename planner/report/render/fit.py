"""The answer of `fit`, as blocks and as JSON."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from planner.core.units import format_bytes
from planner.report.render.document import Block, Code, Gap, Heading, Paragraph, Table, styled

if TYPE_CHECKING:
    from planner.diagnosis.fit.answering import Answer

_LABELS = {"optimizer_state": "optimizer state", "kv_cache": "KV cache"}


def fit_json(answer: "Answer", gpu: str) -> dict[str, Any]:
    sizing = answer.sizing
    remedies = [asdict(remedy) for remedy in answer.remedies]
    for remedy in remedies:
        remedy["needed_bytes"] = remedy.pop("reserved_bytes") + answer.context_bytes
    return {
        "fits": answer.fits,
        "peak_bytes": sizing.peak_bytes,
        "needed_bytes": answer.needed_bytes,
        "capacity_bytes": answer.capacity_bytes,
        "margin_bytes": answer.capacity_bytes - answer.needed_bytes,
        "largest_batch": answer.largest_batch,
        "at_peak_bytes": sizing.at_peak,
        "largest_bytes": sizing.largest,
        "allocator_waste_bytes": sizing.reserved_bytes - sizing.peak_bytes,
        "context_bytes": answer.context_bytes,
        "remedies": remedies,
        "architecture": answer.architecture.name,
        "task": answer.architecture.task,
        "gpu": gpu,
        "setup": asdict(answer.setup),
        "notes": answer.notes,
    }


def _question(answer: "Answer") -> str:
    setup, task = answer.setup, answer.architecture.task
    shape = f"{setup.length} tokens"
    if task == "image-classifier":
        shape = f"{setup.length} x {setup.length} pixels"
    elif task == "seq2seq-lm":
        shape += f" in and {setup.target_length or setup.length} out"
    words = [
        f"batch {setup.batch} of {shape}",
        setup.precision,
        "inference" if setup.inference else setup.optimizer,
        setup.four_bit and "4-bit weights",
        setup.lora and f"LoRA of rank {setup.lora}",
        setup.checkpointing and "checkpointing",
        setup.accumulate > 1 and f"accumulated {setup.accumulate} times",
        setup.ranks > 1 and f"one of {setup.ranks} FSDP ranks",
    ]
    return (
        f"{answer.architecture.name}: {', '.join(word for word in words if isinstance(word, str))}"
    )


def _verdict(answer: "Answer", gpu: str) -> Paragraph:
    margin = format_bytes(abs(answer.capacity_bytes - answer.needed_bytes))
    needs = (
        f"It needs {format_bytes(answer.needed_bytes)} of the "
        f"{format_bytes(answer.capacity_bytes)} on {gpu}"
    )
    if answer.fits:
        return Paragraph(f"Yes, it fits. {needs}, which leaves {margin}.", "good")
    return Paragraph(f"No, it does not fit. {needs}, which is {margin} too much.", "bad")


def _parts(answer: "Answer") -> Table:
    sizing = answer.sizing
    rows: list[Any] = [
        [_LABELS.get(part, part), format_bytes(sizing.at_peak[part]), format_bytes(most)]
        for part, most in sizing.largest.items()
        if most
    ]
    rows += [
        styled(["peak of live tensors", format_bytes(sizing.peak_bytes), ""], "strong"),
        ["allocator waste", format_bytes(sizing.reserved_bytes - sizing.peak_bytes), ""],
        ["CUDA context (assumed)", format_bytes(answer.context_bytes), ""],
        styled(["needed", format_bytes(answer.needed_bytes), ""], "strong"),
    ]
    return Table("<>>", rows, ["memory", "at the peak", "at its most"])


def _remedies(answer: "Answer") -> list[Block]:
    if not answer.remedies:
        return [Paragraph("None of the usual changes makes it fit on this card.")]
    rows = [
        [
            f"{number}. {remedy.name}",
            format_bytes(remedy.peak_bytes),
            format_bytes(remedy.reserved_bytes + answer.context_bytes),
            f"{remedy.time_overhead:+.0%}",
        ]
        for number, remedy in enumerate(answer.remedies, 1)
    ]
    blocks: list[Block] = [
        Heading("What would make it fit"),
        Table("<>>>", rows, ["change", "peak", "needed", "time"]),
        Paragraph("Time is estimated kernel time for each sample, without communication.", "faint"),
    ]
    for row, remedy in zip(rows, answer.remedies, strict=True):
        blocks += [Gap(), Paragraph(row[0], "strong"), Code(remedy.code)]
    return blocks


def fit_blocks(answer: "Answer", gpu: str) -> list[Block]:
    largest = f"The largest batch that fits is {answer.largest_batch}."
    return [
        Paragraph(_question(answer), "strong"),
        _verdict(answer, gpu),
        _parts(answer),
        Paragraph(largest if answer.largest_batch else "Not even a batch of 1 fits as it is."),
        *([] if answer.fits else _remedies(answer)),
    ]
