"""The memory that a library's kernel takes while it runs, which only running it can tell."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from planner.execution.pytorch.compile.tensors import drawing_from, random_state, span_length
from planner.pytorch_internals.compiler import tree_map
from planner.pytorch_internals.dispatch import is_profiling, with_temporary_bytes
from planner.recording.pytorch.operators import tensors_in

# On zeros these would fail a check on the device, after which a GPU is unusable.
_CHECK_THEIR_DATA = ("assert", "multinomial", "repeat_interleave", "cholesky")
_MOST_REMEMBERED = 50_000


class _Layout:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._facts = tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device
        self._span = span_length(tensor)

    def __repr__(self) -> str:
        return repr(self._facts)

    def zeros(self) -> torch.Tensor:
        shape, strides, dtype, device = self._facts
        return torch.zeros(self._span, dtype=dtype, device=device).as_strided(shape, strides)


class Probe(NamedTuple):
    """A call with its tensors reduced to their layouts."""

    function: Any
    arguments: Any
    key: str

    @classmethod
    def of(cls, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "Probe":
        arguments = tree_map(
            lambda value: _Layout(value) if isinstance(value, torch.Tensor) else value,
            (args, kwargs),
        )
        return cls(function, arguments, f"{function} {arguments} {torch.get_num_threads()}")


_measured: dict[str, int] = {}


def measure(probes: Sequence[Probe], device: torch.device) -> list[int]:
    """Runs each call that is new once, on zeros. Like layers share their measurements."""
    if len(_measured) > _MOST_REMEMBERED:
        _measured.clear()

    def run_all() -> None:
        with torch.no_grad(), drawing_from(random_state(device), device):
            for probe in probes:
                if probe.key not in _measured:
                    _measured[probe.key] = _workspace(probe, device)

    if is_profiling():  # a thread can have one profiler, and this one has the user's
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(run_all).result()
    else:
        run_all()
    return [_measured[probe.key] for probe in probes]


def _workspace(probe: Probe, device: torch.device) -> int:
    if any(word in str(probe.function) for word in _CHECK_THEIR_DATA):
        return 0
    args, kwargs = tree_map(lambda v: v.zeros() if isinstance(v, _Layout) else v, probe.arguments)

    def run() -> Any:
        return probe.function(*args, **kwargs)

    try:
        if device.type == "cuda" or probe.function.namespace == "planner":
            run()  # a first call may compile, or try out algorithms
        return with_temporary_bytes(run, device.type == "cuda")[1]
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError):
        # It refuses zeros, or a type that its fake inputs had wrong. Allow for a copy of one.
        return max((t.nbytes for t in tensors_in([*args, *kwargs.values()])), default=0)
