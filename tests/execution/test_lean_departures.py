"""Calls that differ from the rehearsal: a fresh plan, a warning or an error."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

import planner
from tests.support.lean_steps import (
    ALL_IN_THE_ARENA,
    RECOMPUTING,
    STAYS_IN_ITS_PLAN,
    Training,
    assert_same,
    chain,
)

pytestmark = STAYS_IN_ITS_PLAN


def test_other_shapes_modes_and_gradients_get_fresh_plans():
    def history(prepare):
        training = Training()

        def step(x):
            loss = training.network(x).square().mean()
            loss.backward()
            return loss.detach()

        step, results = prepare(step, training.x), []
        results += [step(training.x), step(training.x), step(training.x[:700])]
        training.network.eval().zero_grad()
        training.network[0].requires_grad_(False)
        results.append(step(training.x))
        with torch.autocast("cpu", torch.bfloat16):
            results.append(step(training.x))
        return results, training.state()

    lean = history(lambda step, x: planner.optimize(step, x, **RECOMPUTING))
    assert_same(lean, history(lambda step, x: step))


def test_numbers_and_slices_may_change_between_calls():
    def step(x, row, scale):
        return functional.pad((x + 1)[row] * scale, (1, 1), value=scale).cumsum(0).sum(0, True)

    x = torch.rand(8, 64)
    lean = planner.optimize(step, x, 0, 1.0, **ALL_IN_THE_ARENA)
    assert_same(lean(x, 5, 0.25), step(x, 5, 0.25))


def branching(x):
    y = x * 2
    return y.sin() if y.sum() > 0 else y.cos()


def keeping(x, kept=[]):  # noqa: B006
    y = x * 2
    if x[0] < 0:
        kept.append(y)
    return y.sin()


def printing(x):
    y = x * 2
    return y.sin() + (len(y.tolist()) if x[0] < 0 else 0)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (branching, r"ran cos on \[64\], where the plan has sin"),
        (lambda x: (x * 2)[x > -0.5].sin(), r"index gave \[32\], not the \[64\] planned"),
        (keeping, "kept a tensor"),
        (printing, "called tolist"),
    ],
)
def test_dependence_on_data_is_an_error_and_then_a_fresh_plan(step, cause):
    x = torch.linspace(0.1, 1, 64)
    other = -x.flip(0) + 0.05
    lean = planner.optimize(step, x, **ALL_IN_THE_ARENA)
    with pytest.raises(planner.InputError, match=cause):
        lean(other)
    assert_same(lean(other), step(other))


def test_a_departure_is_an_error_even_if_the_step_catches_it():
    def step(x):
        try:
            return branching(x)
        except Exception:
            return None

    lean = planner.optimize(step, torch.ones(64), **ALL_IN_THE_ARENA)
    with pytest.raises(planner.InputError, match="ran cos"):
        lean(-torch.ones(64))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows which pages were read")
def test_a_read_from_another_thread_is_an_error():
    def step(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.sum, x * 2).result()

    lean = planner.optimize(step, torch.ones(64), **ALL_IN_THE_ARENA)
    with pytest.raises(planner.InputError, match="without an operator"):
        lean(torch.ones(64))


def test_compiled_code_is_refused_a_planned_tensors_address():
    def step(x, pin):
        y = x * 2
        if pin:
            y.data_ptr()
        return torch.from_dlpack(torch.utils.dlpack.to_dlpack(y)) + 1

    x = torch.ones(64)
    with pytest.raises(planner.InputError, match="call data_ptr"):
        planner.optimize(step, x, False)(x, False)
    assert_same(planner.optimize(step, x, True)(x, True), x * 3)


def test_operators_outside_the_plan_run_plainly_with_a_warning():
    def accumulate(prepare):
        training = Training()

        def step(x, apply):
            training.network(x).square().mean().backward()
            if apply:
                training.optimizer.step()

        step = prepare(step, training.x, 0)
        for apply in (0, 0, 1, 0):
            step(training.x, apply)
        return training.state()

    with pytest.warns(UserWarning, match="not in its plan"):
        lean = accumulate(lambda *call: planner.optimize(*call, **RECOMPUTING))
    assert_same(lean, accumulate(lambda step, *_: step))


def test_an_unplanned_write_cannot_reach_a_recomputation():
    weight = nn.Parameter(torch.ones(4096))

    def step(x, meddle):
        loss = chain(weight + x, 12).sum()
        if meddle:
            x.add_(1)
        loss.backward()
        weight.grad = None

    lean = planner.optimize(step, torch.ones(4096), 0, budget="45%")
    with pytest.raises(planner.InputError, match="changed an input of add"):
        lean(torch.ones(4096), 1)
