"""What no recompute strategy may do, and what each must say when it misses a budget."""

import pytest

import planner
from planner.strategies.recompute.floor import memory_floor, scheduler_for
from planner.strategies.solving import make_request
from tests.support.recomputing import RECOMPUTERS, result_of
from tests.support.traces import MiB, op, trace_of
from tests.support.training import residual_training

pytestmark = pytest.mark.parametrize("strategy", RECOMPUTERS)


def sized(**sizes):
    return [{"id": name, "size": size} for name, size in sizes.items()]


def names_run(trace, result):
    return [trace.ops.names[index] for index in result.plan.schedule]


@pytest.mark.parametrize("budget_on", ["arena", "live"])
def test_one_byte_below_the_largest_operator_is_proved_impossible(strategy, budget_on):
    trace = trace_of(sized(a=MiB, b=MiB, c=MiB), [op("add", "a b", "c")])
    fits = result_of(trace, strategy, 3 * MiB, budget_on)
    assert (fits.status, fits.recomputed_ops) == ("ok", 0)
    misses = result_of(trace, strategy, 3 * MiB - 1, budget_on)
    assert misses.status in ("over-budget", "no-plan")
    assert "proved impossible: every plan holds at least 3.00 MiB" in misses.reason
    assert "operator 0 ('add')" in misses.reason


def test_a_miss_above_the_floor_is_only_not_found(strategy):
    # Whichever of `a` and `b` is made second, its operator needs room beside the first.
    trace = trace_of(
        sized(p=10, a=10, q=10, b=10, c=0),
        [
            op("p", "", "p"),
            op("a", "p", "a"),
            op("q", "", "q"),
            op("b", "q", "b"),
            op("c", "a b", "c"),
        ],
    )
    result = result_of(trace, strategy, 25)
    assert "not found, but one may exist (the floor is 20 B)" in result.reason
    assert result.status == "no-plan" or result.reason.startswith("reached 30 B")


def test_batch_norm_is_repeated_but_dropout_is_not(strategy):
    trace = trace_of(
        sized(x=1, mean=1, normed=100, dropped=50, small=1, wide=120, loss=1, grad=1),
        [
            op("norm", "x mean", "normed", updates=["mean"], repeat_skips_updates=True),
            op("dropout", "normed", "dropped", recomputable=False),
            op("shrink", "dropped", "small"),
            op("widen", "small", "wide"),
            op("loss", "wide", "loss", cost=100),
            op("backward", "loss normed dropped", "grad"),
        ],
    )
    options = ":segment_size=150" if strategy == "checkpoint" else ""
    result = result_of(trace, strategy + options, 200)
    assert result.status == "ok"
    assert [names_run(trace, result).count(name) for name in ("norm", "dropout")] == [2, 1]
    assert planner.replay(trace, result.plan, "host").ok


@pytest.mark.parametrize(
    "first",
    [
        op("make", "w", "a", updates=["w"]),
        op("make", "w", "a", recomputable=False),
        op("make", "w", "a"),
    ],
    ids=["an update", "random numbers", "a weight that has changed"],
)
def test_what_cannot_be_remade_is_held(strategy, first):
    trace = trace_of(
        sized(w=1, a=100, wide=100, small=1, out=1),
        [
            first,
            op("step", "w", updates=["w"]),
            op("widen", "w", "wide"),
            op("shrink", "wide", "small"),
            op("use", "a small", "out"),
        ],
    )
    result = result_of(trace, strategy, 150)
    assert "proved impossible" in result.reason
    assert result.plan is None or names_run(trace, result).count("make") == 1


def test_without_a_budget_it_aims_halfway(strategy):
    trace = residual_training(30)
    least = scheduler_for(make_request(trace)).least_reached()
    assert memory_floor(make_request(trace)).bytes <= least < trace.live_bytes / 3
    result = result_of(trace, strategy, budget_on="arena")
    assert result.target_bytes == (least + trace.lower_bound_bytes()) // 2
    assert result.peak_bytes <= result.target_bytes


@pytest.mark.parametrize("alignment", [1, 4096])
def test_the_packed_arena_fits(strategy, alignment):
    trace = residual_training(40)
    budget = trace.lower_bound_bytes(alignment) * 6 // 10
    plan = planner.solve(trace, strategy, budget, alignment=alignment)
    assert planner.verify(trace, plan).peak_bytes <= budget
