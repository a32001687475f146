"""What a recording says about the user's own code, and memory that no operator shows."""

import inspect
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import planner
from planner.core.records import buffer_records, op_records


def record(code):
    with planner.Tape() as tape:
        code()
    trace = tape.trace
    buffers = {buffer.id: buffer for buffer in buffer_records(trace.buffers)}
    return trace, buffers, op_records(trace.ops, trace.buffers.ids)


def first(ops, name):
    return next(op for op in ops if op.name == name)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, x):
        return self.project(x).tanh()


TANH_LINE = f"test_details.py:{inspect.getsourcelines(Block.forward)[1] + 1}"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return nn.MSELoss()(x, x.detach().sin())


def test_a_backward_operator_names_the_module_and_line_of_its_forward():
    model = Model()
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        model(torch.ones(4, 8)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    _, _, ops = record(step)
    assert [(op.module, op.line, op.phase) for op in ops if op.name.startswith("tanh")] == [
        ("blocks.0", TANH_LINE, "forward"),
        ("blocks.1", TANH_LINE, "forward"),
        ("blocks.1", TANH_LINE, "backward"),
        ("blocks.0", TANH_LINE, "backward"),
    ]
    assert [op.module for op in ops if op.name == "mm"][-1] == "blocks.0.project"
    assert first(ops, "mse_loss_backward").module == ""
    assert (ops[-1].module, ops[-1].phase) == (None, "optimizer")
    assert first(ops, "stack").phase == "optimizer"


def test_a_closure_inside_an_optimizer_is_still_a_forward_pass():
    model = Model()
    optimizer = torch.optim.SGD(model.parameters())
    _, buffers, ops = record(lambda: optimizer.step(lambda: model(torch.ones(4, 8)).backward()))
    tanh = first(ops, "tanh")
    assert (tanh.phase, buffers[tanh.outputs[0]].kind) == ("forward", "activation")


def test_parts_of_a_model_that_is_never_called_keep_their_full_names():
    model, criterion = Model(), nn.Sequential(nn.Sigmoid())
    _, _, ops = record(lambda: criterion(model.forward(torch.ones(4, 8))))
    assert [op.module for op in ops if op.name == "tanh"] == ["blocks.0", "blocks.1"]
    assert first(ops, "sigmoid").module == "Sequential.0"


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_module_is_named_when_it_runs_again(reentrant):
    model, x = nn.Sequential(Block()), torch.ones(4, 8, requires_grad=True)
    _, _, ops = record(lambda: checkpoint(model, x, use_reentrant=reentrant).sum().backward())
    found = [(op.name, op.module, op.phase) for op in ops if op.name.startswith("tanh")]
    assert found[1:] == [("tanh", "0", "backward"), ("tanh_backward", "0", "backward")]


def test_shapes_types_and_arguments():
    x = torch.ones(3, 5, dtype=torch.bfloat16)
    _, buffers, ops = record(lambda: torch.cat([x, x]).t().clamp(min=-torch.inf, max=2).float())
    turned = buffers[first(ops, "t").outputs[0]]
    assert (turned.shape, turned.strides, turned.dtype) == ((5, 6), (1, 5), "bfloat16")
    assert first(ops, "cat").arguments == {"tensors": [{"input": 0}, {"input": 0}]}
    assert first(ops, "clamp").arguments == {"self": {"input": 0}, "min": "-inf", "max": 2}
    assert first(ops, "_to_copy").arguments["dtype"] == "torch.float32"


def profiled_peak(code):
    with torch.profiler.profile(profile_memory=True) as profile:
        code()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def test_what_an_operator_frees_inside_itself_is_a_workspace():
    x = torch.ones(256, 1024)

    def code():
        return x.logsumexp(1), x.logsumexp(1)

    trace, buffers, ops = record(code)
    assert [buffers[op.outputs[-1]].kind for op in ops] == ["workspace", "workspace"]
    assert trace.live_bytes == pytest.approx(x.nbytes + profiled_peak(code), rel=0.005)


def test_gradients_are_summed_in_place_as_they_are_unwatched():
    table, ids = nn.Parameter(torch.ones(4096, 64)), torch.arange(4)

    def code():
        (functional.embedding(ids, table) * functional.embedding(ids, table)).sum().backward()
        table.grad = None

    assert record(code)[0].live_bytes == pytest.approx(
        table.nbytes + profiled_peak(code), rel=0.005
    )


def test_a_storage_that_is_resized_to_nothing_takes_no_memory():
    weights = [torch.ones(1024) for _ in range(8)]
    for weight in weights:
        weight.untyped_storage().resize_(0)

    def code():
        for weight in weights:
            weight.untyped_storage().resize_(4096)
            weight.fill_(1).sum()
            weight.untyped_storage().resize_(0)

    trace, _, _ = record(code)
    assert trace.live_bytes == 4096 + 4
    planner.solve(trace)


@pytest.mark.parametrize(("before", "after"), [(1024, 2**20), (2**20, 1024)])
def test_a_storage_that_changes_its_size_is_copied(before, after):
    def code():
        tensor = torch.ones(before, dtype=torch.uint8)
        tensor.untyped_storage().resize_(after)
        torch.ones(512, dtype=torch.uint8)
        tensor.untyped_storage().resize_(0)
        torch.ones(2**20, dtype=torch.uint8)

    trace, _, _ = record(code)
    assert trace.live_bytes == before + after
    planner.replay(trace, planner.solve(trace), "host")


def test_a_sparse_gradient_can_be_accumulated():
    table, ids = nn.Embedding(50, 16, sparse=True), torch.arange(8)
    trace, _, ops = record(lambda: [table(ids).sin().sum().backward() for _ in range(3)])
    assert sum(op.name == "sin" for op in ops) == 3
    planner.replay(trace, planner.solve(trace), "host")


def test_dropout_may_be_repeated_to_meet_a_budget():
    model = nn.Sequential(*(nn.Dropout() for _ in range(16)))
    x = torch.ones(64, 1024, requires_grad=True)
    trace, _, _ = record(lambda: model(x).sum().backward())
    assert planner.solve(trace, "remat", "50%").peak_bytes <= trace.live_bytes / 2
