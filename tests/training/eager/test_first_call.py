"""The first call is the recording, and counts as any other does."""

import warnings

import pytest
import torch
from torch import nn

import planner
from tests.support.eager_steps import (
    ALL_IN_THE_ARENA,
    DEVICES,
    STAYS_IN_ITS_PLAN,
    Training,
    assert_same,
    chain,
    recorded,
)
from tests.support.torch_memory import allocations

pytestmark = STAYS_IN_ITS_PLAN


def test_nothing_runs_before_the_first_call_and_nothing_runs_twice(tmp_path):
    batches, log = (torch.full([64], float(n)) for n in range(3)), tmp_path / "log"

    def step():
        x = next(batches)
        with log.open("a") as file:
            file.write(f"{x[0]:.0f}")
        return chain(x)

    optimized = planner.optimize(step)
    assert (optimized.memory, optimized.trace, optimized.plan) == (None, None, None)
    assert "no plan yet" in repr(optimized)
    assert not log.exists()
    assert_same(optimized(), torch.zeros(64))
    planner.verify(optimized.trace, optimized.plan)
    assert optimized.memory.before_bytes >= 2 * 256
    optimized(), optimized()
    assert log.read_text() == "012"


def test_a_budget_error_comes_with_the_first_call_and_loses_nothing():
    plain = Training()
    wanted = plain.step(plain.x), plain.state()
    ours = Training()
    optimized = planner.optimize(ours.step, budget="5%", strategy="remat:effort=0.05")
    with pytest.raises(planner.BudgetError, match="ran to its end") as refusal:
        optimized(ours.x)
    assert_same((refusal.value.result, ours.state()), wanted)
    assert optimized.plan is None
    with pytest.raises(planner.BudgetError):
        optimized(ours.x)

    fresh, least = Training(), refusal.value.least_bytes
    optimized = planner.optimize(fresh.step, budget=least, strategy="remat:effort=0.05")
    for _ in range(3):
        optimized(fresh.x)
        assert optimized.memory.after_bytes <= least


@pytest.mark.cuda(dry=True)
@pytest.mark.parametrize("zeroing", ["first", "before backward", "last"])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_later_calls_keep_to_the_budget(optimizer, zeroing):
    blocks = [nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(12)]
    network, x = nn.Sequential(*blocks).cuda(), torch.randn(8192, 1024, device="cuda")
    optimizer, budget = optimizer(network.parameters()), 600 * 2**20

    def step():
        if zeroing == "first":
            optimizer.zero_grad()
        loss = network(x).square().mean()
        if zeroing == "before backward":
            optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if zeroing == "last":
            optimizer.zero_grad()

    optimized, peaks = planner.optimize(step, budget=budget, strategy="dtr"), []
    for _ in range(4):
        torch.cuda.reset_peak_memory_stats()
        with warnings.catch_warnings(action="error"):
            optimized()
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[0] > 1.3 * budget
    # Only the second call can show how long the step holds the gradients of the call before.
    unforeseen = sum(p.nbytes for p in network.parameters()) * (zeroing == "before backward")
    assert peaks[1] <= budget + unforeseen
    assert max(peaks[2:]) <= budget
    assert peaks[3] == pytest.approx(optimized.memory.after_bytes, rel=0.02)


def test_making_the_optimizers_state_is_no_branch_that_would_cost_the_arena():
    training = Training()
    optimized = planner.optimize(training.step, **ALL_IN_THE_ARENA)
    for _ in range(3):
        optimized(training.x)
        assert optimized.memory.arena_bytes > 0


def test_the_first_plan_serves_again_once_accumulated_gradients_are_dropped():
    weight = nn.Parameter(torch.rand(4096))
    optimized = recorded(lambda: chain(weight, 20).sum().backward(), strategy="dtr", budget="60%")
    plan = optimized.plan
    optimized()
    assert optimized.plan is not plan
    weight.grad = None
    optimized()
    assert optimized.plan is plan


@pytest.mark.cuda(dry=True)
def test_a_forward_pass_whose_graph_would_not_fit_finishes():
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(40)]
    network, x = nn.Sequential(*blocks).cuda(), torch.randn(2**14, 256, device="cuda")
    torch.cuda.set_per_process_memory_fraction(20 * x.nbytes / torch.cuda.mem_get_info()[1])
    with pytest.raises(torch.OutOfMemoryError):
        network(x)
    optimized = recorded(network, x)
    assert optimized.memory.before["activation"] >= 40 * x.nbytes
    optimized(x)
    assert optimized.memory.before["activation"] == 3 * x.nbytes


@pytest.mark.parametrize("device", DEVICES)
def test_what_autograd_holds_is_not_taken_for_a_librarys_memory(device):
    weight = nn.Parameter(torch.rand(2**16, device=device))
    short, long = (recorded(lambda n=n: chain(weight, n), mode="training") for n in (2, 20))
    assert long.memory.before.get("workspace") == short.memory.before.get("workspace")


def test_a_step_that_fails_is_recorded_by_its_next_call():
    optimized = planner.optimize(lambda x, scales: chain(x) * scales["scale"])
    with pytest.raises(KeyError, match="scale"):
        optimized(torch.ones(64), {})
    assert_same(optimized(torch.ones(64), {"scale": 1}), chain(torch.ones(64)))
    assert optimized.plan is not None


@pytest.mark.filterwarnings("ignore:.*not in its plan")
def test_a_lazy_module_gets_its_weights():
    def results(prepare):
        torch.manual_seed(0)
        step = prepare(nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyBatchNorm1d()))
        return [step(torch.rand(4, 16)).detach() for _ in range(3)]

    assert_same(results(planner.optimize), results(lambda step: step))


def test_it_can_be_called_under_the_profiler():
    x, made = torch.ones(4, 8, 32, 32), []
    network = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3))
    allocations(lambda: made.append(recorded(network, x, mode="inference")))
    assert made[0].memory == recorded(network, x, mode="inference").memory


def test_a_cache_filled_by_the_first_call():
    cache = {}

    def step(x):
        y = x * 2
        if not cache:
            cache["table"] = torch.arange(64.0).cos()
        return chain(y + cache["table"])

    x = torch.ones(64)
    optimized = planner.optimize(step, **ALL_IN_THE_ARENA)
    with pytest.warns(UserWarning, match="not in its plan"):
        results = [optimized(x), optimized(x)]
    assert_same([*results, optimized(x)], [step(x)] * 3)
