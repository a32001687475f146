import runpy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import planner
from planner import InputError, TensorPool
from planner.execution.gpu import why_no_gpu
from planner.execution.tensor_pool.lifespans import Lifespan
from tests.support.corpus import ROOT

STRATEGIES = ["naive", "sharing", "pool-stack", "first-fit", "pack"]


def lifetimes(trace):
    b = trace.buffers
    return dict(zip(b.ids, zip(b.start.tolist(), b.end.tolist(), strict=True), strict=True))


@pytest.fixture
def pool():
    pool = TensorPool()
    pool.request("a", 10, steps=[0, 3])
    pool.view("v", "a", (2, 3), steps=5, offset=4)
    pool.request("b", 5, steps=1)
    pool.request("c", 100, steps=7)
    return pool


@pytest.mark.parametrize("backend", ["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_worked_example(pool, strategy, backend):
    plan = pool.finalize(0, 5, strategy)
    assert [placement[:3] for placement in plan.placements] == [("a", 0, 6), ("b", 1, 2)]
    assert (pool.minimum_bytes, pool.size_bytes) == (60, 60)
    pool.allocate(backend)
    pool["v"][:] = 1
    pool["b"][:] = 2
    assert pool["a"].tolist() == [0] * 4 + [1] * 6
    assert type(pool["a"]).__module__.startswith(backend)
    assert "c" not in pool
    with pytest.raises(InputError, match="none of its steps"):
        pool["c"]


def test_a_short_window_loses_nothing(pool):
    pool.finalize(0, 1)
    assert lifetimes(pool.to_trace()) == {"a": (0, 6), "v": (5, 6), "b": (1, 2), "c": (7, 8)}
    assert pool.finalize(4, 5).placements == [("a", 5, 6, 0)]
    assert pool.finalize(20, 21).peak_bytes == pool.minimum_bytes == 0


def test_layers_take_three_backward_steps_if_they_are_trainable():
    assert TensorPool.layer_steps(2) == [(0, 5, 6, 7), (1, 2, 3, 4)]
    assert TensorPool.layer_steps([True, False]) == [(0, 3, 4, 5), (1, 2, 2, 2)]


@pytest.mark.parametrize(
    ("lifespan", "own", "twin"),
    [
        ("forward", (1, 2), None),
        ("forward | gradient", (1, 7), (6, 7)),
        (Lifespan.DERIVATIVE | Lifespan.APPLY, (7, 9), (7, 9)),
        ("backward", (6, 9), (6, 9)),
        ("iteration", (1, 9), (6, 9)),
        ("epoch", (0, 12), (6, 9)),
        ("PERMANENT", (0, 12), (6, 9)),
    ],
)
def test_a_lifespan_picks_from_the_layers_steps(lifespan, own, twin):
    pool = TensorPool()
    pool.request("t", 4, lifespan, TensorPool.layer_steps(3)[1], requires_grad=True)
    found = lifetimes(pool.to_trace(0, 11))
    assert (found["t"], found.get("t:grad")) == (own, twin)
    assert "t:grad" not in lifetimes(pool.to_trace(0, 2))


def test_a_later_request_can_bring_a_twin_which_begins_at_zero():
    pool = TensorPool()
    pool.request("t", 4, "forward", 0, requires_grad=True)
    pool.request("scratch", 4, "forward", 1)
    pool.extend("t", "backward", [2, 3])
    pool.finalize()
    pool.allocate()
    pool["scratch"][:] = 9
    assert np.shares_memory(pool["scratch"], pool["t:grad"])
    pool.begin_step(2)
    assert not pool["t:grad"].any()


def test_a_placeholder_and_its_views_are_the_callers_memory():
    pool, mine = TensorPool(), np.arange(8, dtype="f4").reshape(2, 4)
    pool.placeholder("x", (2, 4))
    pool.view("tail", "x", 4, steps=0, offset=4)
    pool.view("last", "tail", (), steps=0, offset=3)
    pool.finalize()
    pool.allocate()
    with pytest.raises(InputError, match="not been bound"):
        pool["tail"]
    for wrong in (mine.T, mine.astype("f8"), np.asfortranarray(mine), [1]):
        with pytest.raises(InputError, match="contiguous float32 array of shape"):
            pool.bind("x", wrong)
    pool.bind("x", mine)
    pool["last"][...] = -1
    assert (mine[1, 3], pool.size_bytes, pool.minimum_bytes) == (-1, 0, 0)


def test_a_new_batch_size_resizes_twins_and_needs_a_new_plan():
    pool = TensorPool()
    pool.request("x", (2, 3), steps=[0, 1], requires_grad=True, batched=True)
    pool.request("w", (2, 3), "permanent")
    pool.view("second", "x", 3, steps=0, offset=3)
    pool.finalize()
    with pytest.raises(InputError, match="'second' does not fit"):
        pool.set_batch_size(1)
    assert pool.size_bytes == 72
    pool.set_batch_size(5)
    with pytest.raises(InputError, match="finalize"):
        pool.allocate()
    pool.finalize()
    pool.allocate()
    assert [pool[name].shape for name in ("x", "x:grad", "w")] == [(5, 3), (5, 3), (2, 3)]


def test_deallocate_keeps_the_plan(pool):
    pool.finalize(alignment=256)
    pool.allocate()
    held = pool["a"]
    for change in (pool.allocate, pool.finalize, lambda: pool.request("d", 1)):
        with pytest.raises(InputError, match="deallocate"):
            change()
    pool.deallocate()
    with pytest.raises(InputError, match="allocate"):
        pool["a"]
    pool.allocate()
    assert not np.shares_memory(held, pool["a"])
    assert pool["b"].ctypes.data % 256 == 0


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda p: p.request("a", 1), "'a': this name is taken"),
        (lambda p: p.request("", 1), "not empty"),
        (lambda p: p.request("d", (3, 0)), "at least 1"),
        (lambda p: p.request("d", 1.5), "whole numbers"),
        (lambda p: p.request("d", (), batched=True), "first dimension"),
        (lambda p: p.request("d", 1, "forwards"), "did you mean 'forward'"),
        (lambda p: p.request("d", 1, steps=[-1]), "negative"),
        (lambda p: p.request("d", 1, steps="0"), "whole numbers"),
        (lambda p: p.request("d", 1, dtype=object), "numeric"),
        (lambda p: p.request("d", 1, kind="param"), "did you mean 'parameter'"),
        (lambda p: p.view("d", "a", 7, offset=4), "does not fit"),
        (lambda p: p.view("d", "v", 1, offset=-1), "does not fit"),
        (lambda p: p.view("d", "nothing", 1), "unknown tensor"),
        (lambda p: p.bind("a", np.zeros(10, "f4")), "not a placeholder"),
        (lambda p: p.set_batch_size(0), "at least 1"),
        (lambda p: p.finalize(3, 2), "no steps"),
        (lambda p: p.finalize(alignment=2), "multiple of 4"),
        (lambda p: p.allocate("torch"), "unknown backend"),
    ],
)
def test_misuse_is_explained_and_changes_nothing(pool, misuse, cause):
    plan = pool.finalize()
    with pytest.raises(InputError, match=cause):
        misuse(pool)
    assert (pool.to_trace().digest, pool.size_bytes) == (plan.trace, plan.peak_bytes)


@pytest.mark.skipif(not why_no_gpu(), reason="there is a GPU")
def test_cupy_without_a_gpu_is_explained(pool):
    pool.finalize()
    with pytest.raises(InputError, match=r"no GPU|not installed"):
        pool.allocate("cupy")


requests = st.tuples(
    st.integers(1, 9), st.sampled_from(["u1", "f2", "f8"]), st.sets(st.integers(0, 7), min_size=1)
)


@given(st.lists(requests, min_size=1, max_size=12), st.sampled_from(STRATEGIES))
def test_a_tensor_keeps_its_values_between_its_steps(drawn, strategy):
    pool = TensorPool()
    for i, (length, dtype, steps) in enumerate(drawn):
        pool.request(str(i), length, steps=steps, dtype=dtype)
    pool.finalize(strategy=strategy)
    pool.allocate()
    for step in range(8):
        for i, (_, _, steps) in enumerate(drawn):
            if step == min(steps):
                pool[str(i)][:] = i + 1
        for i, (_, _, steps) in enumerate(drawn):
            assert pool[str(i)].flags.aligned
            assert step not in steps or (pool[str(i)] == i + 1).all()


def test_the_export_survives_a_file(pool, tmp_path):
    pool.placeholder("x", 3)
    planner.save(pool.to_trace(), tmp_path / "pool.json")
    assert planner.verify(planner.load(tmp_path / "pool.json"), pool.finalize()).live_bytes == 412


def test_the_example_trains_as_separate_arrays_do(capsys):
    runpy.run_path(ROOT / "docs/examples/train_from_pool.py", run_name="__main__")
    losses, memory = (
        line.replace(",", " ").split() for line in capsys.readouterr().out.splitlines()
    )
    assert float(losses[3]) < float(losses[1]) / 5
    assert int(memory[0]) < 0.75 * int(memory[5].rstrip(";"))
