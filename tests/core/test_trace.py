import pickle

import pytest
from hypothesis import given

import planner
from planner import InputError
from tests.support import generated
from tests.support.traces import TINY, op, spans, tiny, trace_of

X, Y = {"id": "x", "size": 8}, {"id": "y", "size": 8}
F = op("f", "x", "y")
SPAN = {"start": 0, "end": 1}


@pytest.mark.parametrize(
    ("buffers", "ops", "message"),
    [
        ([{**X, **SPAN, "size": -1}], [], "buffers[0] ('x'): size -1 is negative"),
        ([{**X, **SPAN, "size": 2**64}], [], "overflows 64 bits"),
        ([{**X, **SPAN, "size": 2**62}], [], "above the limit"),
        ([{"id": str(i), "size": 2**60, **SPAN} for i in range(9)], [], "sum of sizes overflows"),
        ([{**X, **SPAN, "offset": -1}], [], "offset -1 is negative"),
        ([{**X, **SPAN, "offset": 3, "alignment": 2}], [], "not a multiple of its alignment"),
        ([{**X, **SPAN, "alignment": 0}], [], "alignment must be from 1"),
        ([{**X, **SPAN, "kind": "paramter"}], [], "did you mean 'parameter'?"),
        ([{**X, "start": 2, "end": 2}], [], "lifetime [2, 2) is empty"),
        ([{**X, "start": 0, "end": 2**63 - 1}], [], "end is beyond"),
        ([X], [], "needs a start and an end"),
        ([{"id": "x", **SPAN}], [], "needs a size, or view_of"),
        ([X, X], [F], "unknown id 'y'"),
        ([X, Y, X], [F], "buffers[2] ('x'): this id is repeated"),
        ([X, {"id": "y", "view_of": "z"}], [F], "view_of names the unknown id 'z'"),
        ([{"id": "x", "view_of": "y"}, {"id": "y", "view_of": "x"}], [F], "is a circle"),
        ([X, {**Y, "view_of": "x"}], [F], "did you mean view_size?"),
        ([X, {"id": "y", "view_of": "x", "view_offset": 4, "view_size": 5}], [F], "does not fit"),
        ([X, Y], [op("g", "y"), F], "ops[0] ('g'): it reads 'y' before it is written"),
        ([X, Y, {"id": "v", "view_of": "y"}], [op("g", "v"), F], "reads 'v' before it is written"),
        ([X, Y, {"id": "v", "view_of": "y"}], [op("g", "", "v"), F], "before its storage"),
        ([X, Y], [F, F], "'y' is written more than once"),
        ([X, {**Y, "end": 1}], [F, op("g", "y")], "ops[1] ('g'): it uses 'y' after its end, 1"),
        ([{**X, "start": 1}, Y], [F, op("g")], "it uses 'x' before its start, 1"),
        ([{**X, "start": 5}, Y], [F], "start is an operator's index"),
        ([X, {**Y, "external": True}], [F], "an output cannot be external"),
        ([X, Y], [F, op("g", "y", updates=["y"])], "'y', which is not a source"),
        ([X, Y], [F, op("g", "y", updates=["x"])], "not among its inputs"),
        ([X, {**Y, "size": 9, "overwrites": "x"}], [F], "has another size"),
        ([X, {**Y, "overwrites": "x"}], [op("f", "", "y")], "its operator does not read"),
        ([X, Y], [op("f", "x", "y", cost=-1)], "cost -1 is negative"),
    ],
)
def test_a_broken_trace_names_the_place_and_cause(buffers, ops, message):
    with pytest.raises(InputError) as raised:
        trace_of(buffers, ops)
    assert message in str(raised.value)


def test_live_bytes_follow_recorded_frees_and_the_bound_does_not():
    buffers = [{"id": "a", "size": 100, "end": 3}, {"id": "b", "size": 1}, {"id": "c", "size": 50}]
    trace = trace_of(buffers, [op("f", "", "a"), op("g", "a", "b"), op("h", "b", "c")])
    assert (trace.live_bytes, trace.lower_bound_bytes(), trace.lower_bound_bytes(64)) == (
        151,
        101,
        192,
    )


def test_a_view_extends_its_storage():
    buffers = [
        {"id": "a", "size": 4, "start": 0, "end": 1},
        {"id": "v", "view_of": "a", "start": 2, "end": 3},
        {"id": "b", "size": 2, "start": 1, "end": 2},
    ]
    assert trace_of(buffers).live_bytes == 6


def test_the_digest_covers_planning_fields_only():
    described = [{**buffer, "kind": "activation", "meta": 1} for buffer in TINY["buffers"]]
    assert trace_of(described, TINY["ops"], name="other").digest == tiny().digest
    dearer = [{**each, "cost": 1} for each in TINY["ops"]]
    assert trace_of(TINY["buffers"], dearer).digest != tiny().digest


def test_columns_are_read_only():
    with pytest.raises(ValueError, match="read-only"):
        spans((1, 0, 1)).buffers.size[0] = 2


def test_an_empty_trace_needs_nothing():
    [report] = planner.evaluate(trace_of([])).traces
    assert {result.peak_bytes for result in report.results} == {0}
    assert report.replay.ok


@given(generated.traces())
def test_a_trace_survives_pickling(trace):
    assert planner.solve(pickle.loads(pickle.dumps(trace)), "first-fit").trace == trace.digest


def test_an_empty_kept_buffer_is_not_taken_for_overwritten():
    buffers = [{"id": "a", "size": 0, "keep": True}, {"id": "b", "size": 0, "overwrites": "a"}]
    assert planner.solve(trace_of(buffers, [op("f", "", "a"), op("g", "a", "b")])).peak_bytes == 0


def test_fields_that_only_late_rows_set_and_very_wide_times():
    starts = [(-1) ** i * (i * 2**51 + i % 7) for i in range(1500)]
    buffers = [{"id": str(at), "size": 1, "start": at, "end": at + 1} for at in starts]
    buffers[-1] |= {"size": 9, "kind": "input"}
    trace = trace_of(buffers)
    assert trace.buffers.kind.tolist() == [0] * 1499 + [1]
    assert planner.solve(trace, "first-fit").peak_bytes == trace.live_bytes == 9
