"""Stands in for every kernel: it computes what is small and known, and only shapes the rest."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from planner.core import aten
from planner.pytorch_internals import dispatch, fake
from planner.recording.pytorch.fake.layouts import Argument, Layouts, NeedsDataError, mapped
from planner.recording.pytorch.fake.placeholders import (
    MADE_UP,
    Layout,
    new_storage,
    new_tensor,
    placeholder_of,
    read,
    set_values,
    values_of,
)
from planner.recording.pytorch.interception import Interceptor
from planner.recording.pytorch.operators import Arguments, Keywords, Operator, tensors_in

_EVEN_CHOICES = "choices that depend on data, such as routing to experts, were spread evenly"
_CHOOSERS = ("topk", "argmax", "argmin", "max", "min", "sort", "multinomial")
_COMPARISONS = ("equal", "allclose", "is_pinned")
_DEAR = ("convolution", "attention", "rnn", "_mm")


def _reads_values(operator: Operator) -> bool:
    return not (operator.name.endswith("_like") or operator.name.startswith("new_"))


def _is_dear(operator: Operator) -> bool:
    return operator.name in aten.MATRIX_PRODUCTS or any(word in operator.name for word in _DEAR)


def _spread_evenly(choices: torch.Tensor, among: torch.Tensor, dim: int | None) -> torch.Tensor:
    """Each row takes the next few options in turn. Early ones are often special, as tokens are."""
    options = among.numel() if dim is None or not among.dim() else among.shape[dim]
    keeps_dim = dim is not None and choices.dim() == among.dim() > 0
    shape = choices.movedim(dim, -1).shape if keeps_dim and dim is not None else choices.shape
    turns = ((torch.arange(choices.numel()) + options // 2) % max(options, 1)).view(shape)
    return turns.movedim(-1, dim) if keeps_dim and dim is not None else turns


class FakeKernels(Interceptor):  # type: ignore[no-untyped-call]
    """Small tensors on the host stay real. `note` is told when a made-up value is relied on."""

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__()
        self._note = note
        self._layouts = Layouts()

    def intercept(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        with fake.unwatched():
            tensors = tensors_in([*args, *kwargs.values()])
            device = _result_device(tensors, kwargs)
            if device.type == "cpu" and not dispatch.faking():
                if operator.name in ("set_", "resize_", "resize_as_"):
                    return self._move_to_storage(operator, args, kwargs)
                if not operator.is_view:
                    return self._call(operator, args, kwargs, tensors, device)
        return operator.function(*args, **kwargs)

    def _call(
        self,
        operator: Operator,
        args: Arguments,
        kwargs: Keywords,
        tensors: list[torch.Tensor],
        device: torch.device,
    ) -> Any:
        if operator.name == "_local_scalar_dense":
            return read(args[0], self._note).item()
        if operator.name == "_pin_memory":
            return args[0].detach()
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        placeholders = list(map(placeholder_of, tensors)) if _reads_values(operator) else []
        is_known = not any(p and p.contents is None for p in placeholders)
        is_known &= not (_reads_values(operator) and any(t.is_meta for t in tensors))
        guess = next((p.guess for p in placeholders if p and p.guess), None)
        if operator.name in _COMPARISONS and not is_known:
            self._note(MADE_UP)
            return False

        written = operator.written(args, kwargs)
        if operator.name.endswith("_") and written:
            computed = is_known and self._compute(operator, args, kwargs, strict=False)
            return self._finish_in_place(operator, args, written, bool(computed), guess)
        try:
            if operator.name in _COMPARISONS or any(t.layout != torch.strided for t in tensors):
                raise NeedsDataError(operator.name)
            layouts = self._layouts.of_results(operator, args, kwargs)
        except NeedsDataError:
            if not is_known:
                raise
            if guess:
                self._note(guess)
            [values] = self._compute(operator, args, kwargs, strict=True)
            return mapped(partial(_holding, device=device, guess=guess), values)

        found: list[Layout | Argument] = []
        mapped(found.append, layouts, Layout | Argument)
        is_small = all(isinstance(layout, Layout) and layout.is_small for layout in found)
        computed = []
        fills_real = written and not any(placeholders)
        if is_known and (is_small or fills_real) and not _is_dear(operator):
            computed = self._compute(operator, args, kwargs, strict=not fake.is_stand_in(device))
            if (
                computed
                and device == fake.HOST
                and not guess
                and not any(map(placeholder_of, written))
            ):
                return computed[0]
        result = mapped(partial(_make, tensors=tensors, device=device), layouts, Layout | Argument)
        _mark_written(operator, written, bool(computed), guess)
        results = tensors_in([result])
        if computed:
            for tensor, values in zip(results, tensors_in(computed), strict=False):
                if not any(tensor is target for target in written):
                    set_values(tensor, values, guess)
        else:
            _guess_values(operator, args, kwargs, results)
        return result

    def _compute(
        self, operator: Operator, args: Arguments, kwargs: Keywords, strict: bool
    ) -> list[Any]:
        """The result in a list, which is empty if the CPU lacks a kernel that CUDA may have."""

        def known(tensor: torch.Tensor) -> torch.Tensor:
            values = values_of(tensor) if _reads_values(operator) else None
            if values is None:
                return torch.empty_strided(
                    tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
                )
            return values.float() if operator.name == "histc" else values

        kwargs = {name: mapped(known, value) for name, value in kwargs.items()}
        if operator.takes("device"):
            kwargs["device"] = fake.HOST
        try:
            result = operator.function(*mapped(known, tuple(args)), **kwargs)
        except RuntimeError:
            if strict:
                raise
            return []
        return [result.zero_() if "empty" in operator.name else result]

    def _finish_in_place(
        self,
        operator: Operator,
        args: Arguments,
        written: list[torch.Tensor],
        computed: bool,
        guess: str | None,
    ) -> Any:
        _mark_written(operator, written, computed, guess)
        kinds = [str(result.type) for result in dispatch.schema_of(operator.function).returns]
        results = [fake.finished_work() if "Work" in kind else args[0] for kind in kinds]
        return results[0] if len(results) == 1 else tuple(results) or None

    def _move_to_storage(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        """A placeholder cannot grow, and a loaded file's storage is on the host."""
        tensor, device = args[0], fake.true_device(args[0])
        if operator.name == "set_":
            return operator.function(*args, **kwargs)
        shape = args[1] if operator.name == "resize_" else args[1].shape
        layout = Layout.of(torch.empty(shape, dtype=tensor.dtype, device="meta"))
        is_real = placeholder_of(tensor) is None
        if layout.storage_bytes > tensor.untyped_storage().nbytes() and not (
            is_real and layout.is_small
        ):
            return _regrow(tensor, layout, device)
        return operator.function(*args, **kwargs)


def _result_device(tensors: list[torch.Tensor], kwargs: Keywords) -> torch.device:
    if wanted := kwargs.get("device"):
        return fake.stand_in_for(wanted)
    return next((d for d in map(fake.true_device, tensors) if d != fake.HOST), fake.HOST)


def _regrow(tensor: torch.Tensor, layout: Layout, device: torch.device) -> torch.Tensor:
    storage = new_storage(layout.storage_bytes, device)
    return tensor.set_(storage, layout.offset, layout.shape, layout.strides)


def _make(
    layout: Layout | Argument, tensors: list[torch.Tensor], device: torch.device
) -> torch.Tensor:
    if isinstance(layout, Layout):
        return new_tensor(layout, device)
    tensor = tensors[layout.position]
    if tensor.shape == layout.layout.shape:
        return tensor
    return _regrow(tensor, layout.layout, fake.true_device(tensor))


def _holding(values: torch.Tensor, device: torch.device, guess: str | None) -> torch.Tensor:
    if values.layout != torch.strided or (device == fake.HOST and not guess):
        return values
    tensor = new_tensor(Layout.of(values), device)
    set_values(tensor, values, guess)
    return tensor


def _mark_written(
    operator: Operator, written: list[torch.Tensor], computed: bool, guess: str | None
) -> None:
    if operator.name.startswith("_amp_foreach"):  # a loss scaler finds no overflow, and so steps
        written = written[:-1]
    for tensor in written:
        if placeholder := placeholder_of(tensor):
            placeholder.guess = guess
            if not computed:
                placeholder.contents = None


def _guess_values(
    operator: Operator, args: Arguments, kwargs: Keywords, results: list[torch.Tensor]
) -> None:
    """A loss is 1, so that tests on it agree with each other; choices are spread evenly."""
    for tensor in results:
        placeholder = placeholder_of(tensor)
        if placeholder is None or placeholder.size != tensor.nbytes:
            continue
        is_choice = operator.name in _CHOOSERS and (
            len(results) > 1 or operator.name not in ("max", "min")
        )
        if (
            is_choice
            and tensor is results[-1]
            and tensor.dtype == torch.int64
            and Layout.of(tensor).is_small
        ):
            dim = -1 if operator.name == "multinomial" else operator.argument("dim", args, kwargs)
            set_values(tensor, _spread_evenly(tensor, args[0], dim), _EVEN_CHOICES)
        elif tensor.numel() == 1:
            is_usual = tensor.dtype != torch.bool or operator.name == "all"
            set_values(tensor, torch.tensor(is_usual), MADE_UP)
