import time

import pytest

import planner
from planner.strategies.registry import choose
from planner.strategies.solving import attempt, make_request
from tests.support import corpus, plain_recompute, yardstick
from tests.support.layered import layered_graph
from tests.support.processes import measured_python
from tests.support.recomputing import budgets_of
from tests.support.training import residual_training, training_with_weights

LOGS = corpus.files("dtr")


def planning(trace, strategy, budget, budget_on="live"):
    request, choice = make_request(trace, budget, budget_on=budget_on), choose(strategy)
    _ = trace.digest
    return lambda: choice.strategy.run(request, choice.options).plan


@pytest.mark.parametrize(
    ("strategy", "rule"),
    [("dtr-online", plain_recompute.dtr_online), ("checkpoint", plain_recompute.checkpoint)],
)
def test_against_plain_python(gates, strategy, rule):
    trace = residual_training(gates.size(2500, 50))
    budget = trace.live_bytes // 2
    plan, ours = gates.ours(planning(trace, strategy, budget))
    schedule, plain = gates.other(lambda: rule(trace, budget), rounds=5)
    assert plan.schedule.tolist() == schedule
    gates.at_least(f"{strategy}, speed-up over plain Python on 10,000 operators", plain / ours, 30)


def test_dtr_online_against_simrd(gates):
    corpus.path("expected.json")
    runs = [
        (
            make_request(corpus.load(name), budget["budget_bytes"], budget_on="live"),
            choose(f"dtr-online:heuristic={heuristic}"),
            recorded["cpu_s"],
        )
        for name in gates.size(LOGS, LOGS[1:2])
        for budget in budgets_of(name)
        for heuristic, recorded in budget["simrd"].items()
    ]

    def cpu_seconds():
        began = time.process_time()
        for request, choice, _ in runs:
            attempt(request, choice)
        return time.process_time() - began

    ours, _ = gates.ours(cpu_seconds, rounds=1)
    simrd = sum(seconds for *_, seconds in runs)
    gates.show(
        f"dtr-online, {len(runs)} runs packed and verified: {ours:.2f} s, simrd {simrd:.0f} s"
    )
    gates.at_least("dtr-online, speed-up over simrd's recorded time", simrd / ours, 100)


def test_remat_on_the_logs(gates):
    corpus.path("expected.json")
    strategy, seconds = gates.size("remat", "remat:effort=0.01"), {}

    def plan_all():
        for name in LOGS:
            for share, budget_on in [("50%", "live"), ("30%", "arena"), ("10%", "arena")]:
                plan_it = planning(corpus.load(name), strategy, share, budget_on)
                began = time.process_time()
                plan_it()
                seconds[name, share] = time.process_time() - began

    gates.ours(plan_all, rounds=1)
    (name, share), most = max(seconds.items(), key=lambda item: item[1])
    average = sum(seconds.values()) / len(seconds)
    gates.show(
        f"remat on the DTR logs: {average:.2f} s a plan, at most {most:.2f} s ({name}, {share})"
    )
    scale = yardstick.slowness()
    gates.at_most(
        "remat, the mean plan, in seconds of the documented machine", average / scale, 1.5
    )
    gates.at_most(
        "remat, the slowest plan, in seconds of the documented machine", most / scale, 3.5
    )


LARGE = """
import sys, time
import planner
from tests.support.training import residual_training

trace = residual_training(int(sys.argv[1]))
began = time.process_time()
plan = planner.solve(trace, sys.argv[2], sys.argv[3])
print(time.process_time() - began)
"""


def test_remat_on_50_000_operators(gates):
    def seconds_and_mebibytes(layers, budget):
        strategy = gates.size("remat", "remat:effort=0.01")
        [seconds], memory = measured_python("-c", LARGE, layers, strategy, budget)
        return float(seconds), memory / 2**20

    # Both budgets are so tight that the search uses all of its work.
    large = gates.size((12_500, "2%"), (500, "30%"))
    (seconds, memory), _ = gates.ours(lambda: seconds_and_mebibytes(*large), rounds=1)
    small_seconds, _ = seconds_and_mebibytes(*gates.size((1250, "5%"), (50, "30%")))
    gates.show(f"remat, 50,000 operators in 2% of their peak: {seconds:.1f} s, {memory:.0f} MiB")
    gates.at_most("remat, growth from 5,000 operators to 50,000", seconds / small_seconds, 15)
    assert memory < 1024


JOINT_CASES = {
    "a layered graph of 1,000": lambda: (layered_graph(1000), "80%", None),
    "10,000 operators": lambda: (residual_training(2500), "30%", None),
    "10,000 operators with a link": lambda: (residual_training(2500), "30%", "5GB/s"),
    "100,000 operators": lambda: (residual_training(25_000), "30%", None),
    "100,000 operators with a link": lambda: (residual_training(25_000), "30%", "5GB/s"),
    "10,000 operators with weights": lambda: (training_with_weights(2000), "10%", "5GB/s"),
    "100,000 operators with weights": lambda: (training_with_weights(20_000), "10%", "5GB/s"),
    "T5": lambda: (planner.load(corpus.ROOT / "traces/t5-train.json"), "40%", None),
    "T5 with a link": lambda: (planner.load(corpus.ROOT / "traces/t5-train.json"), "40%", "25GB/s"),
}


@pytest.mark.parametrize("case", JOINT_CASES)
def test_joint_takes_at_most_three_times_as_long_as_remat_or_five_seconds(gates, case):
    trace, budget, link = gates.size(JOINT_CASES[case], lambda: (layered_graph(30), "80%", None))()

    def seconds(strategy):  # with a request of its own, so that nothing is reused
        request = make_request(trace, budget, link=link)
        return yardstick.cpu_seconds(lambda: attempt(request, choose(strategy)))

    joint, _ = gates.ours(lambda: seconds("joint"), rounds=1)
    remat = seconds("remat")
    gates.show(f"{case}: joint {joint:.1f} s, remat {remat:.1f} s")
    allowed = max(3 * remat, 5 * yardstick.slowness())
    gates.at_most(f"{case}, joint's time over what it is allowed", joint / allowed, 1)
