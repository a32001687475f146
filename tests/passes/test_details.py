"""After a pass, what a trace says of shapes, arguments and origins is still true, or is gone."""

import pytest

import planner
from planner.passes import apply_passes, derive_backward, in_place
from planner.passes.editing import Draft, arguments_of
from planner.passes.layouts import span_bytes
from tests.support.traces import op, trace_of

torch = pytest.importorskip("torch")


def taped(run):
    with planner.Tape() as tape:
        tape.result = run()
    return tape.trace


def works_in_place(trace):
    return bool((in_place(trace).buffers.overwrites >= 0).any())


@pytest.mark.parametrize(
    ("compute", "may"),
    [
        (lambda x: x.flip(0) * x, True),
        (lambda x: x.flip(0).T.sin(), True),  # the result is transposed as well
        (lambda x: x.flip(0).view(1, 8, 8) * x, True),
        (lambda x: x.flip(0).T.contiguous(), False),
        (lambda x: x * x.flip(0).T, False),
        (lambda x: x.flip(0).view(1, 64) > x.view(1, 64).expand(4, 64), False),
        (lambda x: x.flip(0).view(1, 4, 4, 4).clone(memory_format=torch.channels_last), False),
    ],
)
def test_in_place_needs_each_element_to_stay_where_it_is(compute, may):
    x = torch.randn(8, 8)
    assert works_in_place(taped(lambda: compute(x))) == may


@pytest.mark.parametrize(
    ("view", "other", "may"), [("view", 64, True), ("t", 64, False), ("view", 256, False)]
)
def test_without_shapes_a_transpose_or_a_larger_operand_rules_it_out(view, other, may):
    sizes = {"x": other, "a": 64, "b": 64}
    buffers = [{"id": name, "size": size} for name, size in sizes.items()]
    ops = [op("make", "x", "a"), op(view, "a", "v"), op("gt", "v x", "b", elementwise=True)]
    assert works_in_place(trace_of([*buffers, {"id": "v", "view_of": "a"}], ops)) == may


def network():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 6, 3), torch.nn.Dropout(), torch.nn.Conv2d(6, 4, 3)
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.LayerNorm(36))


def training(batch):
    model, x = network(), torch.randn(batch, 3, 7, 7)
    return taped(lambda: model(x).permute(1, 0).reshape(-1).sum().backward())


def test_another_batch_size_gets_its_own_shapes_and_arguments():
    scaled = planner.BatchModel({2: training(2), 5: training(5)}).at(16)
    recorded = training(16)
    tensors = [row for row, dtype in recorded.buffers.dtype.items() if dtype == "float32"]
    assert all(scaled.buffers.shape[row] == recorded.buffers.shape[row] for row in tensors)
    assert scaled.buffers.strides == recorded.buffers.strides
    assert scaled.ops.arguments == recorded.ops.arguments


@pytest.mark.parametrize("name", ["drop-parameter-gradients", "share-scratch", "forward-only"])
def test_arguments_stay_only_where_the_call_is_unchanged(name):
    def calls(trace):
        draft = Draft(trace)
        return [
            (
                op.name,
                arguments_of(op),
                [o for o in op.outputs if draft.buffers[o].kind != "workspace"],
            )
            for op in draft.ops
            if op.arguments
        ]

    trace = training(2)
    before, after = calls(trace), calls(apply_passes(trace, [name]))
    assert after and all(call in before for call in after)


def test_a_derived_backward_pass_has_origins_and_shapes():
    model, x = network(), torch.randn(2, 3, 7, 7)
    forward = taped(lambda: model(x).sum())
    draft = Draft(derive_backward(forward))
    added = draft.ops[len(forward.ops) :]
    assert {(op.phase, op.random, op.arguments) for op in added} == {("backward", False, None)}
    assert {op.module for op in added if op.name == "convolution_backward"} == {"0", "2"}
    gradients = [b for b in draft.buffers.values() if b.kind == "parameter-gradient"]
    assert sorted(b.shape for b in gradients) == sorted(tuple(p.shape) for p in model.parameters())
    assert all(span_bytes(b) == b.size for b in gradients)
