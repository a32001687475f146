"""Ten times the buffers may take at most fifteen times as long."""

from functools import cache
from timeit import timeit

import pytest

import planner
from planner.strategies.registry import choose
from planner.strategies.solving import make_request
from tests.support.plain_rules import rows_of
from tests.support.problems import deep_step, micro_batches

shapes = pytest.mark.parametrize("shape", [deep_step, micro_batches], ids=lambda f: f.__name__)


@cache
def problem(shape, buffers):
    trace = shape(buffers)
    return trace, planner.solve(trace, "first-fit")


def gate_growth(gates, what, shape, prepare):
    """`prepare(trace, plan)` returns the work to be timed."""
    small, large = (prepare(*problem(shape, gates.size(n, n // 1000))) for n in (10**5, 10**6))
    # Ten runs count as one, or the best of the short timings would dodge more noise than the long.
    few = gates.other(lambda: timeit(small, "gc.enable()", number=10), rounds=3)[1] / 10
    result, many = gates.ours(large, rounds=3)
    gates.at_most(f"{what}, {shape.__name__} (a million in {many:.2f} s), growth", many / few, 15)
    return result


@pytest.mark.parametrize("form", ["json", "csv"])
def test_loading(gates, tmp_path, form):
    def prepare(trace, plan):
        path = tmp_path / f"{len(trace.buffers)}.{form}"
        if form == "json":
            planner.save(trace, path)
        else:
            rows = (f"b{i},{a},{b},{size}\n" for i, (size, a, b) in enumerate(rows_of(trace)))
            path.write_text("id,lower,upper,size\n" + "".join(rows))
        return lambda: planner.load(path)

    loaded = gate_growth(gates, f"loading {form}", deep_step, prepare)
    assert loaded.digest == problem(deep_step, len(loaded.buffers))[0].digest


@shapes
@pytest.mark.parametrize("name", ["naive", "sharing", "first-fit"])
def test_placing(gates, shape, name):
    choice = choose(name)

    def prepare(trace, plan):
        return lambda: choice.strategy.run(make_request(trace), choice.options)

    assert gate_growth(gates, name, shape, prepare).plan.peak_bytes > 0


@shapes
def test_verifying(gates, shape):
    figures = gate_growth(gates, "verifying", shape, lambda *both: lambda: planner.verify(*both))
    assert figures.live_bytes > 0


@shapes
def test_replaying(gates, shape):
    assert gate_growth(
        gates, "replay", shape, lambda *both: lambda: planner.replay(*both, "host")
    ).ok
