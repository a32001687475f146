"""Where a planned step keeps its tensors, and what its budget covers."""

import gc

import pytest
import torch
from torch import nn

import planner
from planner.strategies.recompute.floor import memory_floor
from planner.strategies.solving import make_request
from planner.training.eager.capture import libraries
from planner.training.eager.capture.libraries import library_bytes
from tests.stand_in import runtime as stand_in
from tests.stand_in.fixture import uses_real_gpu
from tests.support.eager_steps import (
    ALL_IN_THE_ARENA,
    DEVICES,
    RECOMPUTING,
    ROWS,
    STAYS_IN_ITS_PLAN,
    Training,
    assert_same,
    chain,
    recorded,
)
from tests.support.torch_memory import allocations, bytes_of, peak

pytestmark = STAYS_IN_ITS_PLAN


def test_operators_write_straight_into_the_arena():
    x = torch.ones(256, 256)
    optimized = recorded(lambda x: (chain(x) @ x).relu().sum(), x, **ALL_IN_THE_ARENA)
    assert optimized.memory.arena_bytes == 2 * x.nbytes
    assert peak(lambda: optimized(x)) < 1024
    assert max(allocations(lambda: optimized.remove() or optimized(x))) == x.nbytes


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

    optimized = recorded(step, x, budget="60%")
    memory = optimized.memory
    assert memory.after_bytes <= 0.6 * memory.before_bytes
    held = memory.after["input"] + memory.after["parameter"] + memory.arena_bytes
    held += library_bytes(x.device)
    assert held + peak(lambda: optimized(x), device) == pytest.approx(memory.after_bytes, rel=0.01)
    assert "workspace" in repr(optimized) or stand_in.is_loaded()


def test_no_result_is_copied_into_the_arena():
    network = nn.Sequential(*(nn.Sequential(nn.Conv2d(8, 8, 3), nn.Tanh()) for _ in range(4)))
    x = torch.randn(4, 8, 32, 32)

    def step():
        network(x).square().sum().backward()
        network.zero_grad()

    def copies(call):
        with torch.profiler.profile() as profiler:
            call()
        return sum(event.name == "aten::copy_" for event in profiler.events())

    optimized = recorded(step, **ALL_IN_THE_ARENA)
    assert optimized.memory.arena_bytes > 0
    assert copies(optimized) <= copies(step)


def test_the_budget_covers_what_a_custom_operator_takes_inside_itself():
    @torch.library.custom_op("planner_tests::wasteful", mutates_args=())
    def wasteful(x: torch.Tensor) -> torch.Tensor:
        return x.repeat(16).view(16, -1).sum(0)

    x = torch.ones(4096)
    assert recorded(lambda: wasteful(x * 2)).memory.after["workspace"] >= 16 * x.nbytes


def test_the_promise_includes_what_libraries_keep_on_the_device(monkeypatch):
    """A CPU's allocator keeps no count, so this one has a made-up 1 MiB beyond all tensors.

    When the count is read, the call's result is among them.
    """
    x = torch.ones(2**16)
    plain = recorded(chain, x).memory
    monkeypatch.setattr(libraries, "allocated_bytes", lambda device: 2**50)
    in_tensors = 2**50 - library_bytes(x.device)
    assert in_tensors >= x.nbytes
    monkeypatch.setattr(libraries, "allocated_bytes", lambda device: in_tensors + x.nbytes + 2**20)
    counts = recorded(chain, x).memory
    assert counts.after_bytes - plain.after_bytes == counts.before_bytes - plain.before_bytes
    assert counts.after["workspace"] == pytest.approx(2**20, rel=0.02)
    with pytest.raises(planner.BudgetError):
        recorded(chain, x, budget=plain.after_bytes)


@pytest.mark.cuda
def test_the_promise_is_what_the_gpus_allocator_counts():
    gc.collect()
    others = torch.cuda.memory_allocated() - library_bytes(torch.device("cuda", 0))
    training = Training("cuda")
    training.step(training.x)
    optimized = recorded(training.step, training.x, budget="80%")
    optimized(training.x)
    torch.cuda.reset_peak_memory_stats()
    optimized(training.x)
    real = torch.cuda.max_memory_allocated() - others
    assert real == pytest.approx(optimized.memory.after_bytes, rel=0.02)


def test_an_optimizers_state_counts_in_a_call_that_does_not_step():
    training = Training()
    training.step(training.x)
    memory = recorded(lambda: training.network(training.x).sum().backward()).memory
    assert memory.after["optimizer-state"] >= 2 * bytes_of(training.network.parameters())


def test_the_least_budget_is_met_and_solve_does_not_call_it_impossible():
    training = Training()
    training.step(training.x)
    with pytest.raises(planner.BudgetError) as refusal:
        recorded(training.step, training.x, budget="5%", strategy="remat:effort=0.05")
    least = refusal.value.least_bytes
    optimized = recorded(training.step, training.x, budget=least, strategy="remat:effort=0.05")
    assert optimized.memory.after_bytes <= least < optimized.memory.before_bytes / 3
    random = optimized.trace.ops.random
    assert random[optimized.plan.schedule].sum() > random.sum() == 8
    with planner.Tape() as tape:
        training.step(training.x)
    assert memory_floor(make_request(tape.trace)).bytes <= least


def test_remove_frees_the_arena():
    x = torch.ones(256, 256)
    changes = allocations(lambda: recorded(chain, x, **ALL_IN_THE_ARENA).remove())
    assert (changes[-1], sum(changes)) == (-2 * x.nbytes, 0)


def test_results_outlive_later_calls_and_the_arena():
    held = []

    def step(x):
        y = chain(x)
        held.append(y.cos())
        return y[1:], (y * 2).sum()

    x = torch.rand(64, 64)
    optimized = recorded(step, x, **ALL_IN_THE_ARENA)
    first = optimized(x)
    as_numpy = first[0].numpy()
    optimized(x + 1)
    optimized.remove()
    assert_same(first, step(x))
    assert_same(torch.from_numpy(as_numpy), first[0])
    assert_same(held[1], held[3])


def test_a_small_last_batch_may_use_what_the_full_one_did():
    training = Training()
    training.step(training.x)
    optimized = recorded(training.step, training.x, **RECOMPUTING)
    optimized(training.x[:3])
    assert optimized.memory.recomputed_ops == 0


@pytest.mark.cuda
def test_a_step_that_runs_out_of_gpu_memory_runs_within_a_budget():
    weight = nn.Parameter(torch.rand(2**24 if uses_real_gpu() else 2**19, device="cuda"))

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
        optimized = planner.optimize(step, budget=16 * weight.nbytes)
        for _ in range(2):
            assert_same(optimized().cpu(), wanted)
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
    assert peak(call) == 4096
