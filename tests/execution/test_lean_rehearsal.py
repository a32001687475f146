"""What `optimize` does to learn a step, and how it undoes that."""

import queue
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import planner
from tests.support.lean_steps import (
    ALL_IN_THE_ARENA,
    DEVICES,
    RECOMPUTING,
    STAYS_IN_ITS_PLAN,
    Training,
    assert_same,
    chain,
)
from tests.support.torch_memory import allocations

pytestmark = STAYS_IN_ITS_PLAN


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_optimize_leaves_everything_as_it_was(earlier_steps, device):
    def trained():
        training = Training(device)
        for _ in range(earlier_steps):
            training.step(training.x)
        return training

    wanted, ours = trained().state(), trained()
    gradients = [p.grad for p in ours.network.parameters()]
    planner.optimize(ours.step, ours.x, **RECOMPUTING)
    assert_same(ours.state(), wanted)
    assert all(p.grad is g for p, g in zip(ours.network.parameters(), gradients, strict=True))


def test_a_step_that_fails_is_undone_too():
    weight = nn.Parameter(torch.ones(64))
    earlier_graph = (weight * weight).sum()

    def step():
        with torch.no_grad():
            weight.add_(1)
        weight.data = weight.data * 2
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        planner.optimize(step)
    earlier_graph.backward()
    assert weight.tolist() == [1] * 64
    assert weight.grad.tolist() == [2] * 64


def test_every_source_of_random_numbers_is_wound_back():
    def draws(prepare):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        generator, numbers = torch.Generator().manual_seed(1), np.random.default_rng(2)
        legacy, count = np.random.RandomState(3), np.zeros(1)

        def step():
            count[0] += 1
            scale = random.random() + np.random.rand() + numbers.random() + legacy.rand() + count[0]
            return (torch.rand(64) + torch.rand(64, generator=generator)) * float(scale)

        step = prepare(step)
        return [step(), step()]

    assert_same(draws(planner.optimize), draws(lambda step: step))


def test_it_can_be_called_under_the_profiler():
    x, made = torch.ones(4, 8, 32, 32), []
    network = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3))
    allocations(lambda: made.append(planner.optimize(network, x)))
    assert made[0].memory == planner.optimize(network, x).memory


def test_a_cache_filled_by_the_first_call():
    cache = {}

    def step(x):
        y = x * 2
        if not cache:
            cache["table"] = torch.arange(64.0).cos()
        return chain(y + cache["table"])

    x = torch.ones(64)
    lean = planner.optimize(step, x, **ALL_IN_THE_ARENA)
    assert not cache
    assert_same([lean(x), lean(x), lean(x)], [step(x)] * 3)


def test_a_librarys_state_is_wound_back():
    cache = pytest.importorskip("transformers").DynamicCache()
    keys = torch.ones(1, 2, 3, 8)
    lean = planner.optimize(lambda keys: cache.update(keys * 2, keys * 3, 0), keys)
    assert cache.get_seq_length() == 0
    assert_same(lean(keys), (keys * 2, keys * 3))


def test_a_rehearsal_spills_to_the_host_when_memory_runs_out():
    made = []

    @torch.library.custom_op("planner_tests::needs_room", mutates_args=())
    def needs_room(x: torch.Tensor) -> torch.Tensor:
        if sum(memory().nbytes() for memory in made if memory() is not None) > 4 * 4096:
            raise torch.OutOfMemoryError
        return x.clone()

    weight = nn.Parameter(torch.rand(1024))

    def step():
        x = weight
        for _ in range(10):
            x = x.tanh()
            made.append(weakref.ref(x.untyped_storage()))
        needs_room(torch.ones(2))
        gradients.put(torch.autograd.grad(x.sum(), weight)[0])

    gradients = queue.SimpleQueue()  # which, unlike a list, is not wound back
    with pytest.warns(UserWarning, match="cannot undo what that did to a SimpleQueue"):
        planner.optimize(step)
    x = weight
    for _ in range(10):
        x = x.tanh()
    assert_same(gradients.get(), torch.autograd.grad(x.sum(), weight)[0])
