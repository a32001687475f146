import json
import os
from dataclasses import replace
from itertools import count

import pytest

import planner
from planner.core.records import buffer_records, op_records
from planner.core.tables import KINDS
from tests.support import corpus
from tests.support.mutations import mutations


def tensor(storage, elements=16, offset=0, device="cuda:0", element_bytes=4):
    return [1, storage, offset, elements, element_bytes, device]


def node(signature, inputs=(), outputs=(), *children):
    """`signature` is a schema without its result, or else a label."""
    return signature, list(inputs), list(outputs), children


def document(*roots, flat=False):
    nodes, ids = [], count(1)

    def types(values):
        is_tensor = (isinstance(value, list) and len(value) == 6 for value in values)
        return ["Tensor(float)" if found else "Int" for found in is_tensor]

    def add(entry, parent):
        signature, inputs, outputs, children = entry
        name, own = signature.partition("(")[0], next(ids)
        facts = {"rf_id": own, "op_schema": f"{signature} -> Tensor" if "(" in signature else ""}
        if flat:
            fields = {"parent": parent, "inputs": inputs, "outputs": outputs, **facts}
            fields |= {"input_types": types(inputs), "output_types": types(outputs)}
        else:
            facts["kernel_backend"] = "triton" if name.startswith("triton") else ""
            fields = {"ctrl_deps": parent}
            fields["attrs"] = [{"name": key, "value": value} for key, value in facts.items()]
            for key, values in (("inputs", inputs), ("outputs", outputs)):
                fields[key] = {"values": values, "types": types(values)}
        nodes.append({"id": own, "name": name, **fields})
        for child in children:
            add(child, own)

    for root in roots:
        add(root, 0)
    return {"schema": "1.0.1" if flat else "1.1.0", "pid": 42, "nodes": nodes[::-1]}


@pytest.fixture
def load(tmp_path):
    def load(content, device=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tmp_path / "step.json").write_bytes(data)
        return planner.load(tmp_path / "step.json", device)

    return load


def records(trace):
    buffers = {buffer.id: buffer for buffer in buffer_records(trace.buffers)}
    return buffers, op_records(trace.ops, trace.buffers.ids)


def unary(source, result, name="neg"):
    return node(f"aten::{name}(Tensor self)", [source], [result])


def empty(result):
    return node("aten::empty()", [], [result])


@pytest.mark.parametrize("flat", [False, True])
def test_a_recycled_id_is_a_new_buffer(load, flat):
    chain = [tensor(1), tensor(2), tensor(3), tensor(2, 100), tensor(1)]
    buffers, ops = records(load(document(*map(unary, chain, chain[1:]), flat=flat)))
    assert [buffer.size for buffer in buffers.values()] == [64, 64, 64, 400, 64]
    assert [op.inputs for op in ops] == [["t0"], ["t1"], ["t2"], ["t3"]]
    assert buffers["t0"].end == 1


def test_nested_nodes_give_hidden_results_and_scratch(load):
    inner = [empty(tensor(7, 50)), empty(tensor(7, 30)), empty(tensor(8, 5)), empty(tensor(2))]
    pool = node("aten::pool(Tensor self)", [tensor(1)], [tensor(2)], *inner)
    buffers, ops = records(
        load(document(node("label", [], [], pool), unary(tensor(8, 5), tensor(3))))
    )
    made = [(buffers[name].size, buffers[name].kind) for name in ops[0].outputs]
    assert made == [(20, "activation"), (64, "activation"), (200, "workspace")]
    assert (len(ops), ops[1].inputs) == (2, ops[0].outputs[:1])


def test_a_write_to_a_slice_makes_a_new_version_of_the_whole(load):
    left, right = tensor(2, 8), tensor(2, 8, offset=8)
    trace = load(
        document(
            unary(tensor(1), tensor(2)),
            node("aten::chunk(Tensor(a -> *) self)", [tensor(2)], [left, right]),
            node("aten::relu_(Tensor(a!) self)", [left], [left]),
            unary(right, tensor(3, 8)),
        )
    )
    buffers, (made, _, write, use) = records(trace)
    [version], [read] = write.outputs, use.inputs
    assert buffers[version].overwrites == made.outputs[0]
    view = buffers[read]
    assert (view.view_of, view.view_offset, view.view_size) == (version, 32, 32)


def test_without_strides_an_expanded_view_takes_no_memory(load):
    one, many = tensor(2, 1), tensor(2, 1000)
    steps = unary(tensor(1), one), unary(one, many, "expand"), unary(many, tensor(3, 1))
    assert sorted(load(document(*steps)).buffers.size.tolist()) == [0, 4, 4, 64]


def test_a_python_number_with_a_dead_storages_id_does_not_revive_it(load):
    big, other = (tensor(n, 1000, device="cpu", element_bytes=8) for n in (2, 3))
    number = tensor(2, 1, device="cpu", element_bytes=8)
    scale = node("aten::mul(Tensor self, Tensor other)", [other, number], [[*big[:1], 4, *big[2:]]])
    assert load(document(empty(big), unary(big, other), scale)).live_bytes == 16_008


NORM = "aten::batch_norm(Tensor input, Tensor? running_mean, bool training=False)"


@pytest.mark.parametrize(
    ("signature", "last", "recomputable", "updates", "skips"),
    [
        (NORM, True, True, 1, True),
        (NORM, False, True, 0, False),
        ("aten::add(Tensor self, *, Tensor(a!) out, int[2] a=[1, 1])", 0, True, 1, False),
        ("aten::t_(Tensor self, Tensor(a!) other, int n)", 0, True, 0, False),
        ("aten::noise(Tensor a, Tensor b, Generator? generator=None)", 0, "random", 0, False),
        ("aten::attend(Tensor q, Tensor k, float dropout_p=0.)", 0.1, "random", 0, False),
        ("aten::attend(Tensor q, Tensor k, float dropout_p=0.)", 0.0, True, 0, False),
        ("aten::native_dropout(Tensor a, Tensor b, bool? train)", False, True, 0, False),
        ("aten::native_dropout(Tensor a, Tensor b, float p)", 0.5, "random", 0, False),
        ("c10d::allreduce_(Tensor a, Tensor b, int n)", 0, False, 2, False),
        ("mine::fused(Tensor a, Tensor b, int n)", 0, False, 0, False),
        ("triton_fused_0", 0, False, 2, False),
    ],
)
def test_what_may_be_repeated(load, signature, last, recomputable, updates, skips):
    call = node(signature, [tensor(1), tensor(2), last], [tensor(3)])
    _, [op] = records(load(document(call)))
    repeatable = "random" if op.recomputable and op.random else op.recomputable
    found = repeatable, len(op.updates), op.repeat_skips_updates
    assert found == (recomputable, updates, skips)


def test_values_that_a_repeat_could_not_get_again(load):
    trace = load(
        document(
            unary(tensor(1, device="cpu"), tensor(2), "to"),
            empty(tensor(3)),
            unary(tensor(3), tensor(4)),
            empty(tensor(5)),
            node("aten::zero_(Tensor(a!) self)", [tensor(5)], [tensor(5)]),
        )
    )
    assert trace.ops.recomputable.tolist() == [0, 0, 1, 1, 1]


def profile(*names, ids="Record function id", first=1, pid=42, kernels=True):
    """Operator n launches a kernel of n microseconds."""
    events = []
    for n, name in enumerate(names, start=1):
        place = {"pid": pid, "tid": 5, "ts": 100 * n, "dur": 50}
        events.append({"cat": "cpu_op", "name": name, **place, "args": {ids: first + n - 1}})
        events.append({"cat": "cuda_runtime", **place, "args": {"correlation": n}})
        if kernels:
            events.append({"cat": "kernel", "ts": 0, "dur": n, "args": {"correlation": n}})
    return {"traceEvents": events}


TWO_STEPS = document(unary(tensor(1), tensor(2)), unary(tensor(2), tensor(3), "exp"))
NAMES = "aten::neg", "aten::exp"


@pytest.mark.parametrize(
    ("name", "content", "costs", "note"),
    [
        ("kineto.json", profile(*NAMES), [1000, 2000], "measured, from kineto.json"),
        ("step_profile.json", profile(*NAMES, ids="External id", pid=1), [1000, 2000], "measured"),
        ("p.json", profile("aten::abs", *NAMES, ids="External id"), [2000, 3000], "measured"),
        ("p.json", profile(*NAMES, *NAMES, first=70), None, "do not match"),
        ("p.json", profile(*NAMES[::-1]), None, "do not match"),
        ("p.json", profile(*NAMES, kernels=False), None, "no GPU kernels"),
        ("p.json", profile(*NAMES, pid=1), None, "no profiler trace of the same run"),
        ("step_profile.json", {"traceEvents": 3}, None, "step_profile.json: traceEvents"),
    ],
)
def test_costs_come_from_a_profile_only_if_it_joins(load, tmp_path, name, content, costs, note):
    (tmp_path / name).write_text(json.dumps(content))
    trace = load(TWO_STEPS)
    assert note in trace.notes[0]
    assert trace.source["costs"] == ("measured" if costs else "estimated")
    assert trace.ops.cost.tolist() == (costs or [3000, 3000])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (document(node("label")), "no operators on tensors"),
        (json.dumps(TWO_STEPS).encode()[:-2], "cut off; the observer's unregister_callback"),
        (TWO_STEPS | {"nodes": TWO_STEPS["nodes"] * 2}, "node 1 .*repeated"),
        (TWO_STEPS | {"nodes": [{"id": 1}]}, r"nodes\[0\]: .*name"),
        (document(empty(tensor(1, -4))), "is not a tensor"),
        (document(empty(tensor(1, 2**62))), "out of range"),
    ],
)
def test_unusable_files_name_the_cause(load, content, cause):
    with pytest.raises(planner.InputError, match=cause):
        load(content)


@pytest.mark.parametrize("flat", [False, True])
def test_damaged_files_are_read_or_refused(load, tmp_path, flat):
    part = tensor(2, 4, offset=4)
    norm = node(NORM, [tensor(1), tensor(5), True], [tensor(2)], empty(tensor(2)), empty(tensor(6)))
    custom = node("mine::f(Tensor(a!) x)", [part], [part], unary(tensor(5), tensor(3), "mm"))
    sample = document(norm, unary(tensor(2), part), custom, unary(tensor(6), tensor(1)), flat=flat)
    rounds, outcomes = 3 * int(os.environ.get("PLANNER_EXAMPLES", "100")), set()
    profiles = mutations(
        profile("aten::batch_norm", "", "", "aten::neg", "mine::f", "", "aten::neg"), rounds
    )
    for data, companion in zip(mutations(sample, rounds), profiles, strict=True):
        (tmp_path / "step_profile.json").write_bytes(companion)
        try:
            outcomes.add(type(planner.solve(load(data), "first-fit")))
        except planner.InputError as error:
            assert "buffers[" not in str(error) or "overflows" in str(error)
            assert "ops[" not in str(error) or "overflows" in str(error)
            outcomes.add(None)
    assert outcomes == {planner.Plan, None}


def test_the_corpus_profile_gives_kernel_times():
    trace = corpus.load("execution/simple_add.json.gz")
    assert list(trace.ops.names) == ["rand", "rand", "add", "add"]
    assert (trace.ops.cost.tolist(), trace.live_bytes) == ([5000, 5000, 3000, 3000], 3 * 2**18)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("linear", 21 * 1025 * 1024), ("resnet", 25_557_032), ("gpt2", 774_030_080)],
)
def test_the_corpus_has_its_networks_parameters(name, parameters):
    trace = corpus.load(f"execution/{name}.json.gz")
    assert (
        trace.buffers.size[trace.buffers.kind == KINDS.index("parameter")].sum() == 4 * parameters
    )
    planner.solve(trace, "first-fit")


def test_the_corpus_resnet_can_be_recomputed():
    trace = corpus.load("execution/resnet.json.gz")
    plan = planner.solve(trace, "dtr-online", "50%", budget_on="live")
    assert planner.replay(trace, plan, backend="host").ok


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_fresh_recording_agrees_with_the_tape(tmp_path, device):
    torch = pytest.importorskip("torch")
    from traces.networks import resnet

    network = torch.nn.Sequential(resnet(14), torch.nn.Dropout()).to(device)
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)
    images = torch.randn(16, 3, 32, 32, device=device)

    def step():
        network(images).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    with planner.Tape() as tape:
        step()
    observer = torch.profiler.ExecutionTraceObserver().register_callback(str(tmp_path / "et.json"))
    with torch.profiler.profile(execution_trace_observer=observer) as profiler:
        step()
    profiler.export_chrome_trace(str(tmp_path / "kineto.json"))

    trace = planner.load(tmp_path / "et.json")
    assert (trace.device, trace.source["costs"]) == (device, "measured"), trace.notes
    # An execution trace shows only those workspaces that are tensors.
    bare, taped = (
        replace(t, buffers=replace(b, size=b.size * (b.kind != KINDS.index("workspace"))))
        for t, b in ((trace, trace.buffers), (tape.trace, tape.trace.buffers))
    )
    assert bare.live_bytes == pytest.approx(taped.lower_bound_bytes(1), rel=0.02)
    _, ops = records(trace)
    assert [op.name for op in ops if op.random] == ["dropout"]
    assert {op.name for op in ops if op.repeat_skips_updates} == {"batch_norm"}
    plan = planner.solve(bare, "dtr-online", "70%", budget_on="live")
    assert planner.verify(bare, plan).recomputed_ops > 0


@pytest.mark.parametrize(("length", "warned"), [(4096, False), (4097, True)])
def test_a_list_that_pytorch_cut_off_gets_a_note(load, length, warned):
    tensors = [tensor(storage + 1) for storage in range(length)]
    content = document(node("aten::_foreach_zero_(Tensor(a!)[] self)", [tensors]))
    content["nodes"][0]["inputs"]["types"] = ["GenericList[Tensor(float)]"]
    assert any("may be too low" in note for note in load(content).notes) == warned


def test_a_label_with_unescaped_quotes(load):
    text = json.dumps(document(node("LABEL", [], [], unary(tensor(1), tensor(2)))))
    assert load(text.replace("LABEL", 'step "one"').encode()).digest == load(text.encode()).digest
