import copy
import pickle
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import planner
from planner.core.records import buffer_records, op_records

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


class Recording:
    def __init__(self, code, *args, **options):
        with planner.Tape(**options) as tape:
            self.result = code(*args)
        self.trace = trace = tape.trace
        self.buffers = {buffer.id: buffer for buffer in buffer_records(trace.buffers)}
        self.ops = op_records(trace.ops, trace.buffers.ids)
        planner.solve(trace)

    def op(self, name):
        return next(op for op in self.ops if name in op.name)

    def output(self, name):
        return self.buffers[self.op(name).outputs[0]]


def training_step(device="cpu"):
    with torch.device(device):
        layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout()]
        network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 14 * 14, 10))
        x = torch.randn(16, 3, 16, 16)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9, foreach=True)

    def step():
        optimizer.zero_grad()
        network(x).square().mean().backward()
        optimizer.step()

    return step


def test_sizes_frees_and_results():
    def code(x):
        a = x + 1
        b = a * 2
        del a
        return b.sum(0)

    recording = Recording(code, torch.ones(4, 256))
    assert [op.name for op in recording.ops] == ["add", "mul", "sum"]
    found = [(b.size, b.end, b.keep) for b in recording.buffers.values()]
    assert found == [(4096, None, False), (4096, 2, False), (4096, 3, False), (1024, None, True)]
    assert recording.trace.live_bytes == 3 * 4096
    assert recording.trace.alignment == 512
    assert all(op.cost > 0 for op in recording.ops)
    assert recording.trace.source["costs"] == "measured"
    assert recording.trace.device == "cpu"


def test_a_write_to_a_slice_makes_a_version_of_the_whole_storage():
    def code(x):
        left, right = (x + 1).chunk(2)
        left.relu_()
        return right * 2

    recording = Recording(code, torch.ones(256))
    old, new = recording.output("add"), recording.output("relu_")
    assert (new.size, new.overwrites) == (1024, old.id)
    assert recording.op("relu_").inputs == [recording.output("split").id, old.id]
    right = recording.buffers[recording.op("mul").inputs[0]]
    assert (right.view_of, right.view_offset, right.view_size) == (new.id, 512, 512)
    assert not any(right.id in op.outputs for op in recording.ops)


def test_views_are_found_by_storage_and_keep_it():
    recording = Recording(lambda x: torch.ops.aten._unsafe_view(x + 1, [16, 16]), torch.ones(256))
    assert recording.output("_unsafe_view").view_of == recording.output("add").id
    assert recording.output("add").keep


def test_recycled_addresses_are_new_buffers():
    def code(x):
        for _ in range(50):
            x = x + 1

    recording = Recording(code, torch.ones(256))
    assert len(recording.buffers) == 51
    assert recording.trace.live_bytes == 3 * 1024


@pytest.mark.parametrize("device", DEVICES)
def test_a_training_step(device):
    step = training_step(device)
    step()
    recording = Recording(step)
    norm = recording.op("batch_norm")
    assert len(norm.updates) == 2
    assert norm.repeat_skips_updates
    dropout = recording.op("bernoulli_" if device == "cpu" else "dropout")
    assert (dropout.random, dropout.recomputable) == (True, True)
    assert len(recording.ops[-1].updates) == 6
    assert not recording.ops[-1].repeat_skips_updates

    sizes = Counter()
    for buffer in recording.buffers.values():
        sizes[buffer.kind] += buffer.size or 0
    weights = 4 * (8 * 27 + 8 + 16 + 15_680 + 10)
    assert sizes["parameter"] == weights + 4 * 16 + 8  # and the running statistics
    assert sizes["parameter-gradient"] == sizes["optimizer-state"] == weights
    assert sizes["input"] == 16 * 3 * 16 * 16 * 4
    assert recording.output("convolution").kind == "activation"
    assert recording.output("threshold_backward").kind == "gradient"
    assert (
        planner.replay(recording.trace, planner.solve(recording.trace, "dtr"), "host").backend
        == "host"
    )


def test_batch_norm_in_eval_mode_updates_nothing():
    assert not Recording(nn.BatchNorm1d(4).eval(), torch.ones(2, 4)).op("batch_norm").updates


def test_fresh_optimizer_state_is_a_chain_of_versions():
    weight = nn.Parameter(torch.ones(256))
    weight.grad = torch.ones(256)
    recording = Recording(torch.optim.Adam([weight]).step)
    kept = [b for b in recording.buffers.values() if b.keep and b.size == 1024]
    assert [(b.kind, b.overwrites is not None) for b in kept] == [("optimizer-state", True)] * 2


def test_what_backward_needs():
    def code(x, weight):
        return (x @ weight).tanh().relu_() + x

    recording = Recording(code, torch.ones(4, 4), nn.Parameter(torch.ones(4, 4)))
    x, weight = recording.op("mm").inputs
    assert [op.saves for op in recording.ops] == [
        [x],
        recording.op("tanh").outputs,
        recording.op("relu_").outputs,
        [],
    ]
    assert [op.elementwise for op in recording.ops] == [False, True, True, True]
    assert [b.id for b in recording.buffers.values() if not b.requires_grad] == [x]
    assert recording.buffers[weight].kind == "parameter"


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_attention_is_random_only_with_dropout(dropout):
    def attend(q):
        return functional.scaled_dot_product_attention(q, q, q, dropout_p=dropout)

    assert any(op.random for op in Recording(attend, torch.ones(1, 2, 8, 8)).ops) == bool(dropout)


def test_fake_and_meta_tensors_give_the_real_peak():
    peaks = []
    for context, device in [
        (nullcontext(), "cpu"),
        (FakeTensorMode(), "cpu"),
        (nullcontext(), "meta"),
    ]:
        with context:
            trace = Recording(training_step(device)).trace
        peaks.append((trace.live_bytes, trace.source["costs"]))
    assert peaks == [(peaks[0][0], costs) for costs in ("measured", "estimated", "estimated")]


@pytest.mark.parametrize(
    ("gpu", "tflops", "bandwidth"), [(None, 989, 3350), ("RTX 4090", 165, 1008)]
)
def test_estimates_follow_the_cards_flops_and_bandwidth(gpu, tflops, bandwidth):
    with FakeTensorMode():
        x = torch.empty(100_000, 100_000, dtype=torch.bfloat16)
        recording = Recording(lambda: (x @ x).relu(), gpu=gpu)
    assert 0.5 < 2e15 / recording.op("mm").cost / (tflops * 1000) < 1
    assert 0.5 < 4e10 / recording.op("relu").cost / bandwidth < 1
    assert recording.trace.source["device"] == "fake tensors (cpu)"


def test_inference_mode_records_the_same_operators():
    layer, x = nn.Linear(8, 8), torch.ones(2, 3, 8)
    sizes = []
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            recording = Recording(layer, x)
        sizes.append(recording.output("addmm").size)
    assert sizes == [192, 192]


def test_a_write_through_data_updates_the_parameter():
    recording = Recording(lambda weight: weight.data.add_(1), nn.Parameter(torch.ones(8)))
    assert recording.op("add_").updates == ["t0"]


@pytest.mark.parametrize(
    "rebuild", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), torch.Tensor.share_memory_]
)
def test_tensors_that_are_set_on_another_storage(rebuild):
    assert Recording(lambda x: rebuild(x + 1).sin(), torch.ones(256)).output("sin").size == 1024


def test_lazy_modules():
    assert Recording(nn.LazyLinear(8), torch.ones(2, 4)).output("addmm").size == 64


def test_higher_order_operators_are_refused():
    with pytest.raises(planner.InputError, match="cond runs operators out of sight"):
        Recording(
            torch.ops.higher_order.cond, torch.tensor(True), torch.sin, torch.cos, (torch.ones(4),)
        )


def test_out_grows_a_storage():
    recording = Recording(lambda x: torch.add(x, 1, out=torch.empty(0)), torch.ones(256))
    assert recording.output("add").size == 1024


def test_a_literal_starts_where_it_is_made():
    def code(x):
        (x + 1).sum()
        return torch.tensor([1.0] * 256) + x

    literal = list(Recording(code, torch.ones(256)).buffers.values())[1]
    assert (literal.start, literal.end) == (2, 3)


def test_sparse_gradients():
    embedding = nn.Embedding(1000, 64, sparse=True)
    recording = Recording(lambda ids: embedding(ids).square().sum().backward(), torch.arange(10))
    assert max(b.size for b in recording.buffers.values() if b.keep) == 10 * 64 * 4


def test_checkpointed_code_runs_no_more_often_for_being_recorded():
    def code(x):
        checkpoint(lambda x: x.sin().cos(), x, use_reentrant=False).sum().backward()

    names = [op.name for op in Recording(code, torch.ones(8, requires_grad=True)).ops]
    assert names[names.index("sin") :][:3] == ["sin", "cos", "sum"]
    assert names.count("sin") == 3  # forward, recomputed, and in the derivative of cos


def test_a_tape_survives_an_error_and_can_be_used_again():
    tape = planner.Tape()
    with pytest.raises(RuntimeError, match="size"), tape:
        torch.ones(3) + torch.ones(4)
    assert list(tape.trace.ops.names) == ["ones", "ones"]
    with tape:
        torch.zeros(3)
    assert list(tape.trace.ops.names) == ["zeros"]


def test_misuse_is_explained():
    with planner.Tape() as tape:
        with pytest.raises(planner.InputError, match="only after"):
            _ = tape.trace
        with pytest.raises(planner.InputError, match="already recording"), tape:
            pass
    with pytest.raises(planner.InputError, match="no PyTorch operator"):
        _ = tape.trace
    with pytest.raises(planner.InputError, match="not a device"):
        planner.Tape(device="gpu")
    with pytest.raises(planner.InputError, match="nothing ran on cuda:1; the tape saw cpu"):
        Recording(torch.ones, 3, device="cuda:1")


@pytest.mark.parametrize("use", ["planner.Tape()", "planner.optimize(print)"])
def test_without_pytorch_the_error_says_how_to_install_it(use):
    code = f"import sys; sys.modules['torch'] = None; import planner; {use}"
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "pip install '.[torch]'" in stderr.splitlines()[-1]


def warm_product():
    x = torch.ones(8192, 8192, device="cuda")
    (x @ x).relu().sum()
    torch.cuda.reset_peak_memory_stats()
    return Recording(lambda: (x @ x).relu())


@pytest.mark.gpu
def test_cuda_costs_are_the_kernels():
    recording = warm_product()
    assert recording.op("mm").cost > 5 * recording.op("relu").cost


@pytest.mark.cuda(dry=True)
def test_the_cuda_peak_is_pytorchs():
    recording = warm_product()
    assert recording.trace.live_bytes == torch.cuda.max_memory_allocated()
    assert recording.trace.source["device"] == torch.cuda.get_device_name()
