"""Whole training runs on CUDA, measured as the budget is: by the allocator, from their start."""

import gc
from contextlib import contextmanager

import pytest
import torch

import planner

CAP = 1.05


def forget_memory():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def peak_of(run):
    """Its result must hold nothing on the device."""
    forget_memory()
    result = run()
    return torch.cuda.max_memory_allocated(), result


@contextmanager
def within(budget, capped=True):
    """A cap is for budgets that are large beside the allocator's segments of 20 MiB."""
    forget_memory()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(CAP * budget / total if capped else 1.0)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    peak = torch.cuda.max_memory_allocated()
    assert peak <= budget, f"{peak} bytes, for a budget of {budget}"


def least_for(run):
    """What the error names when `run` is given one byte."""
    with pytest.raises(planner.BudgetError, match="the least that it can is") as raised:
        run(1)
    return raised.value.least_bytes


def on_host(model):
    return {name: value.detach().cpu().clone() for name, value in model.state_dict().items()}


def assert_moved_alike(ours, theirs, start, tolerance=1e-3):
    """Compares what training did to the weights, which is small beside the weights."""
    moved = sum((theirs[name] - start[name]).double().square().sum() for name in start) ** 0.5
    error = sum((theirs[name] - ours[name]).double().square().sum() for name in start) ** 0.5
    assert moved > 0 and error <= tolerance * moved, f"they differ by {error / moved:.2g} of that"
