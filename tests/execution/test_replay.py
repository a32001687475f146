import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import planner
from planner import InputError, InvalidPlanError
from planner.execution import gpu
from planner.execution.gpu import why_no_gpu
from planner.execution.replay import replaying
from tests.support import corpus, generated, plans
from tests.support.plans import edited, lay_out
from tests.support.problems import micro_batches
from tests.support.traces import GiB, op, spans, tiny, trace_of

backends = pytest.mark.parametrize("backend", ["host", pytest.param("gpu", marks=pytest.mark.gpu)])


def assert_each_catches(trace, plan, backend, **how):
    with pytest.raises(InvalidPlanError):
        planner.verify(trace, plan)
    with pytest.raises(InvalidPlanError, match="FAILED") as raised:
        planner.replay(trace, plan, backend, **how)
    return str(raised.value)


@backends
@given(trace=generated.traces(), full_size=st.booleans())
def test_a_valid_plan_passes(backend, trace, full_size):
    outcome = planner.replay(trace, lay_out(trace), backend, full_size=full_size)
    assert (outcome.backend, outcome.ok, outcome.full_size) == (backend, True, full_size)


@backends
@given(trace=generated.traces(), full_size=st.booleans(), data=st.data())
def test_one_lost_byte_is_caught(backend, trace, full_size, data):
    plan = data.draw(plans.overlapping_by_a_byte(trace, lay_out(trace, alignment=1)))
    assert "wrong bytes" in assert_each_catches(trace, plan, backend, full_size=full_size)


@given(generated.traces(), st.data())
def test_freeing_a_step_early_is_caught(trace, data):
    plan = lay_out(trace)
    for row in range(len(plan.buffer)):
        assert_each_catches(trace, edited(plan, "end", row, plan.end[row] - 1), "host")


@backends
def test_one_byte_in_40_gib(backend):
    trace = spans((20 * GiB, 0, 2), (20 * GiB, 1, 3))
    plan = lay_out(trace)
    assert planner.replay(trace, plan, backend).ok
    message = assert_each_catches(trace, edited(plan, "offset", 1, 20 * GiB - 1), backend)
    # A GPU fills both at once, so either may lose the byte.
    assert re.search("'b0' holds the wrong bytes at time 2|'b1' .* at time 3", message)


@backends
def test_damage_is_caught_anywhere_in_a_long_trace(backend):
    trace = micro_batches(3000)
    plan = lay_out(trace)
    assert planner.replay(trace, plan, backend, full_size=False).ok
    for row in range(0, len(plan.buffer), 97):
        alive = (plan.start <= plan.start[row]) & (plan.start[row] < plan.end)
        alive[row] = False
        if alive.any():
            damaged = edited(plan, "offset", row, plan.offset[alive].max())
            damaged = replace(damaged, peak_bytes=2 * plan.peak_bytes)
            assert_each_catches(trace, damaged, backend, full_size=False)


@backends
@pytest.mark.parametrize(
    ("first", "schedule"),
    [
        (op("dropout", "w", "a", recomputable=False), [0, 0, 1, 2]),
        (op("counter", "w", "a", updates=["w"]), [0, 0, 1, 2]),
        (op("reads_the_old_weight", "w", "a"), [0, 1, 0, 2]),
    ],
)
def test_a_forbidden_repeat_gives_other_bytes(backend, first, schedule):
    buffers = [{"id": "w", "size": 16}, {"id": "a", "size": 16}]
    trace = trace_of(buffers, [first, op("step", "w", updates=["w"]), op("use", "a")])
    assert "wrong bytes" in assert_each_catches(trace, lay_out(trace, schedule), backend)


def test_an_output_may_not_share_with_an_input_unless_it_overwrites_it():
    trace = trace_of([{"id": n, "size": 8} for n in "ab"], [op("f", "", "a"), op("g", "a", "b")])
    assert_each_catches(trace, edited(lay_out(trace), "offset", 1, 0), "host")


def test_a_view_does_not_move_to_a_later_copy():
    trace = tiny()
    plan = lay_out(trace, [0, 1, 2, 0, 1, 3])
    assert planner.replay(trace, plan, "host").ok
    old, new = [row for row, placed in enumerate(plan.placements) if placed.buffer == "b"]
    moved = edited(edited(plan, "end", old, 3), "end", new, 6)
    assert "'flat' is needed at step 5" in assert_each_catches(trace, moved, "host")


def test_the_host_declines_an_arena_that_it_cannot_hold():
    trace = spans((2**50, 0, 1))
    with pytest.raises(InputError, match=r"no room for an arena of 1\.00 PiB"):
        planner.replay(trace, lay_out(trace), "host", full_size=True)


@pytest.mark.skipif(why_no_gpu() is None, reason="there is a GPU")
def test_without_a_gpu():
    trace = tiny()
    assert planner.replay(trace, lay_out(trace)).backend == "host"
    with pytest.raises(InputError, match="cannot replay on the GPU"):
        planner.replay(trace, lay_out(trace), "gpu")


def test_a_driver_without_nvrtc_is_told_what_to_install(monkeypatch):
    def missing():
        raise RuntimeError("CuPy failed to load libnvrtc.so.12")

    runtime = SimpleNamespace(runtimeGetVersion=lambda: 12080)
    nvrtc = SimpleNamespace(getVersion=missing)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(runtime=runtime)))
    monkeypatch.setitem(sys.modules, "cupy_backends.cuda.libs.nvrtc", nvrtc)
    for module in (gpu, replaying):
        monkeypatch.setattr(module, "why_no_gpu", lambda: None)
    monkeypatch.setattr(replaying, "why_no_kernels", gpu.why_no_kernels.__wrapped__)
    trace, advice = tiny(), "pip install 'cupy-cuda12x[ctk]'"
    with pytest.raises(InputError, match=re.escape(advice)):
        planner.replay(trace, lay_out(trace), "gpu")
    outcome = planner.replay(trace, lay_out(trace))
    assert outcome.backend == "host"
    assert advice in str(outcome)


@pytest.mark.gpu
def test_the_gpu_compacts_only_what_does_not_fit():
    for size, full_size in [(GiB, True), (2**45, False)]:
        trace = spans((size, 0, 1))
        outcome = planner.replay(trace, lay_out(trace))
        assert (outcome.backend, outcome.full_size) == ("gpu", full_size)


@pytest.mark.gpu
@pytest.mark.parametrize("path", sorted(corpus.ROOT.glob("traces/*.json")), ids=lambda p: p.stem)
def test_recomputing_plans_of_our_traces_replay_on_the_gpu(path):
    [report] = planner.evaluate(path, ["pack", "dtr", "remat"], replay="off").traces
    for result in report.results:
        assert planner.replay(report.trace, result.plan, "gpu").ok
