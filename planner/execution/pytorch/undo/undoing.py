"""A block whose effects are taken back."""

import builtins
import gc
import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.utils.hooks import RemovableHandle

from planner.execution.pytorch.settings import Settings
from planner.execution.pytorch.undo.saved_state import SavedState
from planner.pytorch_internals import dispatch, running
from planner.recording.pytorch.operators import dense_parts, tensors_in

# They are found wherever they are, since a step may reach them through a library's globals.
_TRAINING_STATE = (
    torch.Tensor,
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
)


def training_state() -> list[Any]:
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, _TRAINING_STATE)}
    return [item for item in everything if type(item) in kinds]


def _trained_tensors(optimizer: Any) -> list[torch.Tensor]:
    groups, states = getattr(optimizer, "param_groups", ()), getattr(optimizer, "state", {})
    found = tensors_in(group["params"] for group in groups)
    found += tensors_in(list(s.values()) for s in states.values() if isinstance(s, dict))
    return [
        t for t in found if not (dispatch.dispatches_itself(type(t)) or dispatch.has_no_data(t))
    ]


@contextmanager
def _hooks_removed() -> Iterator[None]:
    """Hooks on tensors and on autograd's nodes are kept where Python cannot look."""
    handles: list[RemovableHandle] = []
    initialise = RemovableHandle.__init__

    def noted(handle: RemovableHandle, *args: Any, **kwargs: Any) -> None:
        initialise(handle, *args, **kwargs)
        handles.append(handle)

    try:
        with patch.object(RemovableHandle, "__init__", noted):
            yield
    finally:
        for handle in handles:
            handle.remove()


@contextmanager
def _noting_files(left: list[str]) -> Iterator[None]:
    written: dict[Path, None] = {}
    plain_open = io.open

    def noted(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, str | os.PathLike) and not set(mode).isdisjoint("wax+"):
            written[Path(file)] = None
        return plain_open(file, mode, *args, **kwargs)

    with patch.object(builtins, "open", noted), patch.object(io, "open", noted):
        yield
    left += (f"the file {path}" for path in written if path.is_file())


@contextmanager
def undone(roots: list[Any], found: list[Any], left: list[str]) -> Iterator[SavedState]:
    """`found` is the `training_state`. `left` gains the name of each change that remains."""
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        generators += torch.cuda.default_generators
    tensors = [item for item in found if issubclass(type(item), torch.Tensor)]
    owners = [item for item in found if not issubclass(type(item), torch.Tensor)]
    with running.unobserved():
        saved = SavedState([*roots, *owners, *generators], tensors)
        for optimizer in owners:
            if isinstance(optimizer, torch.optim.Optimizer):
                for tensor in dense_parts(_trained_tensors(optimizer)):
                    saved.contents.save_now(tensor.untyped_storage())

    def restore() -> None:
        with running.unobserved():
            left.extend(saved.restore())
        torch.clear_autocast_cache()  # it may hold casts of the rehearsed weights

    with ExitStack() as stack:
        stack.callback(restore)
        stack.callback(Settings(running.CPU_SETTINGS + running.GPU_SETTINGS).apply)
        stack.enter_context(_hooks_removed())
        stack.enter_context(_noting_files(left))
        yield saved
