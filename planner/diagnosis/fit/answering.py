"""The answer to "will it fit?"."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers

from planner.core.errors import InputError
from planner.core.parallel import cores
from planner.core.trace import Trace
from planner.diagnosis.fit import packed_layers, scans
from planner.diagnosis.fit.batches import shortest_text
from planner.diagnosis.fit.compiled import compiled
from planner.diagnosis.fit.configs import Architecture
from planner.diagnosis.fit.largest import largest_batch, largest_length
from planner.diagnosis.fit.remedies import SEARCHES, Remedy
from planner.diagnosis.fit.setups import PRECISIONS, Machine, Setup, cannot_model
from planner.diagnosis.fit.sizing import Sizing
from planner.diagnosis.fit.trials import Trials
from planner.diagnosis.fit.workers import started
from planner.recording.pytorch.fake.placeholders import MADE_UP
from planner.recording.pytorch.fake.running import on_fake_gpu


@dataclass(frozen=True)
class Answer:
    architecture: Architecture
    setup: Setup
    machine: Machine
    sizing: Sizing
    fits: bool
    media_tokens: int  # of each text
    largest_batch: int
    largest_length: int | None
    remedies: list[Remedy]
    notes: list[str]
    are_limits_known: bool  # or a search for the largest batch or length was cut short
    trace: Trace | None

    @property
    def needed_bytes(self) -> int:
        return self.sizing.reserved_bytes + self.machine.context_bytes


@contextmanager
def _quick_and_quiet() -> Iterator[None]:
    """A recording makes many objects and few cycles. One thread makes forking safe."""
    verbosity, threads = transformers.logging.get_verbosity(), torch.get_num_threads()
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    torch.set_num_threads(1)
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        gc.enable()
        torch.set_num_threads(threads)
        transformers.logging.set_verbosity(verbosity)


def _check(trials: Trials, setup: Setup) -> None:
    name, is_packed = trials.architecture.name, trials.model.quantization(setup)
    if setup.four_bit and trials.architecture.quantization:
        raise InputError("this checkpoint is quantized already, so leave out --4bit")
    if is_packed and setup.ranks > 1:
        raise cannot_model("FSDP with quantized weights")
    if setup.checkpointing and not trials.architecture.kind.supports_gradient_checkpointing:
        raise InputError(f"transformers has no checkpointing for {name}")
    if setup.chunked_loss and not trials.architecture.is_decoder_only:
        raise InputError(f"--chunked-loss is for causal language models, and {name} is none")


def _assumptions(trials: Trials, setup: Setup) -> Iterator[str]:
    """About the last trial, which must be of this setup."""
    architecture, model = trials.architecture, trials.model
    yield from architecture.notes
    if idle := trials.idle_parts():
        yield (
            f"these inputs do not reach {' or '.join(idle)}, so the answer has no activations, "
            "gradients or optimizer state for that part of the model, only its weights"
        )
    shipped, quantization = architecture.quantization, model.quantization(setup)
    if shipped and (cause := shipped.why_unpacked(setup, trials.machine.card)):
        yield f"the weights count as unquantized: {cause}"
    elif shipped and shipped.method == "mxfp4":
        yield "transformers keeps mxfp4 weights packed only if triton and kernels are installed"
    has_experts = any(packed_layers.stacked_experts(model.module))
    if quantization and has_experts and not quantization.packs_experts:
        yield "bitsandbytes leaves experts that are stored as one tensor unquantized"
    is_narrow = PRECISIONS[setup.precision][0] != "float32"
    if is_narrow and model.is_widened(setup):
        yield (
            "peft's prepare_model_for_kbit_training makes all other weights float32; TRL's "
            "trainers do without it, and --prepared-by trl counts that"
        )
    elif is_narrow and setup.lora and not setup.float32_adapters:
        yield (
            "the adapters have the weights' type; peft makes them float32 unless it is given "
            "autocast_adapter_dtype=False, and --float32-adapters counts that"
        )
    if scans.has_scans(model.module):
        yield (
            "its recurrent layers are sized as transformers runs them in PyTorch; with "
            "flash-linear-attention or mamba-ssm installed, they take less"
        )


def _size_with_alternative(trials: Trials, setup: Setup) -> None:
    """Most remedies start from checkpointing, so another core tries that meanwhile."""
    checkpointed = trials.checkpointed(setup)
    jobs = [partial(trials.trial, checkpointed)] if checkpointed != setup and cores() > 1 else []
    with started(jobs, 1) as waits:
        for wait in () if trials.fits(setup) else waits:
            with suppress(InputError):  # the remedies that need it will say why it failed
                trials.tried[checkpointed] = wait()


def _searched(
    trials: Trials, setup: Setup, note: Callable[[str], None]
) -> tuple[int, int | None, bool, list[Remedy]]:
    """The largest batch, the longest text, whether both searches finished, and the remedies."""
    searches: list[Callable[[Trials, Setup], Any]] = [largest_batch, largest_length]
    searches += () if trials.fits(setup) else (compiled, *SEARCHES)
    jobs: list[Callable[[], Any]] = [partial(search, trials, setup) for search in searches]
    found: list[Remedy] = []
    with started(jobs, cores() if cores() > 1 else 0) as (batch, length, *remedies):
        sizes, are_known = [], True
        for name, wait, known in (("batch", batch, setup.batch), ("length", length, setup.length)):
            try:
                sizes.append(wait())
            except InputError as error:
                are_known = False
                sizes.append(known if trials.fits(setup) else 0)
                note(f"the largest {name} may be above {sizes[-1]}, since at another, {error}")
        for wait in remedies:
            try:
                found += wait()
            except InputError as error:
                note(f"a remedy was left out: {error}")
    found.sort(key=lambda r: (not r.same_training, r.time_overhead))
    return sizes[0], sizes[1], are_known, found


def answer(
    architecture: Architecture, setup: Setup, machine: Machine, with_trace: bool = False
) -> Answer:
    notes: dict[str, None] = {}
    trials = Trials(architecture, machine)
    _check(trials, setup)
    # Models drop padded images and patches by their values, and these inputs have no padding.
    fake_gpu = on_fake_gpu(machine.card, notes.setdefault, unknown_masks_keep_all=True)
    with _quick_and_quiet(), fake_gpu:
        trials.prepare(setup)
        if setup.length < (shortest := shortest_text(trials.model, setup)):
            notes.setdefault(f"the length is {shortest}, since images and sound take up tokens")
            setup = replace(setup, length=shortest)
        _size_with_alternative(trials, setup)
        notes |= dict.fromkeys(_assumptions(trials, setup))
        batch, length, are_limits_known, remedies = _searched(trials, setup, notes.setdefault)
        trace = trials.trace(setup) if with_trace else None
    notes.pop(MADE_UP, None)  # initializers ask about random weights, which changes no size
    return Answer(
        architecture,
        setup,
        machine,
        trials.size(setup),
        trials.fits(setup),
        trials.model.media.tokens,
        batch,
        length,
        remedies,
        [*notes],
        are_limits_known,
        trace,
    )
