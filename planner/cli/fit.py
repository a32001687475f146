import gc
import os
from typing import Annotated
from unittest.mock import patch

from typer import Argument, Option

from planner.cli import console, options
from planner.cli.command import Command
from planner.core.cards import DEFAULT_CARD, Card, find_card
from planner.core.errors import InputError, import_extra
from planner.core.units import parse_bytes
from planner.diagnosis.fit.setups import OPTIMIZERS, PRECISIONS, Setup, known_word
from planner.report.render.fit import fit_blocks, fit_json

_PEFT_NOTE = (
    "the adapters have the weights' type; peft makes them float32 unless it is given "
    "autocast_adapter_dtype=False, and --float32-adapters counts that"
)


def _card_and_capacity(gpu: str) -> tuple[Card, int]:
    if not gpu.strip()[:1].isdigit() or gpu.strip().isdigit():
        try:
            return (card := find_card(gpu)), card.memory_bytes
        except InputError as error:
            raise InputError(f"{error} (a size such as 24GiB also works)") from None
    return DEFAULT_CARD, parse_bytes(gpu)


def _load_libraries() -> None:
    gc.disable()  # their objects all stay, and looking for cycles among them takes a second
    try:
        with patch.dict(os.environ, USE_HUB_KERNELS="NO"):
            import_extra("torch", "fit")
            import_extra("transformers", "fit")
            import planner.diagnosis.fit.answering  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()


def fit(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A Hugging Face name, a folder or a config.json.")
    ],
    gpu: Annotated[str, Option(metavar="NAME_OR_SIZE", help="Such as rtx4090, h100 or 24GiB.")],
    batch: Annotated[int, Option(min=1, max=2**20, metavar="N", help="On each GPU.")] = 1,
    length: Annotated[
        int | None, Option(min=1, max=2**24, metavar="N", help="Tokens in each text.")
    ] = None,
    target_length: Annotated[
        int | None, Option(min=1, metavar="N", help="Tokens that a seq2seq model writes.")
    ] = None,
    image_size: Annotated[
        int | None, Option(min=1, metavar="N", help="The side of an image. Default: the model's.")
    ] = None,
    precision: Annotated[str, Option(metavar="NAME", help=", ".join(PRECISIONS))] = "bf16",
    optimizer: Annotated[str, Option(metavar="NAME", help=", ".join(OPTIMIZERS))] = "adamw",
    lora: Annotated[
        int | None, Option(min=1, metavar="RANK", help="Train adapters on every linear layer.")
    ] = None,
    four_bit: Annotated[bool, Option("--4bit", help="Hold frozen weights in 4 bits.")] = False,
    float32_adapters: Annotated[
        bool, Option("--float32-adapters", help="As peft makes them by default.")
    ] = False,
    checkpointing: Annotated[bool, Option("--checkpointing", help="Of every block.")] = False,
    accumulate: Annotated[int, Option(min=1, metavar="N", help="Batches in each update.")] = 1,
    ranks: Annotated[int, Option(min=1, metavar="N", help="Shard with FSDP over N GPUs.")] = 1,
    inference: Annotated[
        bool, Option("--inference", help="A forward pass that fills a KV cache.")
    ] = False,
    task: Annotated[
        str | None, Option(metavar="NAME", help="Another head, such as text-classifier.")
    ] = None,
    context: Annotated[
        str, Option(metavar="SIZE", help="What the driver and the CUDA context take.")
    ] = "1GiB",
    as_json: options.AsJson = False,
    html: options.Html = None,
) -> int:
    """Say whether a Hugging Face model fits a GPU, and if not, what would make it fit."""
    (card, capacity), context_bytes = _card_and_capacity(gpu), parse_bytes(context)
    precision = known_word("precision", precision, tuple(PRECISIONS))
    optimizer = known_word("optimizer", optimizer, OPTIMIZERS)
    _load_libraries()
    from planner.diagnosis.fit.answering import answer
    from planner.diagnosis.fit.configs import read_architecture

    architecture = read_architecture(model, task)
    options.check_outputs(html)
    reads_images = architecture.task == "image-classifier"
    for name, is_unused in (
        ("--length", length and reads_images),
        ("--image-size", image_size and not reads_images),
        ("--target-length", target_length and architecture.task != "seq2seq-lm"),
    ):
        if is_unused:
            console.note(f"{name} does not apply to {architecture.name}")
    setup = Setup(
        batch=batch,
        length=(image_size if reads_images else length) or architecture.usual_length(),
        target_length=target_length,
        precision=precision,
        optimizer=optimizer,
        lora=lora,
        four_bit=four_bit,
        float32_adapters=float32_adapters,
        checkpointing=checkpointing,
        accumulate=accumulate,
        ranks=ranks,
        inference=inference,
    )
    architecture.check_length(setup.length)
    if context_bytes >= capacity:
        raise InputError(f"the CUDA context, {context}, would fill {gpu}; --context sets it")
    result = answer(architecture, setup, card, capacity, context_bytes, with_trace=bool(html))
    is_narrow = PRECISIONS[precision][0] != "float32"
    for note in [
        *result.notes,
        *([_PEFT_NOTE] if lora and is_narrow and not float32_adapters else []),
    ]:
        console.note(note)
    blocks = fit_blocks(result, gpu)

    def save_page() -> None:
        if html and result.trace:
            from planner.report.pages import save_trace_page

            room = capacity - context_bytes
            save_trace_page(html, f"Will {model} fit?", blocks, result.trace, budget=room)

    with console.saving_first(save_page):
        if as_json:
            console.print_json(fit_json(result, gpu))
        else:
            console.show(blocks)
    return int(not result.fits)


COMMAND = Command("fit", fit)
