"""Where a planned step keeps its tensors, and what its budget covers."""

import gc

import pytest
import torch
from torch import nn

import planner
from planner.execution.pytorch.capture import libraries
from planner.execution.pytorch.capture.libraries import library_bytes
from planner.strategies.recompute.floor import memory_floor
from planner.strategies.solving import make_request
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
from tests.support.torch_memory import allocations, bytes_of, peak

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
    assert memory.after_bytes <= 0.6 * memory.before_bytes
    held = memory.after["input"] + memory.after["parameter"] + memory.arena_bytes
    held += library_bytes(x.device)
    assert held + peak(lambda: lean(x), device) == pytest.approx(memory.after_bytes, rel=0.01)
    assert "workspace" in repr(lean)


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

    lean = planner.optimize(step, **ALL_IN_THE_ARENA)
    assert lean.memory.arena_bytes > 0
    assert copies(lean) <= copies(step)


def test_the_budget_covers_what_a_custom_operator_takes_inside_itself():
    @torch.library.custom_op("planner_tests::wasteful", mutates_args=())
    def wasteful(x: torch.Tensor) -> torch.Tensor:
        return x.repeat(16).view(16, -1).sum(0)

    x = torch.ones(4096)
    assert planner.optimize(lambda: wasteful(x * 2)).memory.after["workspace"] >= 16 * x.nbytes


def test_the_promise_includes_what_libraries_keep_on_the_device(monkeypatch):
    """A CPU's allocator keeps no count, so this one has a made-up 1 MiB beyond all tensors."""
    x = torch.ones(2**16)
    plain = planner.optimize(chain, x).memory
    monkeypatch.setattr(libraries, "allocated_bytes", lambda device: 2**50)
    in_tensors = 2**50 - library_bytes(x.device)
    assert in_tensors >= x.nbytes
    monkeypatch.setattr(libraries, "allocated_bytes", lambda device: in_tensors + 2**20)
    counts = planner.optimize(chain, x).memory
    assert counts.after_bytes - plain.after_bytes == counts.before_bytes - plain.before_bytes
    assert counts.after["workspace"] == pytest.approx(2**20, rel=0.02)
    with pytest.raises(planner.BudgetError):
        planner.optimize(chain, x, budget=plain.after_bytes)


@pytest.mark.gpu
def test_the_promise_is_what_the_gpus_allocator_counts():
    gc.collect()
    others = torch.cuda.memory_allocated() - library_bytes(torch.device("cuda", 0))
    training = Training("cuda")
    training.step(training.x)
    lean = planner.optimize(training.step, training.x, budget="80%")
    lean(training.x)
    torch.cuda.reset_peak_memory_stats()
    lean(training.x)
    real = torch.cuda.max_memory_allocated() - others
    assert real == pytest.approx(lean.memory.after_bytes, rel=0.02)


def test_an_optimizers_state_counts_in_a_call_that_does_not_step():
    training = Training()
    training.step(training.x)
    memory = planner.optimize(lambda: training.network(training.x).sum().backward()).memory
    assert memory.after["optimizer-state"] >= 2 * bytes_of(training.network.parameters())


def test_the_least_budget_is_met_and_solve_does_not_call_it_impossible():
    training = Training()
    training.step(training.x)
    with pytest.raises(planner.BudgetError) as refusal:
        planner.optimize(training.step, training.x, budget="5%", strategy="remat:effort=0.05")
    least = refusal.value.least_bytes
    lean = planner.optimize(training.step, training.x, budget=least, strategy="remat:effort=0.05")
    assert lean.memory.after_bytes <= least < lean.memory.before_bytes / 3
    random = lean.trace.ops.random
    assert random[lean.plan.schedule].sum() > random.sum() == 8
    with planner.Tape() as tape:
        training.step(training.x)
    assert memory_floor(make_request(tape.trace)).bytes <= least


def test_remove_frees_the_arena():
    x = torch.ones(256, 256)
    changes = allocations(lambda: planner.optimize(chain, x, **ALL_IN_THE_ARENA).remove())
    assert changes[-2:] == [2 * x.nbytes, -2 * x.nbytes]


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
    assert peak(call) == 4096
