"""Running one operator on the side, to learn its temporary memory and its best form."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

from planner.execution.pytorch.direct import UNINITIALISED, DirectForm, direct_form
from planner.execution.pytorch.operands import allocate, borrowed, generator_of, substitute, window
from planner.recording.pytorch.call_log import Call
from planner.recording.pytorch.operators import Arguments, Keywords, tensors_in


@dataclass
class Trial:
    """One serves every call of an operator with the same shapes and constants."""

    workspace: int = 0  # the most bytes that it holds besides its operands
    direct: DirectForm | None = None
    cost: int | None = None  # the least that was measured


def _profile(run: Callable[[], object], device: torch.device) -> int:
    # Of PyTorch's two profilers, this one starts in microseconds and prints nothing.
    config = ProfilerConfig(
        ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig()
    )
    torch._C._autograd._enable_profiler_legacy(config)
    try:
        run()
    finally:
        threads: Any = torch._C._autograd._disable_profiler_legacy()
    changes = [
        event.cuda_memory_usage() if device.type == "cuda" else event.cpu_memory_usage()
        for thread in threads
        for event in thread
        if event.kind() == "memory_alloc"
    ]
    return max(accumulate(changes, initial=0)) - max(sum(changes), 0)


def _temporary_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The peak of what `run` allocates and frees again, its result included."""
    if not torch._C._autograd._profiler_enabled():
        return _profile(run, device)
    grad_mode = torch.is_grad_enabled()
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def aside() -> int:
        with (
            torch.cuda.stream(stream) if stream else nullcontext(),
            torch.set_grad_enabled(grad_mode),
            torch._C._AutoDispatchBelowADInplaceOrView(),
        ):
            return _profile(run, device)

    with ThreadPoolExecutor(1) as other:  # a thread can have one profiler, and this has the user's
        return other.submit(aside).result()


def try_out(call: Call, args: Arguments, kwargs: Keywords, result: Any) -> Trial:
    """`call` has just given `result`. Its operands and the random state are left alone."""
    operator = call.operator
    device = (call.outputs or call.inputs)[0].storage.device
    if operator.name in UNINITIALISED:
        return Trial(direct=direct_form(operator))
    if call.written and (operator.is_elementwise or operator.name.startswith("_foreach")):
        return Trial()  # a trial would need a copy of all the weights, and would find nothing

    written = set(map(id, operator.written(args, kwargs)))
    tensors = [t.clone() if id(t) in written else t for t in operator.tensors(args, kwargs)]
    args, kwargs = substitute(operator, args, kwargs, tensors)
    with borrowed(generator_of(operator, args, kwargs, device) if call.random else None):
        peak = _temporary_bytes(lambda: operator.function(*args, **kwargs), device)
    trial = Trial(max(peak - sum(s.size for s in call.created if s.device == device), 0))

    form = direct_form(operator)
    if form is None or call.random or [o.storage for o in call.outputs] != call.created:
        return trial
    outs = [window(allocate(o.storage.size, device), o, o.offset) for o in call.outputs]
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
    return Trial(workspace, form) if same and workspace <= trial.workspace else trial
