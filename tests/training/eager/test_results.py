"""A planned call has the results and effects of a plain one."""

import os
import threading
import warnings
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import planner
from planner.pytorch_internals import running
from planner.strategies.placement.pack import pack_schedule
from planner.strategies.solving import make_request
from planner.training.eager.lowering import planning
from tests.support.eager_steps import (
    ALL_IN_THE_ARENA,
    DEVICES,
    RECOMPUTING,
    ROWS,
    STAYS_IN_ITS_PLAN,
    Training,
    assert_same,
    chain,
    recorded,
)

pytestmark = STAYS_IN_ITS_PLAN


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [{}, ALL_IN_THE_ARENA, {"budget": "50%"}, RECOMPUTING],
    ids=["default", "pack", "remat", "dtr"],
)
def test_each_call_has_the_effects_of_one_plain_call(options, device):
    plain = Training(device)
    wanted = [plain.step(plain.x + shift) for shift in range(4)], plain.state()
    ours = Training(device)
    optimized = planner.optimize(ours.step, **options)
    assert_same(([optimized(ours.x + shift) for shift in range(4)], ours.state()), wanted)


@pytest.mark.parametrize("device", DEVICES)
def test_recomputation_repeats_no_side_effect_and_redraws_no_mask(device):
    def outcome(prepare):
        torch.manual_seed(0)
        norms = nn.ModuleList(nn.BatchNorm1d(16, momentum=0.1) for _ in range(16)).to(device)
        x = torch.tensor([0.0, 2.0], device=device).repeat(16, ROWS[device]).T.contiguous()

        def step(x):
            for norm in norms:
                x = functional.dropout(norm(x), 0.5)
            x.square().sum().backward()

        step = prepare(step)
        for _ in range(2):
            norms.zero_grad()
            step(x)
        return step, norms, [p.grad for p in norms.parameters()], torch.rand(4, device=device)

    optimized, norms, *results = outcome(partial(planner.optimize, budget="45%"))
    torch.testing.assert_close(norms[0].running_mean.cpu(), torch.full([16], 0.19))
    assert norms[0].num_batches_tracked == 2
    assert_same(results, list(outcome(lambda step: step)[2:]))
    names = [optimized.trace.ops.names[op] for op in optimized.plan.schedule]
    assert sum(name.endswith("batch_norm") for name in names) > 16
    assert names.count("bernoulli_" if device == "cpu" else "native_dropout") > 16


def test_memory_that_numpy_rewrites_is_not_read_twice():
    def gradient(prepare):
        weight, staging = nn.Parameter(torch.ones(4096)), np.zeros(1, np.float32)
        shift = torch.from_numpy(staging)

        def step():
            x = weight
            for turn in range(8):
                staging[:] = turn
                x = chain(x + shift, 4).sin()
            return torch.autograd.grad(x.sum(), weight)

        return prepare(step)()

    assert_same(gradient(lambda step: recorded(step, budget="45%")), gradient(lambda s: s))


def test_tensors_that_python_reads_stay_real():
    def step(x):
        y, z = x * 2, x * 3
        lengths = (x[:4] * 0).long() + torch.tensor([4, 9, 20, 33])
        parts = (x + 1).tensor_split(lengths)
        return chain(x) + sum(y.tolist()) + float(z.numpy().sum()) + parts[2].sum(), repr(x * 4)

    x = torch.rand(64)
    result, text = recorded(step, x, **ALL_IN_THE_ARENA)(x)
    assert_same(result, step(x)[0])
    assert text == step(x)[1]
    assert "tolist" not in vars(torch.Tensor)


@pytest.mark.parametrize(
    "forward",
    [
        lambda w, x: checkpoint(chain, w * x, use_reentrant=False),
        lambda w, x: checkpoint(chain, w * x, use_reentrant=True),
        lambda w, x: torch.autograd.grad(chain(w * x).sum(), w, create_graph=True)[0],
        lambda w, x: (torch.fft.fft(w * x).conj() * torch.fft.fft(x)).imag,
        lambda w, x: (x.to_sparse() @ (w * 2)).sin(),
        lambda w, x: torch.add(x * 2, 1, out=torch.empty(0)) * w,
        lambda w, x: (x * 2).resize_(64, 32).zero_()[:32] + w,
        lambda w, x: functional.rrelu(w * x - 0.5, training=True),
        lambda w, x: w * torch.tensor([(x * 2)[0, 0], (x + 1)[1, 1]]).sum(),
        lambda w, x: torch.linalg.pinv(torch.complex(w, x)[:, :8]).abs(),
        lambda w, x: (w * x - 0.3).sgn() * w,
        lambda w, x: torch.func.jvp(lambda a: (a * x).tanh(), (w,), (x,))[1],
        lambda w, x: (w * x).sort().values.cummax(0).values,
    ],
)
def test_unusual_operators(forward):
    def gradient(prepare):
        torch.manual_seed(0)
        w, x = nn.Parameter(torch.rand(32, 32)), torch.rand(32, 32)
        step = prepare(lambda x: forward(w, x).square().sum().backward())
        for _ in range(2):
            w.grad = None
            step(x)
        return w.grad

    optimized = gradient(partial(planner.optimize, **ALL_IN_THE_ARENA))
    assert_same(optimized, gradient(lambda step: step))


def test_lazy_values_inside_kernels_are_right_under_a_tape_too():
    a, x = torch.randn(6, 4, dtype=torch.complex64), torch.rand(4)
    with planner.Tape() as tape:
        inverse = torch.linalg.pinv(a)
        torch.func.hessian(lambda b: (b * x).sin().sum())(x)
    assert_same(inverse, torch.linalg.pinv(a))
    assert tape.trace.source["costs"] == "measured"


def test_it_says_when_it_bypasses_torch_compile():
    def backend(graph, inputs):
        raise AssertionError("nothing is to be compiled")

    compiled, x = torch.compile(chain, backend=backend), torch.rand(64)
    with pytest.warns(UserWarning, match="bypasses torch.compile") as said:
        optimized = planner.optimize(lambda x: compiled(x) + 1)
        assert_same([optimized(x), optimized(x)], [chain(x) + 1] * 2)
    assert [warning.filename for warning in said] == [__file__]
    with warnings.catch_warnings(action="error"):
        recorded(torch.compiler.disable(chain), x)


@contextmanager
def halves():
    torch.set_default_dtype(torch.float16)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore:TF32")
@pytest.mark.parametrize("setting", [halves, partial(torch.backends.mkldnn.flags, enabled=False)])
def test_a_repeat_runs_under_the_settings_of_its_first_run(setting):
    torch.manual_seed(0)
    x, kernel = torch.randn(8, 4, 24, 24), nn.Parameter(torch.randn(4, 4, 3, 3) / 4)
    counts = torch.arange(x.numel()).view_as(x) % 77

    def step():
        hidden = x
        with setting():
            for _ in range(12):
                hidden = (torch.conv2d(hidden, kernel, padding=1) * (counts / 77)).sin()
        return torch.autograd.grad(hidden.square().sum(), kernel)

    optimized = recorded(step, strategy="dtr", budget="60%")
    assert optimized.memory.recomputed_ops > 12
    assert_same(optimized(), step())


@pytest.mark.parametrize(
    "address", [lambda t: t.data_ptr(), lambda t: t.untyped_storage().data_ptr()]
)
def test_an_address_tells_two_living_tensors_apart(address):
    def step(x):
        tensors = [x * 2, x * 3]
        return len({address(tensor.view(8, 8)) for tensor in tensors * 2}), sum(tensors)

    x = torch.ones(64)
    assert_same(recorded(step, x, **ALL_IN_THE_ARENA)(x), (2, x * 5))


def test_what_compiled_code_writes_is_not_lost_to_a_repeat():
    weight = nn.Parameter(torch.rand(4096))

    def step():
        hidden = weight
        for turn in range(10):
            shift = torch.zeros(4096)
            torch.from_dlpack(torch.utils.dlpack.to_dlpack(shift)).fill_(turn)
            hidden = chain(hidden * shift + 1, 4)
        return torch.autograd.grad(hidden.sum(), weight)

    assert_same(recorded(step, strategy="dtr", budget="60%")(), step())


def test_it_needs_no_memfd(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    training, plain = Training(), Training()
    optimized = recorded(training.network.eval(), training.x, mode="inference")
    assert_same(optimized(training.x).detach(), plain.network.eval()(plain.x).detach())


def test_storages_can_swap_their_bytes_without_pytorchs_method(monkeypatch):
    """As they must in PyTorch 2.11."""
    monkeypatch.setattr(running, "swap_contents", running._swap_fields)
    plain = Training()
    wanted = [plain.step(plain.x) for _ in range(3)], plain.state()
    ours = Training()
    optimized = planner.optimize(ours.step, **RECOMPUTING)
    assert_same(([optimized(ours.x) for _ in range(3)], ours.state()), wanted)
    assert optimized.memory.recomputed_ops > 0


def test_a_plan_that_reorders_is_refused(monkeypatch):
    def reordered(trace, *_, **__):
        return pack_schedule(make_request(trace), [1, 0, 2]).plan

    monkeypatch.setattr(planning, "solve", reordered)
    with pytest.raises(planner.InputError, match=r"planner\.optimize"):
        recorded(lambda x: x.sin() + x.cos(), torch.ones(64))


@pytest.mark.parametrize("mode", [None, "inference"])
def test_backward_through_an_inference_plan_is_an_error(mode):
    network, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), torch.ones(4, 8)
    optimized = planner.optimize(network, mode=mode)
    for _ in range(3):
        with pytest.raises(planner.InputError, match="inference plan keeps nothing"):
            (optimized(x).sum() + network[0].weight.sum()).backward()
    with pytest.raises(planner.InputError, match="inference plan keeps nothing"):
        recorded(lambda x: network(x).sum().backward(), x, mode="inference")
    with torch.inference_mode():
        assert_same(optimized(x), network(x))


def test_in_training_mode_backward_may_follow_the_call():
    weight = nn.Parameter(torch.rand(64))
    optimized = recorded(lambda: chain(weight + 1), mode="training", **ALL_IN_THE_ARENA)
    first, _ = optimized(), optimized()
    wanted = torch.autograd.grad(chain(weight + 1).sum(), weight)
    assert_same(torch.autograd.grad(first.sum(), weight), wanted)


def test_optimising_twice_does_no_harm():
    plain = Training()
    wanted = [plain.step(plain.x) for _ in range(9)]
    ours = Training()
    once = planner.optimize(ours.step, **RECOMPUTING)
    twice = planner.optimize(once, **RECOMPUTING)
    wrapped = planner.optimize(lambda x: once(x), **RECOMPUTING)
    assert_same([step(ours.x) for step in (twice, once, wrapped) * 3], wanted)


def test_threads_take_turns():
    inputs, results = [torch.full([4096], float(n)) for n in range(4)], {}
    optimized = recorded(chain, inputs[0], **ALL_IN_THE_ARENA)
    other = recorded(chain, inputs[0], **ALL_IN_THE_ARENA)

    def work(n):
        results[n] = [(optimized, other)[n % 2](inputs[n]) for _ in range(20)]

    threads = [threading.Thread(target=work, args=[n]) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(results, {n: [chain(x)] * 20 for n, x in enumerate(inputs)})
    assert "tolist" not in vars(torch.Tensor)


@pytest.mark.parametrize(
    ("step", "options", "error", "message"),
    [
        (chain, {"budget": "lots"}, planner.InputError, "is not a size"),
        (chain, {"strategy": "pakc"}, planner.InputError, "did you mean 'pack'"),
        (chain, {"mode": "train"}, planner.InputError, "did you mean 'training'"),
        (chain, {"budget": "10%"}, planner.BudgetError, "on chain"),
        (len, {}, planner.InputError, "ran no PyTorch operator"),
        (3, {}, planner.InputError, "a function or a module, not int"),
    ],
)
def test_bad_requests(step, options, error, message):
    with pytest.raises(error, match=message):
        recorded(step, torch.ones(1024), **options)


def test_fake_tensors_are_sent_to_the_tape():
    with FakeTensorMode(), pytest.raises(planner.InputError, match="with a Tape"):
        recorded(chain, torch.ones(64))


@pytest.mark.cuda(dry=True)
def test_several_streams_are_refused():
    def step(x):
        y = x * 2
        with torch.cuda.stream(torch.cuda.Stream()):
            return y * 2

    with pytest.raises(planner.InputError, match="several CUDA streams"):
        recorded(step, torch.ones(64, device="cuda"))
