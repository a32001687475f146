"""PyTorch's own profiler as the witness of what a step holds."""

import gc
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


def allocations(call, device="cpu"):
    """The size of each allocation in `call`, and the negated size of each free, in order."""
    gc.disable()  # or the freeing of earlier garbage would be credited to `call`
    try:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            call()
    finally:
        gc.enable()
    events = [
        event
        for event in profiler.profiler.kineto_results.events()
        if event.name() == "[memory]" and event.device_type().name.lower() == device
    ]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def peak(call, device="cpu"):
    """The most bytes that `call` holds, beyond what was there before it."""
    return max(accumulate(allocations(call, device), initial=0))


def cuda_peak(call):
    """As `peak`, from the counters of the CUDA allocator."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def bytes_of(*groups):
    return sum(t.nbytes for group in groups for t in group if isinstance(t, torch.Tensor))
