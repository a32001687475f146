"""A planned call has the results and effects of a plain one."""

import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import planner
from tests.support.lean_steps import (
    ALL_IN_THE_ARENA,
    DEVICES,
    RECOMPUTING,
    ROWS,
    STAYS_IN_ITS_PLAN,
    Training,
    assert_same,
    chain,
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
    lean = planner.optimize(ours.step, ours.x, **options)
    assert_same(([lean(ours.x + shift) for shift in range(4)], ours.state()), wanted)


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

        step = prepare(step, x)
        step(x)
        return step, norms, [p.grad for p in norms.parameters()], torch.rand(4, device=device)

    lean, norms, *results = outcome(lambda step, x: planner.optimize(step, x, budget="45%"))
    assert_same(norms[0].running_mean.cpu(), torch.full([16], 0.1))
    assert norms[0].num_batches_tracked == 1
    assert_same(results, list(outcome(lambda step, x: step)[2:]))
    names = [lean.trace.ops.names[op] for op in lean.plan.schedule]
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

    assert_same(gradient(lambda step: planner.optimize(step, budget="45%")), gradient(lambda s: s))


def test_tensors_that_python_reads_stay_real():
    def step(x):
        y, z = x * 2, x * 3
        lengths = (x[:4] * 0).long() + torch.tensor([4, 9, 20, 33])
        parts = (x + 1).tensor_split(lengths)
        return chain(x) + sum(y.tolist()) + float(z.numpy().sum()) + parts[2].sum(), repr(x * 4)

    x = torch.rand(64)
    result, text = planner.optimize(step, x, **ALL_IN_THE_ARENA)(x)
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
        lambda w, x: torch.compile(chain, backend="eager")(w * x),
        lambda w, x: (w * x).sort().values.cummax(0).values,
    ],
)
def test_unusual_operators(forward):
    def gradient(prepare):
        torch.manual_seed(0)
        w, x = nn.Parameter(torch.rand(32, 32)), torch.rand(32, 32)
        prepare(lambda x: forward(w, x).square().sum().backward(), x)(x)
        return w.grad

    lean = gradient(lambda step, x: planner.optimize(step, x, **ALL_IN_THE_ARENA))
    assert_same(lean, gradient(lambda step, x: step))


@pytest.mark.parametrize("mode", [None, "inference"])
def test_backward_through_an_inference_plan_is_an_error(mode):
    network, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), torch.ones(4, 8)
    lean = planner.optimize(network, x, mode=mode)
    with pytest.raises(planner.InputError, match="inference plan keeps nothing"):
        (lean(x).sum() + network[0].weight.sum()).backward()
    with pytest.raises(planner.InputError, match="inference plan keeps nothing"):
        planner.optimize(lambda x: network(x).sum().backward(), x, mode="inference")
    with torch.inference_mode():
        assert_same(lean(x), network(x))


def test_in_training_mode_backward_may_follow_the_call():
    weight = nn.Parameter(torch.rand(64))
    lean = planner.optimize(lambda: chain(weight + 1), mode="training", **ALL_IN_THE_ARENA)
    first, _ = lean(), lean()
    wanted = torch.autograd.grad(chain(weight + 1).sum(), weight)
    assert_same(torch.autograd.grad(first.sum(), weight), wanted)


def test_optimising_twice_does_no_harm():
    plain = Training()
    wanted = [plain.step(plain.x) for _ in range(3)]
    ours = Training()
    once = planner.optimize(ours.step, ours.x, **RECOMPUTING)
    twice = planner.optimize(once, ours.x, **RECOMPUTING)
    wrapped = planner.optimize(lambda x: once(x), ours.x, **RECOMPUTING)
    assert_same([step(ours.x) for step in (twice, once, wrapped)], wanted)


def test_threads_take_turns():
    inputs, results = [torch.full([4096], float(n)) for n in range(4)], {}
    lean = planner.optimize(chain, inputs[0], **ALL_IN_THE_ARENA)
    other = planner.optimize(chain, inputs[0], **ALL_IN_THE_ARENA)

    def work(n):
        results[n] = [(lean, other)[n % 2](inputs[n]) for _ in range(20)]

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
        (nn.LazyLinear(4), {}, planner.InputError, "call it once before"),
        (len, {}, planner.InputError, "ran no PyTorch operator"),
        (3, {}, planner.InputError, "a function or a module, not int"),
    ],
)
def test_bad_requests(step, options, error, message):
    with pytest.raises(error, match=message):
        planner.optimize(step, torch.ones(1024), **options)


def test_fake_tensors_are_sent_to_the_tape():
    with FakeTensorMode(), pytest.raises(planner.InputError, match="with a Tape"):
        planner.optimize(chain, torch.ones(64))


@pytest.mark.gpu
def test_several_streams_are_refused():
    def step(x):
        y = x * 2
        with torch.cuda.stream(torch.cuda.Stream()):
            return y * 2

    with pytest.raises(planner.InputError, match="several CUDA streams"):
        planner.optimize(step, torch.ones(64, device="cuda"))
