"""Measures one contender, or the link, in a process that has not used the device yet."""

import statistics
import time
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

from planner.core import aten, costs
from planner.core.cards import CARDS
from tests.stand_in import runtime
from traces.workloads import Training

WARM_UP_STEPS, TIMED_STEPS = 3, 9
LINK_BYTES = 2**29


def device_name():
    return torch.cuda.get_device_name()


def link_speeds():
    """Bytes a second to the host, from it, and each way while both run, with pinned memory."""
    hosts = [torch.empty(LINK_BYTES, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
    devices = [torch.empty(LINK_BYTES, dtype=torch.uint8, device="cuda") for _ in range(2)]
    send = torch.cuda.Stream(), hosts[0], devices[0]
    fetch = torch.cuda.Stream(), devices[1], hosts[1]

    def speed(*copies):
        def run():
            for stream, target, source in copies:
                with torch.cuda.stream(stream):
                    target.copy_(source, non_blocking=True)

        return int(LINK_BYTES / _median_seconds(run))

    return {"send": speed(send), "fetch": speed(fetch), "both": speed(send, fetch)}


def measure(workload, set_up, *, tiny, backend, link, cap=None):
    """`cap` limits what the allocator may reserve, from before the model is made."""
    if cap:
        torch.cuda.set_per_process_memory_fraction(min(cap / torch.cuda.mem_get_info()[1], 1.0))
    training = Training(workload, "cuda", tiny)
    set_up(training, backend)
    first_step_seconds = _seconds(training.step)
    for _ in range(WARM_UP_STEPS - 1):
        training.step()
    starting_peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    flops = _flops(training.step)
    if runtime.is_loaded():
        seconds = _estimated_seconds(training.step, flops, link)
    else:
        seconds = _median_seconds(training.step)
    return {
        "steady_peak": torch.cuda.max_memory_allocated(),
        "process_peak": max(starting_peak, torch.cuda.max_memory_allocated()),
        "reserved": torch.cuda.max_memory_reserved(),
        "flops": flops.total(),
        "seconds": seconds,
        "first_step_seconds": first_step_seconds,
        "overhead": getattr(training.forward, "overhead", None),
        "is_split": getattr(training.forward, "is_split", None),
    }


def _seconds(run):
    torch.cuda.synchronize()
    began = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def _median_seconds(run):
    return statistics.median(_seconds(run) for _ in range(TIMED_STEPS))


def _rate_of(name):
    """The share of the card's FLOP/s that such a kernel reaches. None if its traffic limits it."""
    name = name.removeprefix("aten::").partition(".")[0]
    if name in aten.MATRIX_PRODUCTS:
        return costs.PRODUCT_RATE
    if name in ("convolution", "convolution_backward"):
        return costs.CONVOLUTION_RATE
    return costs.ATTENTION_RATE if aten.is_attention(name) else None


def _flops(step):
    """Of matrix products, convolutions and attention, by the rate of their kernels."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        step()
    totals, pending = Counter(), [event for event in profiler.events() if not event.cpu_parent]
    while pending:
        event = pending.pop()
        if rate := _rate_of(event.name):
            totals[rate] += _flops_of(event)
        else:
            pending += event.cpu_children
    return totals


def _flops_of(event):
    name, shapes = event.name.removeprefix("aten::"), event.input_shapes
    result = ()
    if name in aten.MATRIX_PRODUCTS:
        shapes = shapes[:2] if name in ("mm", "bmm") else shapes[1:3]
        result = (*shapes[0][:-1], shapes[1][-1])
    elif name == "convolution":
        operands = (torch.empty(shape, device="meta") for shape in shapes[:2])
        result = torch.convolution(*operands, None, *event.concrete_inputs[3:]).shape
    return aten.flops(name, shapes, [result], False)


def _estimated_seconds(step, flops, link):
    """On an H100, from the kernels and copies in the stand-in's log. No launch costs anything."""
    from tests.stand_in import aten as kernels
    from tests.stand_in import log

    with kernels.every_kernel_logged(), log.kept() as entries:
        step()
    card, traffic, waited, overlapped = CARDS["h100"], 0, 0, Counter()
    for entry in entries:
        if entry.label not in ("send", "fetch"):
            traffic += 0 if _rate_of(entry.label) else entry.size
        elif (entry.label == "send") == (entry.kind == log.Kind.read):  # the side on the device
            if entry.stream:
                overlapped[entry.label] += entry.size
            else:
                waited += entry.size
    computing = sum(costs.computing_ns(n, card.half_tflops, rate) for rate, n in flops.items())
    busy = (computing + costs.moving_ns(traffic, card)) / 1e9 + waited / link
    return max([busy, *(size / link for size in overlapped.values())])
