"""Linear attention and Mamba, whose PyTorch code loops over the text, too slowly to record."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from planner.core.units import round_up

_MOST_TURNS = 8
# For each function of `transformers`: the axis of its tokens, and how many one turn takes.
_SCANS = {
    "torch_chunk_gated_delta_rule": (1, 64),
    "chunk_kimi_delta_attention": (1, 64),
    "mamba_selective_scan": (2, 1),
}
_WITH_OTHER_KERNELS = (*_SCANS, "mamba2_chunk_scan")


def _side_by_side(scan: Callable[..., Any], axis: int, turn: int, *args: Any, **kwargs: Any) -> Any:
    """Stretches of a long text run as one batch, which saves the same bytes in fewer turns."""
    batch, length = len(args[0]), args[0].shape[axis]
    if length <= _MOST_TURNS * turn:
        return scan(*args, **kwargs)
    stretch = _MOST_TURNS * turn
    padded = round_up(length, stretch)

    def fold(value: Any) -> Any:
        if not (torch.is_tensor(value) and value.dim() > 2 and value.shape[axis] == length):
            return value
        tokens_second = value.movedim(axis, 1)
        padding = [0, 0] * (value.dim() - 2) + [0, padded - length]
        whole = nn.functional.pad(tokens_second, padding)
        return whole.reshape(-1, stretch, *whole.shape[2:]).movedim(1, axis)

    def unfold(output: Tensor) -> Tensor:
        tokens_second = output.movedim(axis, 1)
        whole = tokens_second.reshape(batch, padded, *tokens_second.shape[2:])
        return whole[:, :length].movedim(1, axis)

    result = scan(*map(fold, args), **{name: fold(value) for name, value in kwargs.items()})
    if torch.is_tensor(result):
        return unfold(result)
    output, state = result
    return unfold(output), None if state is None else state[:batch].clone()


def _sources(model: nn.Module) -> set[Any]:
    return {sys.modules[kind.__module__] for kind in set(map(type, model.modules()))}


def has_scans(model: nn.Module) -> bool:
    return any(name in vars(source) for source in _sources(model) for name in _WITH_OTHER_KERNELS)


@contextmanager
def in_few_turns(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for source in _sources(model):
            for name in _SCANS.keys() & vars(source).keys():
                folded = partial(_side_by_side, getattr(source, name), *_SCANS[name])
                stack.enter_context(patch.object(source, name, folded))
        yield
