"""Tensors that are asked for by name, planned together, and laid over one block."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from planner.core.errors import InputError, import_extra, quote, suggest
from planner.core.plan import Plan
from planner.core.records import BufferRecord, tabulate
from planner.core.tables import KINDS
from planner.core.trace import Trace
from planner.execution.tensor_pool.lifespans import Lifespan, Steps, Use, layer_steps
from planner.strategies.solving import solve

Shape = int | Sequence[int]
_TWIN = "{}:grad"


@dataclass
class _Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    batched: bool
    kind: str = "unknown"
    requires_grad: bool = False
    is_twin: bool = False
    external: bool = False
    storage: "_Tensor | None" = None  # for a view: what owns its bytes,
    base: "_Tensor | None" = None  # what it was cut from,
    offset: int = 0  # and how many bytes into the storage it starts
    steps: set[int] = field(default_factory=set)
    throughout: bool = False

    def size(self, batch: int | None = None) -> int:
        rows = (batch,) if batch and self.batched else self.shape[:1]
        return prod(rows + self.shape[1:]) * self.dtype.itemsize

    def check_fits(self, batch: int | None = None) -> None:
        base = self.base
        if base and not base.offset <= self.offset <= base.end(batch) - self.size(batch):
            raise InputError(f"the view {quote(self.name)} does not fit inside {quote(base.name)}")

    def end(self, batch: int | None) -> int:
        return self.offset + self.size(batch)

    def span(self, first: int, last: int) -> tuple[int, int] | None:
        inside = [first, last] if self.throughout else [s for s in self.steps if first <= s <= last]
        return (min(inside), max(inside) + 1) if inside else None


@dataclass(frozen=True)
class _Layout:
    trace: Trace
    plan: Plan
    offsets: dict[str, int]
    twins_from: dict[int, list[str]]  # by the step at which they begin


class TensorPool:
    """Request tensors, `finalize` a plan, `allocate` the block, then use `pool[name]`."""

    layer_steps = staticmethod(layer_steps)

    def __init__(self, name: str = "pool") -> None:
        self._name = name
        self._tensors: dict[str, _Tensor] = {}
        self._bound: dict[str, Any] = {}
        self._layout: _Layout | None = None
        self._arrays: dict[str, Any] | None = None

    def request(
        self,
        name: str,
        shape: Shape,
        lifespan: Lifespan | str = "iteration",
        steps: Steps = (),
        *,
        dtype: DTypeLike = "float32",
        requires_grad: bool = False,
        batched: bool = False,
        kind: str = "unknown",
    ) -> None:
        """`steps` lists the steps that use it, or is a layer's, of which `lifespan` picks some.

        With `requires_grad`, it has a twin named `NAME:grad` over its backward steps.
        """
        with self._changing(name):
            if kind not in KINDS:
                raise InputError(f"unknown kind {quote(kind)}; {suggest(kind, KINDS)}")
            tensor = self._new(name, shape, dtype, batched)
            tensor.kind, tensor.requires_grad = kind, requires_grad
            self._use(tensor, Use.of(lifespan, steps))

    def placeholder(
        self, name: str, shape: Shape, *, dtype: DTypeLike = "float32", batched: bool = False
    ) -> None:
        """A tensor in the caller's memory, which `bind` supplies."""
        with self._changing(name):
            tensor = self._new(name, shape, dtype, batched)
            tensor.external = tensor.throughout = True
            self._tensors[name] = tensor

    def view(
        self,
        name: str,
        of: str,
        shape: Shape,
        lifespan: Lifespan | str = "iteration",
        steps: Steps = (),
        *,
        offset: int = 0,
        batched: bool = False,
    ) -> None:
        """A part of another tensor, from element `offset` on. It keeps that tensor alive."""
        with self._changing(name):
            base = self._find(of)
            tensor = self._new(name, shape, base.dtype, batched)
            tensor.base, tensor.storage = base, base.storage or base
            tensor.offset = base.offset + operator.index(offset) * base.dtype.itemsize
            tensor.check_fits()
            self._use(tensor, Use.of(lifespan, steps))

    def extend(self, name: str, lifespan: Lifespan | str = "iteration", steps: Steps = ()) -> None:
        """Add steps to a tensor, and the backward ones among them to its twin."""
        with self._changing(name):
            self._use(self._find(name), Use.of(lifespan, steps))

    def set_batch_size(self, batch: int) -> None:
        """Set the first dimension of every batched tensor. The pool then needs a new plan."""
        with self._changing(None):
            [batch] = _shape(batch)
            for tensor in self._tensors.values():
                tensor.check_fits(batch)
            for tensor in self._tensors.values():
                if tensor.batched and tensor.shape[0] != batch:
                    tensor.shape = (batch, *tensor.shape[1:])
                    self._bound.pop(tensor.name, None)

    def to_trace(self, first: int = 0, last: int | None = None) -> Trace:
        """The lifetimes over steps `first` to `last`, both included; by default, all of them."""
        tensors = self._tensors.values()
        if last is None:
            last = max((step for tensor in tensors for step in tensor.steps), default=first)
        if not 0 <= first <= last:
            raise InputError(f"there are no steps from {first} to {last}")
        spans = {t.name: span for t in tensors if (span := t.span(first, last))}
        for tensor in tensors:
            if tensor.storage and (span := spans.get(tensor.name)):
                start, end = spans.get(tensor.storage.name, span)
                spans[tensor.storage.name] = min(start, span[0]), max(end, span[1])
        buffers = [_record(t, *spans[t.name]) for t in tensors if t.name in spans]
        alignment = int(np.lcm.reduce([1, *(t.dtype.itemsize for t in tensors)]))
        source = {"recorder": "tensor-pool"}
        return Trace(*tabulate(buffers), name=self._name, alignment=alignment, source=source)

    def finalize(
        self,
        first: int = 0,
        last: int | None = None,
        strategy: str = "pack",
        *,
        alignment: int | None = None,
    ) -> Plan:
        """Plan a window of steps. The requests keep their other steps for the next plan."""
        self._check_unallocated()
        trace = self.to_trace(first, last)
        if alignment is not None and alignment % trace.alignment:
            raise InputError(f"these dtypes need a multiple of {trace.alignment} as the alignment")
        plan = solve(trace, strategy, alignment=alignment)
        offsets, twins_from = {}, defaultdict(list)
        for name, start, _, offset in plan.rows():
            offsets[name] = offset
            if self._tensors[name].is_twin:
                twins_from[start].append(name)
        self._layout = _Layout(trace, plan, offsets, twins_from)
        return plan

    @property
    def size_bytes(self) -> int:
        """The size of the planned block."""
        layout = self._planned()
        return layout.plan.peak_bytes - layout.trace.external_bytes(layout.plan.alignment)

    @property
    def minimum_bytes(self) -> int:
        """The most bytes that are live at one planned step. No block can be smaller."""
        trace = self._planned().trace
        return trace.live_bytes - trace.external_bytes(1)

    def allocate(self, backend: str = "numpy") -> None:
        """Make the block, filled with zeros, as a `numpy` or a `cupy` array."""
        self._check_unallocated()
        layout = self._planned()
        block = _zeroed_block(backend, self.size_bytes, layout.plan.alignment)
        self._arrays = {}
        for tensor in map(self._tensors.__getitem__, layout.trace.buffers.ids):
            if (base := layout.offsets.get((tensor.storage or tensor).name)) is not None:
                part = block[base + tensor.offset : base + tensor.end(None)]
                self._arrays[tensor.name] = part.view(tensor.dtype).reshape(tensor.shape)

    def deallocate(self) -> None:
        """Drop the block and keep the plan. Arrays that the caller still holds stay valid."""
        self._arrays = None

    def bind(self, name: str, array: Any) -> None:
        """Give a placeholder its array."""
        tensor = self._find(name)
        if not tensor.external:
            raise InputError(f"{quote(name)} is not a placeholder")
        found = getattr(array, "shape", None), getattr(array, "dtype", None)
        if found != (tensor.shape, tensor.dtype) or not array.flags.c_contiguous:
            raise InputError(
                f"{quote(name)} needs a contiguous {tensor.dtype} array of shape {tensor.shape}"
            )
        self._bound[name] = array

    def begin_step(self, step: int) -> None:
        """Zero the gradient twins that begin at this step, whose bytes others have been using."""
        arrays = self._allocated()
        for name in self._planned().twins_from.get(step, ()):
            arrays[name].fill(0)

    def __contains__(self, name: str) -> bool:
        """Whether `pool[name]` has an array to give."""
        tensor = self._tensors.get(name)
        if tensor is None:
            return False
        return (tensor.storage or tensor).name in self._bound or name in (self._arrays or ())

    def __getitem__(self, name: str) -> Any:
        tensor = self._find(name)
        storage = tensor.storage or tensor
        if storage.external:
            if storage.name not in self._bound:
                raise InputError(f"the placeholder {quote(storage.name)} has not been bound")
            first = tensor.offset // tensor.dtype.itemsize
            elements = self._bound[storage.name].reshape(-1)[first : first + prod(tensor.shape)]
            return elements.reshape(tensor.shape)
        if name not in self._allocated():
            raise InputError(f"{quote(name)} has no memory: none of its steps is in the window")
        return self._allocated()[name]

    def _find(self, name: str) -> _Tensor:
        if name not in self._tensors:
            raise InputError(f"unknown tensor {quote(name)}; {suggest(str(name), self._tensors)}")
        return self._tensors[name]

    def _new(self, name: str, shape: Shape, dtype: DTypeLike, batched: bool) -> _Tensor:
        if not isinstance(name, str) or not name:
            raise InputError("a name must be text, and not empty")
        if name in self._tensors:
            raise InputError("this name is taken; `extend` adds steps to a tensor")
        tensor = _Tensor(name, _shape(shape), _numeric(dtype), batched)
        if batched and not tensor.shape:
            raise InputError("a batched tensor needs a first dimension")
        return tensor

    def _use(self, tensor: _Tensor, use: Use) -> None:
        twin = None
        if tensor.requires_grad and use.backward_steps:
            name = _TWIN.format(tensor.name)
            kind = "parameter-gradient" if tensor.kind == "parameter" else "gradient"
            fresh = _Tensor(name, tensor.shape, tensor.dtype, tensor.batched, kind, is_twin=True)
            twin = self._tensors.get(name, fresh)
            if not twin.is_twin:
                raise InputError(f"its gradient's name, {quote(name)}, is taken")
        self._tensors[tensor.name] = tensor
        tensor.steps |= use.steps
        tensor.throughout |= use.throughout
        if twin:
            self._tensors[twin.name] = twin
            twin.steps |= use.backward_steps

    @contextmanager
    def _changing(self, name: str | None) -> Iterator[None]:
        """A change that succeeds voids the plan; one that fails names its tensor."""
        try:
            self._check_unallocated()
            yield
        except InputError as error:
            raise (error if name is None else InputError(f"{quote(name)}: {error}")) from None
        self._layout = None

    def _check_unallocated(self) -> None:
        if self._arrays is not None:
            raise InputError("the pool is allocated; call deallocate() first")

    def _planned(self) -> _Layout:
        if self._layout is None:
            raise InputError("the pool has no plan for its requests; call finalize() first")
        return self._layout

    def _allocated(self) -> dict[str, Any]:
        if self._arrays is None:
            raise InputError("the pool has no memory; call allocate() first")
        return self._arrays


def _shape(shape: Shape) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        raise InputError(f"a shape is made of whole numbers, not {quote(shape)}") from None
    if min(sizes, default=1) < 1:
        raise InputError(f"every dimension must be at least 1, not {quote(shape)}")
    return sizes


def _numeric(dtype: DTypeLike) -> np.dtype[Any]:
    try:
        if (parsed := np.dtype(dtype)).kind in "biufc":
            return parsed
    except (TypeError, ValueError):
        pass
    raise InputError(f"{quote(dtype)} is not a numeric dtype")


def _record(tensor: _Tensor, start: int, end: int) -> BufferRecord:
    record = BufferRecord(tensor.name, kind=tensor.kind, start=start, end=end)
    if tensor.storage:
        record.view_of = tensor.storage.name
        record.view_offset, record.view_size = tensor.offset, tensor.size()
    else:
        record.size, record.external = tensor.size(), tensor.external
        record.requires_grad = tensor.requires_grad
    return record


def _zeroed_block(backend: str, size: int, alignment: int) -> Any:
    if backend == "numpy":
        block = np.zeros(size + alignment, np.uint8)
        address = block.ctypes.data
    elif backend == "cupy":
        cupy = import_extra("cupy", "cuda13")
        try:
            block = cupy.zeros(size + alignment, np.uint8)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise InputError(f"CuPy has no GPU to allocate on: {error}") from None
        address = block.data.ptr
    else:
        raise InputError(f"unknown backend {quote(backend)}; {suggest(backend, ['numpy', 'cupy'])}")
    return block[-address % alignment :][:size]
