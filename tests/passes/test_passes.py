from dataclasses import replace
from random import Random

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import planner
from planner.core.tables import KINDS
from planner.passes import (
    PASSES,
    apply_passes,
    drop_parameter_gradients,
    forward_only,
    in_place,
    share_scratch,
)
from tests.support.generated import as_trace, op_documents
from tests.support.traces import MiB, op, spans, tiny, trace_of


def sized(text, size=64, **fields):
    return [{"id": name, "size": size, **fields.get(name, {})} for name in text.split()]


def overwritten(trace):
    ids, targets = trace.buffers.ids, trace.buffers.overwrites.tolist()
    return {ids[row]: ids[target] for row, target in enumerate(targets) if target >= 0}


def test_in_place_takes_a_dying_input_and_frees_it_then():
    trace = trace_of(
        sized("x a b c", a={"end": 3}),
        [op("conv", "x", "a"), op("relu", "a", "b", elementwise=True), op("conv", "b", "c")],
    )
    assert overwritten(in_place(trace)) == {"b": "a"}
    assert (trace.live_bytes, in_place(trace).live_bytes) == (256, 192)


@pytest.mark.parametrize(
    ("a", "view", "inputs", "later", "saves", "expected"),
    [
        ({}, {}, "v", "", [], {"b": "v"}),
        ({}, {}, "x a", "", [], {"b": "a"}),
        ({}, {}, "x", "", [], {}),
        ({}, {}, "a", "v", [], {}),
        ({}, {}, "a v", "", [], {}),
        ({}, {}, "a", "", ["a"], {}),
        ({}, {"keep": True}, "a", "", [], {}),
        ({"size": 128}, {"view_size": 64}, "v", "", [], {}),
        ({"size": 32}, {}, "a", "", [], {}),
    ],
)
def test_in_place_leaves_what_is_still_needed(a, view, inputs, later, saves, expected):
    trace = trace_of(
        [*sized("x a b", a=a), {"id": "v", "view_of": "a", **view}],
        [op("f", "x", "a", saves=saves), op("g", inputs, "b", elementwise=True), op("h", later)],
    )
    assert overwritten(in_place(trace)) == expected


def test_like_operators_share_scratch_but_not_indices_that_are_read():
    workspace = {"kind": "workspace"}
    trace = trace_of(
        sized("x a b c d i j", 10) + sized("s", 100) + sized("t", 300, t=workspace),
        [
            op("conv", "x", "a s"),
            op("pool", "a", "b i"),
            op("conv", "b t", "c"),
            op("pool", "c", "d j"),
            op("unpool", "d i"),
        ],
    )
    shared = share_scratch(trace)
    assert list(shared.buffers.ids) == [*"xabcdij", "s.shared"]
    assert [planner.solve(t, "naive").peak_bytes for t in (trace, shared)] == [470, 370]


def training_step():
    kinds = {"w": "parameter", "dy": "gradient", "da": "gradient", "dw": "parameter-gradient"}
    fields = {name: {"kind": kind} for name, kind in kinds.items()}
    fields |= {"m": {"kind": "optimizer-state"}, "a": {"end": 6}, "y": {"keep": True}}
    return trace_of(
        sized("x w m a y dy da part dw", **fields),
        [
            op("f", "x w", "a", saves=["x"]),
            op("g", "a", "y", saves=["a"]),
            op("seed", "y", "dy"),
            op("dg", "dy a", "da"),
            op("unfold", "x", "part"),
            op("df", "da part", "dw"),
            op("step", "w m dw", updates=["w", "m"]),
        ],
    )


def test_parameter_gradients_go_with_what_only_serves_them():
    lean = drop_parameter_gradients(training_step())
    assert (list(lean.ops.names), list(lean.buffers.ids)) == (["f", "g"], [*"xway"])


def test_an_inputs_gradient_survives_the_parameters():
    fields = {"dx": {"kind": "gradient", "keep": True}, "dw": {"kind": "parameter-gradient"}}
    trace = trace_of(sized("x dx dw", **fields), [op("both", "x", "dx dw")])
    assert list(drop_parameter_gradients(trace).buffers.ids) == ["x", "dx"]


def test_parameter_gradients_go_from_a_tensor_pool():
    pool = planner.TensorPool()
    pool.request("w", 4, steps=[0, 1], requires_grad=True, kind="parameter")
    assert list(drop_parameter_gradients(pool.to_trace()).buffers.ids) == ["w"]


def test_the_forward_window_saves_nothing():
    lean = forward_only(training_step())
    assert (list(lean.ops.names), list(lean.buffers.ids)) == (["f", "g"], [*"xway"])
    assert len(lean.ops.saves.values) == 0


@pytest.mark.parametrize("phase", ["train", "forward"])
@pytest.mark.parametrize("name", ["mlp", "resnet"])
def test_the_forward_window_needs_what_recorded_inference_needs(record, name, phase):
    window, real = forward_only(record(name, 512, phase)), record(name, 512, "infer")
    assert window.lower_bound_bytes() == pytest.approx(real.lower_bound_bytes(), rel=0.001)


def test_passes_by_name():
    trace = apply_passes(apply_passes(training_step(), ["forward_only"]), ["backward", "in-place"])
    assert trace.source["passes"] == ["forward-only", "backward", "in-place"]
    with pytest.raises(planner.InputError, match="did you mean 'in-place'"):
        apply_passes(tiny(), ["inplace"])
    with pytest.raises(planner.InputError, match="pass in-place: it needs operators"):
        apply_passes(spans((1, 0, 1)), ["in-place"])


@st.composite
def marked_traces(draw):
    document, random = draw(op_documents(12)), Random(draw(st.integers()))
    for buffer in document["buffers"]:
        buffer["requires_grad"] = random.random() < 0.7
        buffer["kind"] = random.choice(KINDS) if random.random() < 0.15 else "unknown"
    for entry in document["ops"]:
        entry["name"] = random.choice(["f", "add", "cat"])
        entry["elementwise"] = random.random() < 0.5
        entry["saves"] = [n for n in entry["inputs"] + entry["outputs"] if random.random() < 0.3]
    return as_trace(document)


@settings(phases=[Phase.generate])  # shrinking these takes minutes
@given(trace=marked_traces())
def test_any_trace_gives_a_trace_that_replays_or_a_plain_refusal(trace):
    for name in PASSES:
        check_pass(name, trace)


def check_pass(name, trace):
    try:
        result = PASSES[name](trace)
    except planner.InputError as error:
        assert type(error) is planner.InputError  # not a fault in one of the new rows
        return
    planner.replay(result, planner.solve(result, "first-fit"), backend="host")
    # A source that starts at the finish is held over whichever operator comes last.
    if name not in ("backward", "share-scratch") and trace.buffers.start.max() < len(trace.ops):
        assert result.lower_bound_bytes() <= trace.lower_bound_bytes()


def optnet_form(name):
    """Its networks as it ran them: a plain scaling stands where batch norm would."""
    torch = pytest.importorskip("torch")
    from traces import networks

    class Scaling(torch.nn.Module):
        def forward(self, x):
            return x * 0.5

    with torch._subclasses.FakeTensorMode(), torch.no_grad():
        network, side = (networks.vgg_a(), 224) if name == "vgg-a" else (networks.resnet(110), 32)
        for module in list(network.modules()):
            for key, child in module.named_children():
                if isinstance(child, torch.nn.BatchNorm2d):
                    setattr(module, key, Scaling())
        images = torch.empty(128, 3, side, side)
        with planner.Tape() as tape:
            result = network.eval()(images)
    del result
    return tape.trace


def output_mebibytes(trace, strategy):
    """Only layer outputs count: not the input, the weights, or scratch such as pooling indices."""
    is_output = np.isin(np.arange(len(trace.buffers)), trace.storage[trace.ops.inputs.values])
    is_output = (is_output | (trace.buffers.keep != 0)) & (trace.producer >= 0)
    outputs = replace(trace.buffers, size=trace.buffers.size * is_output)
    outputs = replace(outputs, view_size=np.minimum(outputs.view_size, 0))
    return planner.solve(replace(trace, buffers=outputs), strategy, alignment=1).peak_bytes / MiB


@pytest.mark.parametrize(
    ("name", "before", "after"), [("vgg-a", 4386, (1940.4, 1979.6)), ("resnet-110", 1036, (0, 32))]
)
def test_optnets_table(name, before, after):
    trace = optnet_form(name)
    optimised = apply_passes(trace, ["in-place", "share-scratch"])
    found = output_mebibytes(trace, "naive"), output_mebibytes(optimised, "sharing")
    print(f"{name}: {found[0]:.1f} MiB before, {found[1]:.1f} MiB after")
    assert found[0] == pytest.approx(before, rel=0.01)
    assert after[0] <= found[1] <= after[1]
