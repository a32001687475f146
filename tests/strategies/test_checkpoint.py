from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from tests.support import plain_recompute
from tests.support.recomputing import chain_training, result_of
from tests.support.traces import op, trace_of
from tests.support.training import residual_training


@given(st.integers(1, 40), st.integers(0, 1000), st.integers(10, 110))
def test_it_follows_the_rule_exactly(layers, seed, share):
    trace = residual_training(layers, seed)
    budget = trace.live_bytes * share // 100
    schedule = result_of(trace, "checkpoint", budget).plan.schedule
    assert schedule.tolist() == plain_recompute.checkpoint(trace, budget)


def test_a_chain_reaches_the_square_root_for_one_more_forward_pass():
    trace, layers = chain_training(10_000), 10_000
    result = result_of(trace, "checkpoint", int(2 * trace.live_bytes / layers**0.5))
    assert result.status == "ok"
    assert result.recomputed_ops < layers


def test_a_loose_budget_reruns_only_the_leading_segments():
    assert result_of(chain_training(1000), "checkpoint", "90%").recompute_overhead < 0.06


def test_each_step_of_a_longer_recording_is_checkpointed():
    buffers, ops = [{"id": "w", "size": 1}], []
    for step in "abc":
        forward, backward = ([f"{step}{kind}{i}" for i in range(50)] for kind in "fb")
        buffers += [{"id": name, "size": 100} for name in forward + backward]
        ops += [op("forward", *pair) for pair in pairwise(["w", *forward])]
        for saved, (last, made) in zip(forward[::-1], pairwise(["w", *backward]), strict=True):
            ops.append(op("backward", f"{saved} {last}", made))
    result = result_of(trace_of(buffers, ops), "checkpoint", "40%")
    assert result.status == "ok"
    assert result.recomputed_ops < 150


def test_the_segment_size_can_be_fixed():
    trace = chain_training(1000)
    result = result_of(trace, f"checkpoint:segment_size={trace.live_bytes // 3}", "10%")
    assert result.status == "over-budget"
    assert 0.25 < result.live_bytes / trace.live_bytes < 0.35
