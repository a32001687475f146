"""What tensors take of a device's memory, and what planned code does to them besides kernels."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from zlib import crc32

import torch

from planner.core.cards import DEFAULT_CARD, Card, nearest_card
from planner.core.units import round_up
from planner.pytorch_internals.dispatch import dispatches_itself, storage_key, wrapped_tensors
from planner.recording.pytorch.operators import dense_parts, tensors_in

# PyTorch's CUDA allocator gives a large request a whole block that is up to this much larger.
UNSPLIT_REMAINDER = 2**20
_GRAIN, _SEGMENT_GRAIN, _OWN_SEGMENT = 512, 2 * 2**20, 10 * 2**20


def block_bytes(size: int, device: torch.device) -> int:
    """What the allocator counts for a request that it serves from a new segment."""
    if device.type == "cpu":
        return size
    size = round_up(size, _GRAIN)
    segment = round_up(size, _SEGMENT_GRAIN)
    return segment if size >= _OWN_SEGMENT and segment - size <= UNSPLIT_REMAINDER else size


def allocated_bytes(tensor: torch.Tensor, device: torch.device) -> int:
    """What the tensor's storage adds to the memory of `device`."""
    return block_bytes(tensor.untyped_storage().nbytes(), device) if tensor.device == device else 0


def key_of(tensor: torch.Tensor) -> int:
    return storage_key(tensor.untyped_storage())


def plain_tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    """Those that have a storage of their own, and those that the others wrap."""
    found: list[torch.Tensor] = []
    for tensor in tensors_in(values):
        if dispatches_itself(type(tensor)):
            found += plain_tensors(wrapped_tensors(tensor))
        else:
            found += dense_parts([tensor])
    return found


def bytes_on(device: torch.device, values: Iterable[Any]) -> int:
    return sum({key_of(t): allocated_bytes(t, device) for t in plain_tensors(values)}.values())


@cache
def card_of(device: torch.device) -> Card:
    """A CPU is given the default card's costs, so that it rehearses that card's plans."""
    if device.type != "cuda":
        return DEFAULT_CARD
    facts = torch.cuda.get_device_properties(device)
    return nearest_card(facts.name, (facts.major, facts.minor), facts.total_memory)


def span_length(tensor: torch.Tensor) -> int:
    """The elements from its first to its last, with any gaps between."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 if tensor.numel() else 0


def span_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((span_length(tensor),), (1,))


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, on which compiled kernels rely."""
    return span_of(tensor).clone().as_strided(tensor.shape, tensor.stride())


def random_state(device: torch.device) -> torch.Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.cuda.get_rng_state(device)


def _set_random_state(state: torch.Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.cuda.set_rng_state(state, device)


@contextmanager
def drawing_from(state: torch.Tensor, device: torch.device) -> Iterator[None]:
    """Draws the same numbers again, and leaves the generator as it was."""
    present = random_state(device)
    _set_random_state(state, device)
    try:
        yield
    finally:
        _set_random_state(present, device)


class Draw:
    """The random numbers of one kernel, which a repeat must draw again.

    Other threads share the generator, so each repeat is checked against the first run.
    """

    _TRIES = 4

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._state = random_state(self._device)
        self._outcome: Any = None

    def first(self, *results: Any) -> None:
        self._outcome = self._outcome_of(results)

    def repeats(self) -> Iterator[None]:
        """Each turn of a loop over this is a try. The loop ends once `matches`."""
        for _ in range(self._TRIES):
            with drawing_from(self._state, self._device):
                self._is_done = False
                yield
            if self._is_done:
                return
        raise RuntimeError(
            "another thread drew from PyTorch's global generator while a kernel did, so "
            "planner.compile cannot repeat that kernel. Give the thread its own torch.Generator"
        )

    def matches(self, *results: Any) -> None:
        self._is_done = self._outcome_of(results) == self._outcome

    def _outcome_of(self, results: Any) -> Any:
        if self._device.type == "cuda":  # its state is a position, which says what was drawn
            return random_state(self._device).numpy().tobytes()
        dense = (span_of(t) for t in tensors_in(results) if span_length(t) == t.numel())
        return [crc32(part.view(torch.uint8).numpy().data) for part in dense if part.is_cpu]
