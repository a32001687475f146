"""Calls that differ from the first. They give the plain result, and get a plan of their own."""

import os
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import planner
from tests.support.eager_steps import (
    ALL_IN_THE_ARENA,
    RECOMPUTING,
    STAYS_IN_ITS_PLAN,
    Training,
    assert_same,
    chain,
    recorded,
)
from tests.support.torch_memory import bytes_of, peak

pytestmark = STAYS_IN_ITS_PLAN


def test_other_shapes_modes_and_gradients_get_fresh_plans():
    def history(prepare):
        training = Training()

        def step(x):
            loss = training.network(x).square().mean()
            loss.backward()
            return loss.detach()

        step, results = prepare(step), []
        results += [step(training.x[:rows]) for rows in (1024, 1024, 1024, 700, 700)]
        training.network.eval().zero_grad()
        training.network[0].requires_grad_(False)
        results.append(step(training.x))
        with torch.autocast("cpu", torch.bfloat16):
            results.append(step(training.x))
        return results, training.state()

    optimized = history(partial(planner.optimize, **RECOMPUTING))
    assert_same(optimized, history(lambda step: step))


def test_numbers_and_slices_may_change_between_calls():
    def step(x, row, scale):
        return functional.pad((x + 1)[row] * scale, (1, 1), value=scale).cumsum(0).sum(0, True)

    x = torch.rand(8, 64)
    optimized = recorded(step, x, 0, 1.0, **ALL_IN_THE_ARENA)
    assert_same(optimized(x, 5, 0.25), step(x, 5, 0.25))


def branching(x):
    y = x * 2
    return y.sin() if y.sum() > 0 else y.cos()


def rereading(x):
    y = x * 2
    z = chain(y + 1)
    return z * y if x[0] < 0 else z


def keeping(x, kept=[]):  # noqa: B006
    y = x * 2
    kept[:] = [y] if x[0] < 0 else []
    return chain(y), list(kept)


def printing(x):
    y = x * 2
    return chain(y + 1) + (sum(y.tolist()) if x[0] < 0 else 0)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (branching, r"ran cos, where the plan has sin on \[64\]"),
        (lambda x: (x * 2)[x > -0.5].sin(), r"index gave \[32\], which is not as planned"),
        (rereading, "kept a tensor"),
        (keeping, "kept a tensor"),
        (printing, "called tolist"),
    ],
)
def test_another_branch_runs_plainly_once_and_then_has_a_plan(step, cause):
    x = torch.linspace(0.1, 1, 64)
    other = -x.flip(0) + 0.05
    optimized = recorded(step, x, **ALL_IN_THE_ARENA)
    with pytest.warns(UserWarning, match=cause):
        assert_same(optimized(other), step(other))
    for inputs in (other, x, other, x):
        assert_same(optimized(inputs), step(inputs))


@pytest.mark.parametrize("turn", [1, 8, 15])
def test_each_branch_keeps_to_the_budget_however_late_it_turns_off(turn):
    layers = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(16))
    x = torch.randn(1024, 32)

    def step(scale):
        hidden = x
        for at, layer in enumerate(layers):
            hidden = layer(hidden * scale if scale != 1 and at == turn else hidden)
        return torch.autograd.grad(hidden.square().sum(), list(layers.parameters()))

    optimized = recorded(step, 1, strategy="dtr", budget="50%")
    limit = optimized.memory.before_bytes / 2
    with pytest.warns(UserWarning, match="ran mul"):
        optimized(2)
    for scale in (2, 2, 1, 2):
        arena, results = optimized.memory.arena_bytes, []
        added = peak(lambda: results.append(optimized(scale)))  # noqa: B023
        assert_same(results[0], step(scale))
        assert bytes_of([x], layers.parameters()) + arena + added <= limit * 1.02


def test_a_result_that_cannot_be_recomputed_is_offloaded_if_nothing_else_fits():
    def history(prepare):
        torch.manual_seed(0)
        weight = nn.Parameter(torch.rand(4096))

        def step(logs):
            outputs = [weight * turn for turn in range(8)]
            total = sum(output.sum() for output in outputs)
            with torch.no_grad():
                weight.add_(1)
                total = total + torch.rand(8, 4096).sum()
            return total.detach(), [outputs[3].detach().clone()] if logs else []

        step = prepare(step)
        return [step(logs) for logs in (0, 0, 1, 0, 1)]

    with pytest.warns(UserWarning, match="not in its plan"):
        optimized = history(partial(planner.optimize, budget="65%", mode="training"))
    assert_same(optimized, history(lambda step: step))


def test_a_skipped_step_of_the_gradient_scaler():
    def history(prepare):
        training, scaler = Training(), torch.amp.GradScaler("cpu")

        def step(factor):
            scaler.scale(training.network(training.x).square().mean() * factor).backward()
            scaler.step(training.optimizer)
            scaler.update()
            training.optimizer.zero_grad()

        step = prepare(step)
        for factor in (1e38, 1.0, 1.0, 1e38, 1.0):
            step(factor)
        return training.state(), scaler.get_scale()

    with warnings.catch_warnings(action="ignore"):
        optimized = history(partial(planner.optimize, **RECOMPUTING))
    assert_same(optimized, history(lambda step: step))
    assert optimized[1] == 2**14


def test_a_call_runs_the_step_once_whatever_its_shape():
    calls = []
    optimized = planner.optimize(lambda x: calls.append(len(x)) or chain(x))
    for length in (64, 64, 50, 40, 50):
        optimized(torch.ones(length))
    assert calls == [64, 64, 50, 40, 50]


def test_a_larger_batch_that_cannot_fit_warns_and_runs():
    training = Training()
    optimized = recorded(training.network.eval(), training.x, budget="1MiB", mode="inference")
    larger = training.x.repeat(8, 1)
    with pytest.warns(UserWarning, match="over the budget.*Calls like this one take"):
        results = [optimized(larger).detach() for _ in range(2)]
    assert_same(results, [training.network(larger).detach()] * 2)


def test_after_an_error_the_tensors_that_the_step_kept_have_their_data():
    kept = []

    def step(x, fail):
        y = x * 2
        z = chain(y + 1)
        if fail:
            kept.append(y)
            raise KeyError("mine")
        return z

    x = torch.rand(64)
    optimized = recorded(step, x, 0, **ALL_IN_THE_ARENA)
    with pytest.raises(KeyError, match="mine"):
        optimized(x, 1)
    assert_same(optimized(x + 1, 0), step(x + 1, 0))
    assert_same(kept, [x * 2])


def test_a_tensor_made_for_another_thread_keeps_its_data():
    def step(x):
        y = x * 2
        z = chain(x)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.sum, y).result() + z

    x = torch.ones(64)
    assert_same(recorded(step, x, **ALL_IN_THE_ARENA)(x), step(x))


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="nothing shows which pages were read")
def test_another_threads_read_of_a_dropped_tensor_is_an_error():
    def step(x):
        y = x * 2
        z = chain(y + 1)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.sum, y).result() + z

    optimized = recorded(step, torch.ones(64), **ALL_IN_THE_ARENA)
    with pytest.raises(planner.InputError, match="call data_ptr"):
        optimized(torch.ones(64))


def test_an_optimizer_step_on_some_calls_only():
    def accumulate(prepare):
        training = Training()

        def step(x, apply):
            training.network(x).square().mean().backward()
            if apply:
                training.optimizer.step()

        step = prepare(step)
        for apply in (0, 0, 1, 0, 1, 0, 1):
            step(training.x, apply)
        return training.state()

    with pytest.warns(UserWarning, match="not in its plan"):
        optimized = accumulate(partial(planner.optimize, **RECOMPUTING))
    assert_same(optimized, accumulate(lambda step: step))


@pytest.mark.parametrize(
    "meddle", [lambda x, y: x.add_(1), lambda x, y: x.numpy().fill(3), lambda x, y: y.add_(1)]
)
def test_an_unplanned_write_cannot_reach_a_recomputation(meddle):
    weight = nn.Parameter(torch.ones(4096))

    def step(x, y, meddling):
        loss = chain(weight + x, 12).sum()
        y.mul_(2)
        if meddling:
            meddle(x, y)
        return torch.autograd.grad(loss, weight)

    def ones():
        return torch.ones(4096), torch.ones(4096)

    optimized = recorded(step, *ones(), 0, budget="45%")
    with pytest.warns(UserWarning, match="not in its plan"):
        assert_same(optimized(*ones(), 1), step(*ones(), 1))
        optimized(*ones(), 0)
        assert_same(optimized(*ones()[:1] * 2, 0), step(*ones()[:1] * 2, 0))


def test_a_first_call_and_one_that_leaves_its_plan_spill_when_memory_runs_out():
    made = []

    @torch.library.custom_op("planner_tests::needs_more_room", mutates_args=())
    def needs_room(x: torch.Tensor) -> torch.Tensor:
        if sum(memory().nbytes() for memory in made if memory() is not None) > 4 * 4096:
            raise torch.OutOfMemoryError
        return x.clone()

    weight = nn.Parameter(torch.rand(1024))

    def step(crowded):
        x = weight
        for _ in range(16):
            x = x.tanh()
            made.append(weakref.ref(x.untyped_storage()))
        if crowded:
            needs_room(torch.ones(2))
        return torch.autograd.grad(x.sum(), weight)

    assert_same(planner.optimize(step)(1), step(0))
    optimized = recorded(step, 0, strategy="dtr", budget="60%")
    with pytest.warns(UserWarning, match="not in its plan"):
        assert_same(optimized(1), step(0))
    with pytest.raises(torch.OutOfMemoryError):
        step(1)
