"""The answer of `fit`, as blocks and as JSON."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from planner.core.text import counted
from planner.core.units import format_bytes
from planner.report.render.document import Block, Code, Gap, Heading, Paragraph, Table, styled

if TYPE_CHECKING:
    from planner.diagnosis.fit.answering import Answer

_LABELS = {"optimizer_state": "optimizer state", "kv_cache": "KV cache"}


def fit_json(answer: "Answer", gpu: str) -> dict[str, Any]:
    sizing = answer.sizing
    remedies = [asdict(remedy) for remedy in answer.remedies]
    for remedy in remedies:
        remedy["needed_bytes"] = remedy.pop("reserved_bytes") + answer.machine.context_bytes
    return {
        "fits": answer.fits,
        "peak_bytes": sizing.peak_bytes,
        "needed_bytes": answer.needed_bytes,
        "capacity_bytes": answer.machine.capacity_bytes,
        "margin_bytes": answer.machine.capacity_bytes - answer.needed_bytes,
        "largest_batch": answer.largest_batch,
        "largest_length": answer.largest_length,
        "host_bytes": sizing.host_bytes,
        "at_peak_bytes": sizing.at_peak,
        "largest_bytes": sizing.largest,
        "allocator_waste_bytes": sizing.reserved_bytes - sizing.peak_bytes,
        "context_bytes": answer.machine.context_bytes,
        "remedies": remedies,
        "architecture": answer.architecture.name,
        "task": answer.architecture.task,
        "gpu": gpu,
        "link_bytes_per_second": answer.machine.link_bytes_per_second,
        "media_tokens": answer.media_tokens,
        "setup": asdict(answer.setup),
        "notes": answer.notes,
    }


def _sample(answer: "Answer") -> str:
    setup, architecture = answer.setup, answer.architecture
    if architecture.task == "image-classifier":
        return f"{setup.length} x {setup.length} pixels"
    media = counted(setup.images, "image") if setup.images else ""
    media = media or (f"{setup.audio_seconds:g} s of sound" if setup.audio_seconds else "")
    text = f"{setup.length} tokens"
    if not architecture.reads_texts:
        return f"{media} in and {text} out" if architecture.has_texts else media
    if media:
        text += f" with {media}" + f" ({answer.media_tokens} of them)" * (answer.media_tokens > 1)
    if architecture.is_generative and not architecture.is_decoder_only:
        text += f" in and {setup.target_length or setup.length} out"
    return text


def _question(answer: "Answer") -> str:
    setup, shipped = answer.setup, answer.architecture.quantization
    is_packed = shipped and not shipped.why_unpacked(setup, answer.machine.card)
    words = [
        f"batch {setup.batch} of {_sample(answer)}",
        setup.precision,
        "inference" if setup.inference else setup.optimizer,
        setup.four_bit and "4-bit weights",
        shipped and is_packed and f"{shipped.method} weights",
        setup.lora and f"LoRA of rank {setup.lora}",
        setup.lora_targets and f"on {' '.join(setup.lora_targets)}",
        setup.checkpointing and ("offloaded checkpoints" if setup.offload else "checkpointing"),
        setup.chunked_loss and "chunked loss",
        setup.accumulate > 1 and f"accumulated {setup.accumulate} times",
        setup.ranks > 1 and f"one of {setup.ranks} FSDP ranks",
    ]
    return (
        f"{answer.architecture.name}: {', '.join(word for word in words if isinstance(word, str))}"
    )


def _verdict(answer: "Answer", gpu: str) -> Paragraph:
    margin = format_bytes(abs(answer.machine.capacity_bytes - answer.needed_bytes))
    needs = (
        f"It needs {format_bytes(answer.needed_bytes)} of the "
        f"{format_bytes(answer.machine.capacity_bytes)} on {gpu}"
    )
    if answer.fits:
        return Paragraph(f"Yes, it fits. {needs}, which leaves {margin}.", "good")
    if answer.needed_bytes <= answer.machine.capacity_bytes:
        host = f"{format_bytes(answer.sizing.host_bytes)} on the host"
        return Paragraph(f"No, it does not fit. {needs}, but {host}, which is too much.", "bad")
    return Paragraph(f"No, it does not fit. {needs}, which is {margin} too much.", "bad")


def _parts(answer: "Answer") -> Table:
    sizing = answer.sizing
    rows: list[Any] = [
        [_LABELS.get(part, part), format_bytes(sizing.at_peak[part]), format_bytes(most)]
        for part, most in sizing.largest.items()
        if most
    ]
    if rounding := sizing.at_peak["rounding"]:
        rows.append(["rounding", format_bytes(rounding), ""])
    rows += [
        styled(["peak of live tensors", format_bytes(sizing.peak_bytes), ""], "strong"),
        ["allocator waste", format_bytes(sizing.reserved_bytes - sizing.peak_bytes), ""],
        ["CUDA context (assumed)", format_bytes(answer.machine.context_bytes), ""],
        styled(["needed", format_bytes(answer.needed_bytes), ""], "strong"),
    ]
    if sizing.host_bytes:
        rows.append(["on the host", "", format_bytes(sizing.host_bytes)])
    return Table("<>>", rows, ["memory", "at the peak", "at its most"])


def _remedies(answer: "Answer") -> list[Block]:
    if not answer.remedies:
        return [Paragraph("None of the usual changes makes it fit on this card.")]
    remedies, context = answer.remedies, answer.machine.context_bytes
    names = [f"{number}. {remedy.name}" for number, remedy in enumerate(remedies, 1)]
    columns = {
        "change": names,
        "needed": [format_bytes(remedy.reserved_bytes + context) for remedy in remedies],
        "host": [format_bytes(r.host_bytes) if r.host_bytes else "" for r in remedies],
        "time": [f"{remedy.time_overhead:+.0%}" for remedy in remedies],
        "longest": [f"{r.largest_length:,}" if r.largest_length else "" for r in remedies],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    legend = "Time is estimated for each sample, without communication between GPUs."
    legend += " Longest is the most tokens that a text may then have." * ("longest" in columns)
    blocks: list[Block] = [
        Heading("What would make it fit"),
        Table("<".ljust(len(columns), ">"), list(zip(*columns.values(), strict=True)), [*columns]),
        Paragraph(legend, "faint"),
    ]
    for name, remedy in zip(names, remedies, strict=True):
        blocks += [Gap(), Paragraph(name, "strong"), Code(remedy.code)]
    return blocks


def _limits(answer: "Answer") -> str:
    batch, length = answer.largest_batch, answer.largest_length
    if not answer.are_limits_known:
        return "The largest batch or the longest text could not be found; a note says why."
    text = f"The largest batch that fits is {batch}." if batch else "Not even a batch of 1 fits."
    if length:
        limit = ", which is the model's limit" * (length == answer.architecture.most_length)
        text += f" At batch {answer.setup.batch}, texts of up to {length:,} tokens fit{limit}."
    elif length == 0:
        text += " Shorter texts do not help."
    return text


def fit_blocks(answer: "Answer", gpu: str) -> list[Block]:
    return [
        Paragraph(_question(answer), "strong"),
        _verdict(answer, gpu),
        _parts(answer),
        Paragraph(_limits(answer)),
        *([] if answer.fits else _remedies(answer)),
    ]
