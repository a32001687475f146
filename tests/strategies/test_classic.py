import pytest
from hypothesis import given
from hypothesis import strategies as st

import planner
from tests.support import corpus, plain_rules
from tests.support.traces import op, spans, trace_of

RULES = {
    "naive": plain_rules.naive,
    "sharing": plain_rules.sharing,
    "first-fit": plain_rules.first_fit,
}
rows = st.tuples(st.integers(0, 12), st.integers(0, 30), st.integers(1, 10))


@pytest.mark.parametrize("name", RULES)
@given(st.lists(rows, max_size=80))
def test_offsets_follow_the_rule_exactly(name, drawn):
    trace = spans(*((size, start, start + length) for size, start, length in drawn))
    assert planner.solve(trace, name).offset.tolist() == RULES[name](plain_rules.rows_of(trace))


@pytest.mark.parametrize(
    ("name", "requests", "offsets", "peak"),
    [
        ("sharing", [(4, 0, 2), (2, 1, 3), (3, 2, 4), (5, 3, 5)], [0, 4, 0, 4], 9),
        ("naive", [(4, 0, 2), (2, 1, 4), (3, 2, 4)], [0, 4, 6], 9),
        ("first-fit", [(4, 0, 2), (2, 1, 4), (3, 2, 4)], [0, 4, 0], 6),
        ("first-fit", [(2, 0, 1), (4, 0, 3), (4, 1, 3)], [0, 2, 6], 10),
        ("sharing:min_size=5", [(4, 0, 1), (5, 1, 2), (5, 2, 3)], [5, 0, 0], 9),
    ],
)
def test_worked_examples(name, requests, offsets, peak):
    plan = planner.solve(spans(*requests), name)
    assert (plan.offset.tolist(), plan.peak_bytes) == (offsets, peak)


def test_sharing_leaves_results_unshared():
    buffers = [{"id": "a", "size": 8}, {"id": "b", "size": 8}, {"id": "c", "size": 8, "keep": True}]
    trace = trace_of(buffers, [op("f", "", "a"), op("g", "a", "b"), op("h", "b", "c")])
    assert planner.solve(trace, "sharing").peak_bytes == 24
    assert planner.solve(trace, "first-fit").peak_bytes == 16


@pytest.mark.parametrize("name", RULES)
def test_a_fixed_offset_is_declined(name):
    trace = trace_of([{"id": "a", "size": 1, "start": 0, "end": 1, "offset": 64}])
    with pytest.raises(planner.NotApplicableError, match="fixed offsets"):
        planner.solve(trace, name)


@pytest.mark.parametrize("name", corpus.files("lifetimes"))
def test_published_problems(name):
    trace, expected = corpus.load(name), corpus.EXPECTED[name]
    assert (len(trace.buffers), trace.live_bytes) == (expected["buffers"], expected["live_bytes"])
    assert {rule: planner.solve(trace, rule).peak_bytes for rule in RULES} == expected["peak_bytes"]
