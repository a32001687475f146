"""Where a planned step keeps its tensors, and what its budget covers."""

import gc

import pytest
import torch
from torch import nn

import planner
from tests.support.lean_steps import (
    ALL_IN_THE_ARENA,
    DEVICES,
    RECOMPUTING,
    ROWS,
    STAYS_IN_ITS_PLAN,
    Training,
    assert_same,
    chain,
)
from tests.support.torch_memory import allocations, kept, peak

pytestmark = STAYS_IN_ITS_PLAN


def test_operators_write_straight_into_the_arena():
    x = torch.ones(256, 256)
    lean = planner.optimize(lambda x: (chain(x) @ x).relu().sum(), x, **ALL_IN_THE_ARENA)
    assert lean.memory.arena_bytes == 2 * x.nbytes
    assert peak(lambda: lean(x)) < 1024
    assert max(allocations(lambda: lean.remove() or lean(x))) == x.nbytes


@pytest.mark.parametrize("device", DEVICES)
def test_the_budget_covers_what_kernels_allocate(device):
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()) for _ in range(24)]
    network, x = (
        nn.Sequential(*layers).to(device),
        torch.randn(ROWS[device] // 64, 8, 32, 32, device=device),
    )

    def step(x):
        network(x).sum().backward()
        network.zero_grad()

    lean = planner.optimize(step, x, budget="60%")
    memory = lean.memory
    assert memory.after["workspace"] >= x.nbytes
    assert memory.after_bytes <= 0.6 * memory.before_bytes
    held = memory.after["input"] + memory.after["parameter"] + memory.arena_bytes
    assert held + peak(lambda: lean(x), device) == pytest.approx(memory.after_bytes, rel=0.03)
    assert "workspace" in repr(lean)


def test_remove_frees_the_arena():
    x = torch.ones(256, 256)
    changes = allocations(lambda: planner.optimize(chain, x, **ALL_IN_THE_ARENA).remove())
    assert changes[-2:] == [x.nbytes, -x.nbytes]


def test_results_outlive_later_calls_and_the_arena():
    held = []

    def step(x):
        y = chain(x)
        held.append(y.cos())
        return y[1:], (y * 2).sum()

    x = torch.rand(64, 64)
    lean = planner.optimize(step, x, **ALL_IN_THE_ARENA)
    first = lean(x)
    as_numpy = first[0].numpy()
    lean(x + 1)
    lean.remove()
    assert_same(first, step(x))
    assert_same(torch.from_numpy(as_numpy), first[0])
    assert_same(held[0], held[2])


def test_a_small_last_batch_may_use_what_the_full_one_did():
    training = Training()
    lean = planner.optimize(training.step, training.x, **RECOMPUTING)
    lean(training.x[:3])
    assert lean.memory.recomputed_ops == 0


@pytest.mark.gpu
def test_a_step_that_runs_out_of_gpu_memory_runs_within_a_budget():
    weight = nn.Parameter(torch.rand(2**24, device="cuda"))

    def step():
        return torch.autograd.grad(chain(weight, 40).sum(), weight)[0]

    wanted = step().cpu()
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 24 * weight.nbytes
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            step()
        gc.collect()
        assert_same(planner.optimize(step, budget=16 * weight.nbytes)().cpu(), wanted)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_the_witness_credits_no_earlier_garbage_to_a_call():
    def leave_garbage():
        cycle = [torch.ones(4096)]
        cycle.append(cycle)

    def call():
        [[] for _ in range(10_000)]  # enough to set the collector off
        return torch.ones(1024)

    allocations(leave_garbage)
    assert kept(call)[1] == 4096
    allocations(leave_garbage)
    assert peak(call) == 4096
