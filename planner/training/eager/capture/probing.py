"""Running one operator on the side, to learn its temporary memory and its out variant."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch

from planner.pytorch_internals import dispatch, running
from planner.recording.pytorch.call_log import Call
from planner.recording.pytorch.operators import Arguments, Keywords, tensors_in
from planner.training.eager.capture.out_variants import UNINITIALISED, out_variant_of
from planner.training.eager.capture.recording import Probe
from planner.training.eager.operands import TensorRef, allocate, substitute
from planner.training.eager.settings import RandomState


def _temporary_bytes(run: Callable[[], object], device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    if not dispatch.is_profiling():
        return dispatch.with_temporary_bytes(run, on_gpu)[1]
    grad_mode = torch.is_grad_enabled()
    stream = torch.cuda.current_stream(device) if on_gpu else None

    def aside() -> int:
        with (
            torch.cuda.stream(stream) if stream else nullcontext(),
            torch.set_grad_enabled(grad_mode),
            running.kernels_only(),
        ):
            return dispatch.with_temporary_bytes(run, on_gpu)[1]

    with ThreadPoolExecutor(1) as other:  # a thread can have one profiler, and this has the user's
        return other.submit(aside).result()


def probe_operator(call: Call, args: Arguments, kwargs: Keywords, result: Any) -> Probe:
    """`call` has just given `result`. Its operands and the random state are left alone."""
    operator = call.operator
    device = (call.outputs or call.inputs)[0].storage.device
    if operator.name in UNINITIALISED:
        return Probe(out_variant=out_variant_of(operator))
    if call.written and not call.created:  # a probe might need a copy of all the weights
        return Probe(call.workspace)

    written = set(map(id, operator.written(args, kwargs)))
    tensors = [t.clone() if id(t) in written else t for t in operator.tensors(args, kwargs)]
    args, kwargs = substitute(operator, args, kwargs, tensors)
    with RandomState(operator, args, kwargs, device).replayed() if call.random else nullcontext():
        probe = Probe(_temporary_bytes(lambda: operator.function(*args, **kwargs), device))

    form = out_variant_of(operator)
    if form is None or call.random or [o.storage for o in call.outputs] != call.created:
        return probe
    outs = [
        TensorRef(0, *o[1:]).on(allocate(o.storage.size, device), o.offset) for o in call.outputs
    ]
    try:
        workspace = _temporary_bytes(lambda: form(args, kwargs, outs), device)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):  # this device or type has no such kernel
        return probe
    same = all(
        out.stride() == wanted.stride() and out.shape == wanted.shape and out.equal(wanted)
        for out, wanted in zip(outs, tensors_in([result]), strict=True)
    )
    # A form that needs more memory makes its output elsewhere and copies it.
    return Probe(probe.workspace, form) if same and workspace <= probe.workspace else probe
