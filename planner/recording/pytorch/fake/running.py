"""The whole of a fake run."""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from io import BytesIO
from typing import Any, NoReturn
from unittest.mock import patch

import torch
import torch.distributed as distributed

from planner.core.cards import Card
from planner.pytorch_internals import fake
from planner.recording.pytorch.fake import autocast, cuda_api, cuda_paths, placeholders
from planner.recording.pytorch.fake.kernels import FakeKernels


class _Inspector(pickle.Pickler):
    def __init__(self, stop: Callable[[], NoReturn]) -> None:
        super().__init__(BytesIO())
        self._stop = stop

    def persistent_id(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor) and placeholders.placeholder_of(item):
            self._stop()
        return 0 if torch.is_storage(item) else None


@contextmanager
def _saving_no_weights(stop: Callable[[], NoReturn]) -> Iterator[None]:
    def guarded(save: Callable[..., Any]) -> Callable[..., Any]:
        def save_if_real(contents: Any, *args: Any, **kwargs: Any) -> Any:
            _Inspector(stop).dump(contents)
            return save(contents, *args, **kwargs)

        return save_if_real

    with ExitStack() as stack:
        stack.enter_context(patch.object(torch, "save", guarded(torch.save)))
        if find_spec("safetensors"):
            stack.enter_context(patch("safetensors.torch.serialize_file", lambda *_, **__: stop()))
        yield


@contextmanager
def _as_one_rank() -> Iterator[None]:
    """The other ranks are not there, so a collective returns at once."""
    start = distributed.init_process_group

    def start_alone(*_: Any, rank: int = -1, world_size: int = -1, **__: Any) -> None:
        fake.register_fake_process_group()
        rank = rank if rank >= 0 else int(os.environ.get("RANK", 0))
        ranks = world_size if world_size > 0 else int(os.environ.get("WORLD_SIZE", 1))
        start("fake", rank=rank, world_size=ranks, store=distributed.HashStore())  # type: ignore[attr-defined]

    was_started = distributed.is_initialized()
    try:
        with patch.object(distributed, "init_process_group", start_alone):
            yield
    finally:
        if distributed.is_initialized() and not was_started:
            distributed.destroy_process_group()


@contextmanager
def on_fake_gpu(
    card: Card, note: Callable[[str], None], *, unknown_masks_keep_all: bool = False
) -> Iterator[None]:
    """`note` is told, perhaps often, of each way in which the run differs from a real one.

    Indexing with a mask that nobody computed is refused, unless it may be taken to keep all.
    """
    fake.load_compiler()
    with (
        # Other threads are not covered, and kernels from a hub could only run on a real GPU.
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1", USE_HUB_KERNELS="NO"),
        _as_one_rank(),
        fake.stand_ins_shown_as_cuda(),
        cuda_api.answering_as(card),
        cuda_paths.taking_cuda_paths(card, note),
        autocast.casting_as_cuda(),
        placeholders.readable(note),
        FakeKernels(note, unknown_masks_keep_all).intercepting(),
    ):
        yield


@contextmanager
def script_on_fake_gpu(
    card: Card, note: Callable[[str], None], stop: Callable[[], NoReturn]
) -> Iterator[None]:
    """With what a user's whole program may also need. `stop` ends it before it saves weights."""
    with (
        on_fake_gpu(card, note),
        fake.loading_in_process(),
        _saving_no_weights(stop),
        cuda_api.NumberedDevices(),
    ):
        yield
