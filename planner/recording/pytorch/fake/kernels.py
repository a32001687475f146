"""Stands in for every kernel: it computes what is small and known, and only shapes the rest."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from planner.core import aten
from planner.pytorch_internals import dispatch, fake
from planner.recording.pytorch.fake.guesses import guess_true, guess_values
from planner.recording.pytorch.fake.layouts import (
    Argument,
    Layouts,
    NeedsDataError,
    as_meta,
    call_key,
    mapped,
)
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

_QUESTIONS = ("equal", "allclose", "is_pinned")
_UNCHANGED = ("::wait_tensor", "::_wrap_tensor_autograd")
_DEAR = ("convolution", "attention", "rnn", "_mm")
_WEIGHT_MAKERS = ("empty", "empty_like", "zeros_like")  # such a matrix's values decide nothing
_NOT_COMPUTED = object()


class FakeKernels(Interceptor):  # type: ignore[no-untyped-call]
    """Small tensors on the host stay real. `note` is told when a made-up value is relied on."""

    def __init__(self, note: Callable[[str], None], unknown_masks_keep_all: bool) -> None:
        super().__init__()
        self._note = note
        self._layouts, self._keeps_all = Layouts(unknown_masks_keep_all), unknown_masks_keep_all
        # For calls whose one result is too large to have values, which are most of a step's.
        self._large: dict[Any, tuple[Layout, torch.device]] = {}

    def intercept(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        with fake.without_dispatch_modes(), fake.without_function_modes():
            if operator.name in ("resize_", "resize_as_"):
                _make_room(args[0], getattr(args[1], "shape", args[1]))
            elif not (operator.is_view or operator.name == "set_" or dispatch.faking()):
                is_common = operator.is_elementwise or operator.name in aten.MATRIX_PRODUCTS
                key = _dense_key(operator, args) if is_common and not kwargs else None
                if known := self._large.get(key):
                    return new_tensor(*known)
                call = _Call(operator, args, kwargs)
                if call.device.type == "cpu":
                    return self._answer(call, key)
        return operator.function(*args, **kwargs)

    def _answer(self, call: "_Call", key: Any) -> Any:
        name = call.operator.name
        if name == "_local_scalar_dense":
            return read(call.args[0], self._note).item()
        if name.endswith(_UNCHANGED):
            return call.args[0].detach()
        if name.endswith("_") and call.written:
            return call.in_place()
        if name in _QUESTIONS and not call.is_known:
            self._note(MADE_UP)
            return False
        try:
            if name in _QUESTIONS or any(t.layout != torch.strided for t in call.tensors):
                raise NeedsDataError(name)
            layouts = self._layouts.of_results(call.operator, call.args, call.kwargs)
        except NeedsDataError:
            if not call.is_known:
                raise
            if call.guess:
                self._note(call.guess)
            return mapped(call.holding, call.compute())
        if key and isinstance(layouts, Layout) and not layouts.is_small:
            self._large[key] = layouts, call.device
        result = call.shaped_as(layouts)
        if self._keeps_all and not call.is_known and not call.written:
            guess_true(call.operator, tensors_in([result]))
        return result


def _dense_key(operator: Operator, args: Arguments) -> Any:
    is_dense = all(t.layout == torch.strided and not t.is_nested for t in tensors_in(args))
    return (operator, call_key(args), torch.get_default_dtype()) if is_dense else None


class _Call:
    def __init__(self, operator: Operator, args: Arguments, kwargs: Keywords) -> None:
        self.operator, self.args = operator, args
        self.kwargs = {**kwargs, "pin_memory": False} if kwargs.get("pin_memory") else kwargs
        self.tensors = tensors_in([*args, *kwargs.values()])
        self.written = operator.written(args, kwargs)
        if wanted := kwargs.get("device"):
            self.device = fake.stand_in_for(wanted)
        else:
            devices = map(fake.true_device, self.tensors)
            self.device = next((device for device in devices if device != fake.HOST), fake.HOST)

        name = operator.name
        self._reads_values = not (name.endswith("_like") or name.startswith("new_"))
        inputs = self.tensors if self._reads_values else []
        placeholders = list(filter(None, map(placeholder_of, inputs)))
        self.guess = next((p.guess for p in placeholders if p.guess), None)
        self.is_known = (
            all(placeholder.is_known for placeholder in placeholders)
            and not any(tensor.is_meta for tensor in inputs)
            # Another library's kernel for a GPU may have no twin on the CPU.
            and (operator.is_builtin or name.startswith("c10d::") or self.device == fake.HOST)
        )

    def compute(self) -> Any:
        def known(tensor: torch.Tensor) -> torch.Tensor:
            values = values_of(tensor) if self._reads_values else None
            if values is None:
                return as_meta(tensor)
            return values.float() if self.operator.name == "histc" else values  # CUDA counts ints

        kwargs = {name: mapped(known, value) for name, value in self.kwargs.items()}
        if self.operator.takes("device"):
            kwargs["device"] = fake.HOST
        result = self.operator.function(*mapped(known, tuple(self.args)), **kwargs)
        return result.zero_() if "empty" in self.operator.name else result

    def holding(self, values: torch.Tensor) -> torch.Tensor:
        if values.layout != torch.strided or (self.device == fake.HOST and not self.guess):
            return values
        tensor = new_tensor(Layout.of(values), self.device, has_memory=True)
        set_values(tensor, values, self.guess)
        return tensor

    def in_place(self) -> Any:
        self._try_computing(is_small=True)
        kinds = [str(result.type) for result in dispatch.schema_of(self.operator.function).returns]
        first = self.args[0]
        results = [fake.finished_work(first) if "Work" in kind else first for kind in kinds]
        return results[0] if len(results) == 1 else tuple(results) or None

    def shaped_as(self, layouts: Any) -> Any:
        found: list[Layout | Argument] = []
        mapped(found.append, layouts, Layout | Argument)
        is_small = all(isinstance(layout, Argument) or layout.is_small for layout in found)
        if self.operator.name in _WEIGHT_MAKERS and self.device != fake.HOST:
            is_small &= not layouts.dtype.is_floating_point or len(layouts.shape) < 2
        values = self._try_computing(is_small)
        is_real = self.device == fake.HOST and not any(map(placeholder_of, self.written))
        if values is not _NOT_COMPUTED and is_real and not self.guess:
            return values
        result = mapped(self._make, layouts, Layout | Argument)
        results = tensors_in([result])
        new = [at for at, layout in enumerate(found) if isinstance(layout, Layout)]
        if values is _NOT_COMPUTED:
            guess_values(self.operator, self.args, self.kwargs, [results[at] for at in new])
        else:
            computed = tensors_in([values])
            for at in new:
                set_values(results[at], computed[at], self.guess)
        return result

    def _try_computing(self, is_small: bool) -> Any:
        name, result = self.operator.name, _NOT_COMPUTED
        is_dear = name in aten.MATRIX_PRODUCTS or any(word in name for word in _DEAR)
        if self.is_known and is_small and not is_dear:
            # CUDA has kernels for types that the CPU has none for, and a guess may be out of range.
            excused = (RuntimeError, IndexError) if self.guess else (NotImplementedError,)
            with suppress(*excused):
                result = self.compute()
        # A loss scaler must find no overflow, or it would skip the optimizer's step.
        written = self.written[:-1] if name.startswith("_amp_foreach") else self.written
        for placeholder in filter(None, map(placeholder_of, written)):
            placeholder.guess = self.guess
            placeholder.is_known &= result is not _NOT_COMPUTED
        return result

    def _make(self, layout: Layout | Argument) -> torch.Tensor:
        if isinstance(layout, Layout):
            return new_tensor(layout, self.device)
        tensor = self.tensors[layout.position]
        if tensor.shape != layout.layout.shape:
            _make_room(tensor, layout.layout.shape)
            tensor.resize_(layout.layout.shape)
        return tensor


def _make_room(tensor: torch.Tensor, shape: Any) -> None:
    """A placeholder cannot grow, and a real tensor must not grow large."""
    layout = Layout.of(torch.empty(shape, dtype=tensor.dtype, device="meta"))
    may_grow = placeholder_of(tensor) is None and (layout.is_small or tensor.is_meta)
    if layout.storage_bytes > tensor.untyped_storage().nbytes() and not may_grow:
        storage = new_storage(layout.storage_bytes, fake.true_device(tensor), layout.is_small)
        tensor.set_(storage, 0, layout.shape, layout.strides)
