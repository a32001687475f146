import pytest

import planner
from planner.core.records import buffer_records, op_records
from planner.passes import derive_backward
from tests.support.traces import op, tiny, trace_of

X = {"id": "x", "size": 8, "kind": "input"}
W = {"id": "w", "size": 1000, "kind": "parameter", "requires_grad": True}


def derived(sizes, *ops, sources=(X, W), **options):
    """The new buffers by id, and the new operators."""
    buffers = [*sources, *({"id": name, "size": size} for name, size in sizes.items())]
    trace = derive_backward(trace_of(buffers, list(ops)), **options)
    planner.solve(trace)
    new = {buffer.id: buffer for buffer in buffer_records(trace.buffers)[len(buffers) :]}
    return new, op_records(trace.ops, trace.buffers.ids)[len(ops) :]


def test_the_first_gradient_is_adopted_and_backward_reads_what_was_saved():
    buffers, ops = derived(
        {"a": 64, "loss": 4}, op("linear", "x w", "a", saves=["x"]), op("f", "a", "loss")
    )
    assert [(o.name, o.inputs, o.outputs) for o in ops] == [
        ("loss_backward", ["loss"], ["loss.grad"]),
        ("f_backward", ["loss.grad"], ["a.grad"]),
        ("linear_backward", ["a.grad", "x"], ["w.grad"]),
    ]
    assert [(b.size, b.kind, b.keep) for b in buffers.values()] == [
        (4, "gradient", False),
        (64, "gradient", False),
        (1000, "parameter-gradient", True),
    ]


def test_repeated_calls_share_one_accumulation_buffer():
    calls = [op("cell", f"{'x' if i == 0 else f'h{i - 1}'} w", f"h{i}") for i in range(4)]
    buffers, ops = derived({f"h{i}": 16 for i in range(4)}, *calls)
    sums = [buffers[o.outputs[0]] for o in ops if o.name == "accumulate"]
    assert [total.overwrites for total in sums] == [None, sums[0].id, sums[1].id]
    assert [name for name, buffer in buffers.items() if buffer.keep] == [sums[2].id]


def test_an_unused_output_gets_a_free_zero_gradient_and_an_unused_call_no_step():
    buffers, ops = derived(
        {"a": 64, "spare": 4096, "log": 4, "loss": 4},
        op("two", "w", "a spare"),
        op("f", "a", "loss"),
        op("monitor", "a", "log"),
        loss="loss",
    )
    assert [o.name for o in ops] == ["loss_backward", "f_backward", "two_backward"]
    assert ("spare.grad" in ops[-1].inputs, buffers["spare.grad"].size) == (True, 0)


def test_sums_and_joins_pass_their_gradient_on_without_a_copy():
    buffers, _ = derived(
        {"a": 64, "b": 64, "c": 32, "sum": 64, "both": 96, "loss": 4},
        *(op("f", "w", name) for name in "abc"),
        op("add", "a b", "sum"),
        op("cat", "sum c", "both"),
        op("g", "both", "loss"),
    )
    assert [b.size for b in buffers.values() if b.kind == "gradient"] == [4, 96]
    assert (buffers["c.grad"].view_offset, buffers["c.grad"].view_size) == (64, 32)


def test_an_input_that_asks_for_a_gradient_keeps_it():
    buffers, _ = derived({"y": 4}, op("f", "x w", "y"), sources=[X | {"requires_grad": True}, W])
    assert (buffers["x.grad"].kind, buffers["x.grad"].keep) == ("gradient", True)


def test_assumptions_are_noted():
    buffers = [{"id": "w", "size": 8, "kind": "parameter"}, {"id": "y", "size": 4}]
    notes = derive_backward(trace_of(buffers, [op("f", "w", "y")])).notes
    assert ["requires_grad" in notes[0], "saves" in notes[1]] == [True, True]


def test_refusals():
    forward = trace_of([X, W, {"id": "y", "size": 4}], [op("f", "x w", "y")])
    for trace, loss, cause in [
        (tiny(), None, "no output depends on a parameter"),
        (forward, "x", "'x' is not an output"),
        (forward, "z", "no buffer 'z'"),
        (derive_backward(forward), None, "has a backward pass already"),
    ]:
        with pytest.raises(planner.InputError, match=cause):
            derive_backward(trace, loss)


@pytest.mark.parametrize("batch", [4, 512])
@pytest.mark.parametrize("name", ["mlp", "resnet", "rnn", "gpt"])
def test_the_peak_is_near_that_of_a_recorded_training_step(record, name, batch):
    derived, real = derive_backward(record(name, batch, "forward")), record(name, batch)
    print(f"{name} at {batch}: {derived.live_bytes / real.live_bytes - 1:+.2%}")
    assert derived.live_bytes == pytest.approx(real.live_bytes, rel=0.1)
    kept = [trace.buffers.size[trace.buffers.keep != 0].sum() for trace in (derived, real)]
    assert kept[0] == kept[1]
