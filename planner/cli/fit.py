import gc
import logging
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from unittest.mock import patch

from typer import Argument, Option

from planner.cli import console, options
from planner.cli.command import Command
from planner.core.cards import DEFAULT_CARD, Card, find_card
from planner.core.errors import InputError, import_extra
from planner.core.units import parse_bytes
from planner.diagnosis.fit.setups import (
    MOST_BATCH,
    MOST_LENGTH,
    OPTIMIZERS,
    PRECISIONS,
    PREPARATIONS,
    Machine,
    Setup,
    known_word,
)
from planner.report.render.fit import fit_blocks, fit_json
from planner.strategies.solving import parse_link

if TYPE_CHECKING:
    from planner.diagnosis.fit.configs import Architecture

_SECONDS_OF_SOUND = 30


def _card_and_capacity(gpu: str) -> tuple[Card, int]:
    if not gpu.strip()[:1].isdigit() or gpu.strip().isdigit():
        try:
            return (card := find_card(gpu)), card.memory_bytes
        except InputError as error:
            raise InputError(f"{error} (a size such as 24GiB also works)") from None
    return DEFAULT_CARD, parse_bytes(gpu)


def _machine(gpu: str, context: str, link: str | None, host_memory: str | None) -> Machine:
    (card, capacity), context_bytes = _card_and_capacity(gpu), parse_bytes(context)
    if context_bytes >= capacity:
        raise InputError(f"the CUDA context, {context}, would fill {gpu}; --context sets it")
    speed = card.link_bytes_per_second if link is None else parse_link(link)
    host = None if host_memory is None else parse_bytes(host_memory)
    return Machine(card, capacity, context_bytes, speed, host)


def _inputs(
    architecture: "Architecture",
    length: int | None,
    target_length: int | None,
    images: int | None,
    image_size: int | None,
    seconds: float | None,
) -> dict[str, Any]:
    """The fields of a `Setup` that describe one sample."""
    classifies_images = architecture.task == "image-classifier"
    writes_apart = architecture.is_generative and not architecture.is_decoder_only
    for name, is_unused in (
        ("--length", length and not architecture.has_texts),
        ("--target-length", target_length and not writes_apart),
        ("--images", images and not architecture.sees),
        ("--image-size", image_size and not (classifies_images or architecture.sees)),
        ("--audio-seconds", seconds and not architecture.hears),
    ):
        if is_unused:
            console.note(f"{name} does not apply to {architecture.name}")
    if classifies_images:
        return {"length": image_size or architecture.usual_length()}
    if not architecture.reads_texts:
        if (images == 0 and architecture.sees) or (seconds == 0 and architecture.hears):
            raise InputError(f"{architecture.name} reads no texts, so it needs its images or sound")
        length, target_length = target_length or length, None
    if seconds is None and not architecture.sees:
        seconds = _SECONDS_OF_SOUND
    return {
        "length": length or architecture.usual_length(),
        "target_length": target_length if writes_apart else None,
        "images": (1 if images is None else images) if architecture.sees else 0,
        "image_size": image_size if architecture.sees else None,
        "audio_seconds": seconds if architecture.hears else None,
    }


def _load_libraries() -> None:
    gc.disable()  # their objects all stay, and looking for cycles among them takes a second
    logging.disable(logging.WARNING)  # they warn of each other's versions as they load
    try:
        with patch.dict(os.environ, USE_HUB_KERNELS="NO"):
            import_extra("torch", "fit")
            import_extra("transformers", "fit")
            import planner.diagnosis.fit.answering  # noqa: F401
    finally:
        logging.disable(logging.NOTSET)
        gc.freeze()
        gc.enable()


def fit(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A Hugging Face name, a folder or a config.json.")
    ],
    gpu: Annotated[str, Option(metavar="NAME_OR_SIZE", help="Such as rtx4090, h100 or 24GiB.")],
    batch: Annotated[int, Option(min=1, max=MOST_BATCH, metavar="N", help="On each GPU.")] = 1,
    length: Annotated[
        int | None, Option(min=1, max=MOST_LENGTH, metavar="N", help="Tokens in each text.")
    ] = None,
    target_length: Annotated[
        int | None,
        Option(min=1, max=MOST_LENGTH, metavar="N", help="Tokens that a seq2seq model writes."),
    ] = None,
    images: Annotated[
        int | None, Option(min=0, max=64, metavar="N", help="Images in each text. Default: 1.")
    ] = None,
    image_size: Annotated[
        int | None, Option(min=1, max=8192, metavar="N", help="The side of an image, in pixels.")
    ] = None,
    audio_seconds: Annotated[
        float | None, Option(min=0, max=3600, metavar="N", help="In each sample. Default: 30.")
    ] = None,
    precision: Annotated[str, Option(metavar="NAME", help=", ".join(PRECISIONS))] = "bf16",
    optimizer: Annotated[str, Option(metavar="NAME", help=", ".join(OPTIMIZERS))] = "adamw",
    lora: Annotated[
        int | None, Option(min=1, max=2**16, metavar="RANK", help="Train adapters of this rank.")
    ] = None,
    lora_targets: Annotated[
        str | None, Option(metavar="NAMES", help="Such as q_proj,v_proj. Default: all-linear.")
    ] = None,
    lora_dropout: Annotated[float, Option(metavar="SHARE", help="As peft's lora_dropout.")] = 0.0,
    four_bit: Annotated[bool, Option("--4bit", help="Hold frozen weights in 4 bits.")] = False,
    prepared_by: Annotated[
        str, Option(metavar="NAME", help="peft or trl, which readies 4 or 8 bits for training.")
    ] = "peft",
    float32_adapters: Annotated[
        bool, Option("--float32-adapters", help="As peft makes them by default.")
    ] = False,
    checkpointing: Annotated[bool, Option("--checkpointing", help="Of every block.")] = False,
    offload: Annotated[bool, Option("--offload", help="Checkpoints go to the host.")] = False,
    chunked_loss: Annotated[
        bool, Option("--chunked-loss", help="As TRL's SFTTrainer computes it.")
    ] = False,
    accumulate: Annotated[
        int, Option(min=1, max=MOST_BATCH, metavar="N", help="Batches in each update.")
    ] = 1,
    ranks: Annotated[
        int, Option(min=1, max=2**16, metavar="N", help="Shard with FSDP over N GPUs.")
    ] = 1,
    inference: Annotated[
        bool, Option("--inference", help="A forward pass that fills a KV cache.")
    ] = False,
    task: Annotated[
        str | None, Option(metavar="NAME", help="Another head, such as text-classifier.")
    ] = None,
    context: Annotated[
        str, Option(metavar="SIZE", help="What the driver and the CUDA context take.")
    ] = "1GiB",
    link: Annotated[
        str | None, Option(metavar="SPEED", help="To the host. Default: the card's PCIe link.")
    ] = None,
    host_memory: Annotated[
        str | None, Option(metavar="SIZE", help="The most that a run may hold on the host.")
    ] = None,
    as_json: options.AsJson = False,
    html: options.Html = None,
) -> int:
    """Say whether a Hugging Face model fits a GPU, and if not, what would make it fit."""
    machine = _machine(gpu, context, link, host_memory)
    precision = known_word("precision", precision, tuple(PRECISIONS))
    optimizer = known_word("optimizer", optimizer, OPTIMIZERS)
    prepared_by = known_word("preparation", prepared_by, PREPARATIONS)
    targets = tuple(re.findall(r"[^\s,]+", lora_targets or ""))
    _load_libraries()
    from planner.diagnosis.fit.answering import answer
    from planner.diagnosis.fit.configs import read_architecture

    architecture = read_architecture(model, task)
    options.check_outputs(html)
    setup = Setup(
        batch=batch,
        **_inputs(architecture, length, target_length, images, image_size, audio_seconds),
        precision=precision,
        optimizer=optimizer,
        lora=lora,
        lora_targets=None if targets in ((), ("all-linear",)) else targets,
        lora_dropout=lora_dropout,
        four_bit=four_bit,
        prepared_by=prepared_by,
        float32_adapters=float32_adapters,
        checkpointing=checkpointing or offload,
        offload=offload,
        chunked_loss=chunked_loss,
        accumulate=accumulate,
        ranks=ranks,
        inference=inference,
    )
    architecture.check_length(max(setup.length, setup.target_length or 0))
    result = answer(architecture, setup, machine, with_trace=bool(html))
    for note in result.notes:
        console.note(note)
    blocks = fit_blocks(result, gpu)

    def save_page() -> None:
        if html and result.trace:
            from planner.report.pages import save_trace_page

            name = architecture.name if Path(model).expanduser().exists() else model
            title = f"Will {name} fit on {gpu}?"
            save_trace_page(html, title, blocks, result.trace, budget=machine.room)

    with console.saving_first(save_page):
        if as_json:
            console.print_json(fit_json(result, gpu))
        else:
            console.show(blocks)
    return int(not result.fits)


COMMAND = Command("fit", fit)
