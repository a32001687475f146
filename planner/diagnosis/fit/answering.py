"""The answer to "will it fit?"."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import torch
import transformers

from planner.core.cards import Card
from planner.core.errors import InputError
from planner.core.trace import Trace
from planner.diagnosis.fit.configs import Architecture
from planner.diagnosis.fit.forking import started
from planner.diagnosis.fit.remedies import SEARCHES, Remedy
from planner.diagnosis.fit.setups import Setup
from planner.diagnosis.fit.sizing import Sizing
from planner.diagnosis.fit.trials import Trials
from planner.recording.pytorch.fake.placeholders import MADE_UP
from planner.recording.pytorch.fake.running import on_fake_gpu


@dataclass(frozen=True)
class Answer:
    architecture: Architecture
    setup: Setup
    capacity_bytes: int
    context_bytes: int
    sizing: Sizing
    largest_batch: int
    remedies: list[Remedy]
    notes: list[str]
    trace: Trace | None

    @property
    def needed_bytes(self) -> int:
        return self.sizing.reserved_bytes + self.context_bytes

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.capacity_bytes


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


def _size_with_alternative(trials: Trials, setup: Setup) -> None:
    """Most remedies start from checkpointing, so another core tries that meanwhile."""
    trials.prepare(setup)
    checkpointed = trials.checkpointed(setup)
    with started(partial(trials.size, checkpointed)) as wait:
        if not trials.fits(setup):
            with suppress(InputError):  # the remedies that need it will say why it failed
                trials.sizings[checkpointed] = wait()


def _remedies(
    trials: Trials, setup: Setup, note: Callable[[str], None]
) -> tuple[list[Remedy], int]:
    """Also gives the largest batch."""
    found: list[Remedy] = []
    with ExitStack() as stack:
        searches = () if trials.fits(setup) else SEARCHES
        waits = [stack.enter_context(started(partial(s, trials, setup))) for s in searches]
        largest = trials.largest_batch(setup)
        for wait in waits:
            try:
                found += wait()
            except InputError as error:
                note(f"a remedy was left out: {error}")
    return sorted(found, key=lambda r: (not r.same_training, r.time_overhead)), largest


def answer(
    architecture: Architecture,
    setup: Setup,
    card: Card,
    capacity: int,
    context: int,
    with_trace: bool = False,
) -> Answer:
    notes: dict[str, None] = {}
    trials = Trials(architecture, card, capacity - context)
    with _quick_and_quiet(), on_fake_gpu(card, notes.setdefault):
        _size_with_alternative(trials, setup)
        remedies, largest = _remedies(trials, setup, notes.setdefault)
        trace = trials.trace(setup) if with_trace else None
        if setup.four_bit and trials.has_stacked_experts():
            notes.setdefault(
                "bitsandbytes leaves experts that are stored as one tensor unquantized"
            )
    notes.pop(MADE_UP, None)  # initializers ask about random weights, which changes no size
    return Answer(
        architecture,
        setup,
        capacity,
        context,
        trials.sizings[setup],
        largest,
        remedies,
        [*notes],
        trace,
    )
