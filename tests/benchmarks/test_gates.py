"""The gates that CI enforces, so that a tenfold slowdown cannot land. They need no corpus.

Each is counted work, or CPU time with a wide margin, scaled by the speed of the machine.
"""

import signal
import time
from functools import cache

import pytest

import planner
from planner.strategies.recompute.bound import recompute_bound
from planner.strategies.recompute.joint import JointOptions, joint_scheduler
from planner.strategies.registry import choose, strategies
from planner.strategies.solving import attempt, make_request
from tests.support import extremes, problems
from tests.support.layered import layered_graph
from tests.support.training import residual_training, training_with_weights
from tests.support.yardstick import cpu_seconds, slowness

pytestmark = pytest.mark.gate

MARGIN = 4  # times the usual time: far above noise, and well below tenfold


@cache
def made(shape, size):
    trace = shape(size)
    _ = trace.digest
    return trace


def planning(strategy, shape, size, budget=None, **options):
    def prepare(folder):
        trace, choice = made(shape, size), choose(strategy)
        return lambda: choice.strategy.run(make_request(trace, budget, **options), choice.options)

    return prepare


def checking(check, *arguments):
    def prepare(folder):
        trace = made(problems.deep_step, 100_000)
        plan = planner.solve(trace, "first-fit")
        return lambda: check(trace, plan, *arguments)

    return prepare


def loading(folder):
    planner.save(made(problems.deep_step, 100_000), folder / "trace.json")
    return lambda: planner.load(folder / "trace.json")


def bounding(folder):
    return lambda: recompute_bound(make_request(made(residual_training, 2500), "30%"))


# What is timed, and its usual milliseconds on the documented machine.
WORK = {
    "loading": (loading, 95),
    "verifying": (checking(planner.verify), 13),
    "replay": (checking(planner.replay, "host"), 40),
    "sharing": (planning("sharing", problems.deep_step, 100_000), 25),
    "first-fit": (planning("first-fit", problems.deep_step, 100_000), 33),
    "greedy-size": (planning("greedy-size", problems.deep_step, 100_000), 250),
    "pack": (planning("pack", problems.deep_step, 100_000), 75),
    "pack's search": (planning("pack:effort=0.2", problems.jigsaw, 1500), 100),
    "checkpoint": (planning("checkpoint", residual_training, 2500, "30%"), 25),
    "dtr": (planning("dtr", residual_training, 2500, "30%"), 40),
    "dtr-online": (planning("dtr-online", residual_training, 2500, "30%"), 200),
    "remat": (planning("remat:effort=0.2", residual_training, 100, "15%"), 220),
    "joint, reordering": (
        planning("joint:effort=0.1", layered_graph, 250, "70%", budget_on="live"),
        300,
    ),
    "joint, offloading": (
        planning("joint:effort=0.1", residual_training, 250, "20%", link="2GB/s"),
        280,
    ),
    "joint, streaming": (
        planning("joint:effort=0.1", training_with_weights, 250, "10%", link="2GB/s"),
        370,
    ),
    "the bound": (bounding, 110),
}


@pytest.mark.parametrize("name", WORK)
def test_it_takes_about_its_usual_time(name, tmp_path, record_property):
    prepare, usual = WORK[name]
    milliseconds = 1000 * cpu_seconds(prepare(tmp_path), rounds=2) / slowness()
    record_property("figure", f"{name}: {milliseconds:.0f} ms (usually {usual})")
    assert milliseconds <= MARGIN * usual


def test_joint_counts_little_work_where_reordering_gains_nothing():
    """The main job's time depends on this: a chain has only one order."""
    request = make_request(residual_training(500), "30%", budget_on="live")
    start = planner.solve(request.trace, "remat:effort=0.2", request.budget, budget_on="live")
    scheduler = joint_scheduler(request, JointOptions())
    scheduler.search(request.budget, start.schedule, 1, 0, 0)
    assert 0 < scheduler.work() < 1e8


SEARCHES = ["checkpoint", "dtr", "dtr-online", "remat:effort=1e6", "joint:effort=1e6"]
STOPPED = [(name, shape, 20_000) for name in SEARCHES for shape in extremes.SHAPES]
STOPPED += [
    ("pack:effort=1e6", problems.jigsaw, 1500),
    ("greedy-size", extremes.unequal_spans, 60_000),
]


def case_name(value):
    return getattr(value, "__name__", value)


def test_every_strategy_that_can_take_long_is_in_those_cases():
    one_pass = {"naive", "sharing", "first-fit", "pool-stack"}
    ours = {n for n, s in strategies().items() if s.built_in and s.role != "allocator"}
    assert ours - one_pass == {name.partition(":")[0] for name, _, _ in STOPPED}


def budget_for(trace):
    return "55%" if trace.ops else None


@pytest.mark.parametrize(("strategy", "shape", "size"), STOPPED, ids=case_name)
def test_it_stops_at_the_time_limit(strategy, shape, size):
    trace = made(shape, size)
    request = make_request(trace, budget_for(trace), time_limit=0.1, link="100GB/s")
    assert cpu_seconds(lambda: attempt(request, choose(strategy))) < 1.5 * slowness()


@pytest.mark.parametrize(("strategy", "shape", "size"), STOPPED, ids=case_name)
def test_it_stops_at_ctrl_c(strategy, shape, size):
    """The signal comes after some CPU time, so a busy machine changes nothing."""
    trace, delay = made(shape, size), 0.15
    request = make_request(trace, budget_for(trace), link="100GB/s")
    previous = signal.signal(signal.SIGPROF, signal.default_int_handler)
    began = time.process_time()
    try:
        signal.setitimer(signal.ITIMER_PROF, delay)
        attempt(request, choose(strategy))
        signal.setitimer(signal.ITIMER_PROF, 0)
    except KeyboardInterrupt:
        pass
    finally:
        signal.signal(signal.SIGPROF, previous)
    assert time.process_time() - began < delay + slowness()
