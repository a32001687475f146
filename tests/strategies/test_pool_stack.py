import pytest
from hypothesis import given
from hypothesis import strategies as st

import planner
from tests.support.plain_pool_stack import plain_pool_stack
from tests.support.traces import GiB, spans, trace_of


@pytest.mark.parametrize(
    ("rows", "offsets", "peak"),
    [
        ([(4, 0, 2), (2, 1, 4), (3, 2, 4)], [0, 4, 6], 9),
        ([(4, 0, 2), (2, 1, 4), (4, 2, 4)], [0, 4, 0], 6),
        ([(2, 0, 1), (4, 0, 3), (4, 1, 3)], [0, 2, 6], 10),
        ([(4, 0, 1), (4, 0, 1), (1, 0, 3), (4, 1, 2)], [0, 4, 8, 4], 9),
        ([(3 * GiB, 0, 1)] * 3, [0, 3 * GiB, 6 * GiB], 9 * GiB),
    ],
)
def test_worked_examples(rows, offsets, peak):
    plan = planner.solve(spans(*rows), "pool-stack")
    assert (plan.offset.tolist(), plan.peak_bytes) == (offsets, peak)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-9, 20), st.integers(1, 9)), max_size=200))
def test_it_follows_the_plain_rule(drawn):
    rows = [(size, start, start + length) for size, start, length in drawn]
    assert planner.solve(spans(*rows), "pool-stack").offset.tolist() == plain_pool_stack(rows)


def test_it_declines_a_fixed_offset():
    trace = trace_of([{"id": "a", "size": 4, "start": 0, "end": 1, "offset": 8}])
    with pytest.raises(planner.NotApplicableError, match="fixed offsets"):
        planner.solve(trace, "pool-stack")
