"""Each compiled rule beside the same rule in plain Python, with the same answer."""

import pytest

from planner._native import classic
from planner.core.lifetimes import Lifetimes
from planner.strategies.recompute.dtr import DtrOptions, evict
from planner.strategies.solving import make_request
from tests.support import plain_rules
from tests.support.problems import deep_step
from tests.support.training import residual_training


@pytest.mark.parametrize("rule", ["naive", "sharing", "first_fit"])
def test_placement_against_python(gates, rule):
    trace = deep_step(gates.size(10_000, 200))
    blocks, rows = Lifetimes(trace, 1).blocks, plain_rules.rows_of(trace)
    offsets, ours = gates.ours(lambda: getattr(classic, rule)(blocks), rounds=50)
    expected, plain = gates.other(lambda: getattr(plain_rules, rule)(rows), rounds=2)
    assert offsets.tolist() == expected
    gates.at_least(f"{rule} ({ours * 1e3:.3f} ms), times faster than Python", plain / ours, 30)


def test_dtr_against_python(gates):
    trace = residual_training(gates.size(2500, 20))
    request, threshold = make_request(trace), trace.live_bytes * 9 // 10
    options = DtrOptions(evictee_minimum_size=0)
    schedule, ours = gates.ours(lambda: evict(request, options, threshold))
    expected, plain = gates.other(lambda: plain_rules.dtr(trace, threshold))
    assert schedule.tolist() == expected
    gates.at_least(f"dtr ({ours * 1e3:.1f} ms), times faster than Python", plain / ours, 30)
