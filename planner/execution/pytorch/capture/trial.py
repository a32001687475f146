"""Running one operator on the side, to learn its temporary memory and its direct form."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch

from planner.execution.pytorch.capture.direct import UNINITIALISED, direct_form
from planner.execution.pytorch.capture.recording import Trial
from planner.execution.pytorch.operands import Use, allocate, substitute
from planner.execution.pytorch.settings import RandomState
from planner.pytorch_internals import dispatch, running
from planner.recording.pytorch.call_log import Call
from planner.recording.pytorch.operators import Arguments, Keywords, tensors_in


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


def try_out(call: Call, args: Arguments, kwargs: Keywords, result: Any) -> Trial:
    """`call` has just given `result`. Its operands and the random state are left alone."""
    operator = call.operator
    device = (call.outputs or call.inputs)[0].storage.device
    if operator.name in UNINITIALISED:
        return Trial(direct=direct_form(operator))
    if call.written and not call.created:  # a trial might need a copy of all the weights
        return Trial(call.workspace)

    written = set(map(id, operator.written(args, kwargs)))
    tensors = [t.clone() if id(t) in written else t for t in operator.tensors(args, kwargs)]
    args, kwargs = substitute(operator, args, kwargs, tensors)
    with RandomState(operator, args, kwargs, device).replayed() if call.random else nullcontext():
        trial = Trial(_temporary_bytes(lambda: operator.function(*args, **kwargs), device))

    form = direct_form(operator)
    if form is None or call.random or [o.storage for o in call.outputs] != call.created:
        return trial
    outs = [Use(0, *o[1:]).on(allocate(o.storage.size, device), o.offset) for o in call.outputs]
    try:
        workspace = _temporary_bytes(lambda: form(args, kwargs, outs), device)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):  # this device or type has no such kernel
        return trial
    same = all(
        out.stride() == wanted.stride() and out.shape == wanted.shape and out.equal(wanted)
        for out, wanted in zip(outs, tensors_in([result]), strict=True)
    )
    # A form that needs more memory makes its output elsewhere and copies it.
    return Trial(trial.workspace, form) if same and workspace <= trial.workspace else trial
