"""The memory that a library's kernel takes while it runs, which only running it can tell."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from planner.core import aten
from planner.pytorch_internals.compiler import tree_leaves, tree_map
from planner.pytorch_internals.dispatch import is_profiling, with_temporary_bytes
from planner.recording.pytorch.operators import Operator, describe, tensors_in
from planner.training.step.program import Kernel, Program
from planner.training.tensors import (
    UNSPLIT_REMAINDER,
    block_bytes,
    drawing_from,
    random_state,
    span_length,
)

# On zeros these would fail a check on the device, after which a GPU is unusable.
_CHECK_THEIR_DATA = ("assert", "multinomial", "repeat_interleave", "cholesky")
PROBED_ROWS = 128  # of a loop's part
_LOOP_MARGIN = 1.25  # since a part of another size is compiled anew
_MOST_REMEMBERED = 50_000


def needs_probe(operator: Operator, args: Sequence[Any]) -> bool:
    """On a GPU, products and pointwise kernels take nothing but the copies that are estimated."""
    is_simple = operator.name in aten.MATRIX_PRODUCTS or operator.is_elementwise
    on_gpu = any(tensor.is_cuda for tensor in tensors_in(args))
    return not (is_simple and on_gpu) and not any(w in operator.name for w in _CHECK_THEIR_DATA)


class _Layout:
    def __init__(self, tensor: torch.Tensor, device: torch.device | None = None) -> None:
        self._facts = tuple(tensor.shape), tensor.stride(), tensor.dtype, device or tensor.device
        self._span = span_length(tensor)
        size = self._span * tensor.element_size()
        self.size = size + min(size, UNSPLIT_REMAINDER) + 512  # the most that is counted for it

    def __repr__(self) -> str:
        return repr(self._facts)

    def zeros(self) -> torch.Tensor:
        shape, strides, dtype, device = self._facts
        return torch.zeros(self._span, dtype=dtype, device=device).as_strided(shape, strides)


class Probe(NamedTuple):
    """A call with its tensors reduced to their layouts."""

    function: Any
    arguments: dict[str, Any]
    key: str
    size: int  # the most that its operands and results take

    @classmethod
    def of(cls, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> "Probe":
        operator = describe(function)
        given = operator.given(args, kwargs)
        if "efficient_attention" in operator.name:
            # Its kernel reads these on the host, though fake tensors put them on the device.
            for name in given.keys() & {"philox_seed", "philox_offset"}:
                given[name] = _Layout(given[name], torch.device("cpu"))
        made = sum(_Layout(tensor).size for tensor in tensors_in([result]))
        return cls.of_function(function, str(function), given, made)

    @classmethod
    def of_function(cls, function: Any, name: str, given: dict[str, Any], made: int) -> "Probe":
        arguments = tree_map(lambda v: _Layout(v) if isinstance(v, torch.Tensor) else v, given)
        size = made + sum(v.size for v in tree_leaves(arguments) if isinstance(v, _Layout))
        return cls(function, arguments, f"{name} {arguments} {torch.get_num_threads()}", size)


_measured: dict[str, int] = {}


def measured(program: Program, device: torch.device, room: int | None) -> Program:
    """The program with measured workspaces. Each new call runs once, on zeros, inside `room` bytes.

    One that does not fit there keeps its estimate.
    """
    if len(_measured) > _MOST_REMEMBERED:
        _measured.clear()
    kernels = program.forward + program.backward
    new = {
        probe.key: probe
        for kernel in kernels
        for probe in kernel.probes
        if probe.key not in _measured and (room is None or probe.size + kernel.workspace <= room)
    }

    def run_all() -> None:
        with torch.no_grad(), drawing_from(random_state(device), device):
            for key, probe in new.items():
                if (size := _workspace(probe, device, room)) is not None:
                    _measured[key] = block_bytes(size, device)

    if new and is_profiling():  # a thread can have one profiler, and this one has the user's
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(run_all).result()
    elif new:
        run_all()
    return _with_measurements(program)


def _with_measurements(program: Program) -> Program:
    def updated(kernel: Kernel) -> Kernel:
        sizes = [_measured.get(probe.key) for probe in kernel.probes]
        if not sizes or None in sizes:
            return kernel
        size, again = max(size or 0 for size in sizes), kernel.again
        if loop := kernel.loop:
            whole = int(size * _LOOP_MARGIN * loop.rows / PROBED_ROWS) + loop.copied_bytes
            loop = loop._replace(whole_bytes=min(whole, loop.whole_bytes))
            return replace(kernel, loop=loop, again=again and replace(again, loop=loop), probes=())
        again = again and replace(again, workspace=again.workspace - kernel.workspace + size)
        return replace(kernel, workspace=size, again=again, probes=())

    return replace(
        program,
        forward=list(map(updated, program.forward)),
        backward=list(map(updated, program.backward)),
        plain=program.plain and _with_measurements(program.plain),
    )


def _workspace(probe: Probe, device: torch.device, room: int | None) -> int | None:
    def run() -> Any:
        return probe.function(**arguments)

    try:
        with _capped(device, room if "convolution" in probe.key else None):
            arguments = tree_map(
                lambda v: v.zeros() if isinstance(v, _Layout) else v, probe.arguments
            )
            if device.type == "cuda":
                run()  # a first call may compile, or try out algorithms
            return with_temporary_bytes(run, device.type == "cuda")[1]
    except torch.OutOfMemoryError:
        return None
    except (RuntimeError, IndexError, ValueError):
        # It refuses zeros, or a type that its fake inputs had wrong. Allow for a copy of one.
        return max(
            (v.size for v in tree_leaves(probe.arguments) if isinstance(v, _Layout)), default=0
        )


@contextmanager
def _capped(device: torch.device, room: int | None) -> Iterator[None]:
    """cuDNN takes as large a workspace as it can get, and then keeps to that algorithm."""
    if room is None or device.type != "cuda":
        yield
        return
    before = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.empty_cache()
    most = torch.cuda.memory_allocated(device) + room
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(before, most / total), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)
