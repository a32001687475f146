"""Values to go on with, where a program may branch on a result that nobody computed."""

from typing import Any

import torch

from planner.recording.pytorch.fake.placeholders import MADE_UP, Layout, set_values
from planner.recording.pytorch.operators import Arguments, Keywords, Operator

_EVEN_CHOICES = "choices that depend on data, such as routing to experts, were spread evenly"
_CHOOSERS = ("argmax", "argmin", "multinomial")
_CHOOSERS_WITH_VALUES = ("topk", "max", "min", "sort")


def _spread_evenly(choices: torch.Tensor, among: torch.Tensor, dim: Any) -> torch.Tensor:
    """Each row takes the next few options in turn. Early ones are often special, as tokens are."""
    options = among.numel() if dim is None or not among.dim() else among.shape[dim]
    turns = (torch.arange(choices.numel()) + options // 2) % max(options, 1)
    if dim is None or not choices.dim() or choices.dim() != among.dim():
        return turns.view(choices.shape)
    return turns.view(choices.movedim(dim, -1).shape).movedim(-1, dim)


def guess_true(operator: Operator, results: list[torch.Tensor]) -> None:
    """These are the tests by which models tell images and patches from padding."""
    for mask in results if operator.name in ("ne", "gt") else ():
        if mask.dim() and Layout.of(mask).is_small:
            set_values(mask, torch.tensor(True), MADE_UP)


def guess_values(
    operator: Operator, args: Arguments, kwargs: Keywords, results: list[torch.Tensor]
) -> None:
    """A loss is 1, so that tests on it agree with each other. `results` must be new."""
    for tensor in results:
        if tensor.numel() == 1:
            is_usual = tensor.dtype != torch.bool or operator.name == "all"
            set_values(tensor, torch.tensor(is_usual), MADE_UP)
    chooses = _CHOOSERS_WITH_VALUES if len(results) == 2 else _CHOOSERS
    if operator.name in chooses and results and Layout.of(results[-1]).is_small:
        dim = -1 if operator.name == "multinomial" else operator.argument("dim", args, kwargs)
        set_values(results[-1], _spread_evenly(results[-1], args[0], dim), _EVEN_CHOICES)
