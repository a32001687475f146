import gc
import queue
import random
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import planner
from tests.support.torch_memory import allocations, peak

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ALL_IN_THE_ARENA = {"strategy": "pack", "budget": "300%"}
RECOMPUTING = {"strategy": "dtr", "budget": "70%"}
ROWS = {"cpu": 1024, "cuda": 32_768}  # enough that activations outweigh the kernels' workspaces
pytestmark = pytest.mark.filterwarnings("error:.*not in its plan")


@dataclass
class Training:
    """A step with the kinds of state that real ones have."""

    device: str = "cpu"
    losses: list = field(default_factory=list)
    steps: int = 0

    def __post_init__(self):
        torch.manual_seed(0)
        with torch.device(self.device):
            blocks = [
                nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.3))
                for _ in range(8)
            ]
            self.network, self.x = nn.Sequential(*blocks), torch.randn(ROWS[self.device], 32)
        self.optimizer = torch.optim.AdamW(self.network.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)

    def step(self, x):
        self.optimizer.zero_grad()
        self.steps += 1
        loss = (self.network(x) * (1 + 1 / self.steps)).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 0.1)
        self.optimizer.step()
        self.scheduler.step()
        self.losses.append(loss.item())
        return loss.detach()

    def state(self):
        cuda = torch.cuda.get_rng_state() if self.device == "cuda" else None
        return {
            "network": self.network.state_dict(),
            "gradients": [p.grad for p in self.network.parameters()],
            "optimizer": self.optimizer.state_dict()["state"],
            "python": [self.optimizer.param_groups[0]["lr"], self.steps, self.losses],
            "random": [torch.get_rng_state(), cuda],
        }


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def chain(x, length=6):
    for _ in range(length):
        x = (x * 1.5).sin()
    return x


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
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_optimize_leaves_everything_as_it_was(earlier_steps, device):
    def trained():
        training = Training(device)
        for _ in range(earlier_steps):
            training.step(training.x)
        return training

    wanted, ours = trained().state(), trained()
    gradients = [p.grad for p in ours.network.parameters()]
    planner.optimize(ours.step, ours.x, **RECOMPUTING)
    assert_same(ours.state(), wanted)
    assert all(p.grad is g for p, g in zip(ours.network.parameters(), gradients, strict=True))


def test_a_step_that_fails_is_undone_too():
    weight = nn.Parameter(torch.ones(64))
    earlier_graph = (weight * weight).sum()

    def step():
        with torch.no_grad():
            weight.add_(1)
        weight.data = weight.data * 2
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        planner.optimize(step)
    earlier_graph.backward()
    assert weight.tolist() == [1] * 64
    assert weight.grad.tolist() == [2] * 64


def test_every_source_of_random_numbers_is_wound_back():
    def draws(prepare):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        generator, numbers = torch.Generator().manual_seed(1), np.random.default_rng(2)
        legacy, count = np.random.RandomState(3), np.zeros(1)

        def step():
            count[0] += 1
            scale = random.random() + np.random.rand() + numbers.random() + legacy.rand() + count[0]
            return (torch.rand(64) + torch.rand(64, generator=generator)) * float(scale)

        step = prepare(step)
        return [step(), step()]

    assert_same(draws(planner.optimize), draws(lambda step: step))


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


def test_operators_write_straight_into_the_arena():
    x = torch.ones(256, 256)
    lean = planner.optimize(lambda x: (chain(x) @ x).relu().sum(), x, **ALL_IN_THE_ARENA)
    assert lean.memory.arena_bytes == 2 * x.nbytes
    assert peak(lambda: lean(x)) < 1024
    assert max(allocations(lambda: lean.remove() or lean(x))) == x.nbytes


@pytest.mark.parametrize("device", DEVICES)
def test_the_budget_covers_what_kernels_allocate(device):
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()) for _ in range(24)]
    network, x = (
        nn.Sequential(*layers).to(device),
        torch.randn(ROWS[device] // 64, 8, 32, 32, device=device),
    )

    def step(x):
        network(x).sum().backward()
        network.zero_grad()

    lean = planner.optimize(step, x, budget="60%")
    memory = lean.memory
    assert memory.after["workspace"] >= x.nbytes
    assert memory.after_bytes <= 0.6 * memory.before_bytes
    held = memory.after["input"] + memory.after["parameter"] + memory.arena_bytes
    assert held + peak(lambda: lean(x), device) == pytest.approx(memory.after_bytes, rel=0.03)
    assert "workspace" in repr(lean)


def test_it_can_be_called_under_the_profiler():
    x, made = torch.ones(4, 8, 32, 32), []
    network = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3))
    allocations(lambda: made.append(planner.optimize(network, x)))
    assert made[0].memory == planner.optimize(network, x).memory


def test_remove_frees_the_arena():
    x = torch.ones(256, 256)
    changes = allocations(lambda: planner.optimize(chain, x, **ALL_IN_THE_ARENA).remove())
    assert changes[-2:] == [x.nbytes, -x.nbytes]


def test_results_outlive_later_calls_and_the_arena():
    kept = []

    def step(x):
        y = chain(x)
        kept.append(y.cos())
        return y[1:], (y * 2).sum()

    x = torch.rand(64, 64)
    lean = planner.optimize(step, x, **ALL_IN_THE_ARENA)
    first = lean(x)
    as_numpy = first[0].numpy()
    lean(x + 1)
    lean.remove()
    assert_same(first, step(x))
    assert_same(torch.from_numpy(as_numpy), first[0])
    assert_same(kept[0], kept[2])


def test_other_shapes_modes_and_gradients_get_fresh_plans():
    def history(prepare):
        training = Training()

        def step(x):
            loss = training.network(x).square().mean()
            loss.backward()
            return loss.detach()

        step, results = prepare(step, training.x), []
        results += [step(training.x), step(training.x), step(training.x[:700])]
        training.network.eval().zero_grad()
        training.network[0].requires_grad_(False)
        results.append(step(training.x))
        with torch.autocast("cpu", torch.bfloat16):
            results.append(step(training.x))
        return results, training.state()

    lean = history(lambda step, x: planner.optimize(step, x, **RECOMPUTING))
    assert_same(lean, history(lambda step, x: step))


def test_a_small_last_batch_may_use_what_the_full_one_did():
    training = Training()
    lean = planner.optimize(training.step, training.x, **RECOMPUTING)
    lean(training.x[:3])
    assert lean.memory.recomputed_ops == 0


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


def test_a_cache_filled_by_the_first_call():
    cache = {}

    def step(x):
        y = x * 2
        if not cache:
            cache["table"] = torch.arange(64.0).cos()
        return chain(y + cache["table"])

    x = torch.ones(64)
    lean = planner.optimize(step, x, **ALL_IN_THE_ARENA)
    assert not cache
    assert_same([lean(x), lean(x), lean(x)], [step(x)] * 3)


def test_numbers_and_slices_may_change_between_calls():
    def step(x, row, scale):
        return functional.pad((x + 1)[row] * scale, (1, 1), value=scale).cumsum(0).sum(0, True)

    x = torch.rand(8, 64)
    lean = planner.optimize(step, x, 0, 1.0, **ALL_IN_THE_ARENA)
    assert_same(lean(x, 5, 0.25), step(x, 5, 0.25))


def branching(x):
    y = x * 2
    return y.sin() if y.sum() > 0 else y.cos()


def keeping(x, kept=[]):  # noqa: B006
    y = x * 2
    if x[0] < 0:
        kept.append(y)
    return y.sin()


def printing(x):
    y = x * 2
    return y.sin() + (len(y.tolist()) if x[0] < 0 else 0)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (branching, r"ran cos on \[64\], where the plan has sin"),
        (lambda x: (x * 2)[x > -0.5].sin(), r"index gave \[32\], not the \[64\] planned"),
        (keeping, "kept a tensor"),
        (printing, "called tolist"),
    ],
)
def test_dependence_on_data_is_an_error_and_then_a_fresh_plan(step, cause):
    x = torch.linspace(0.1, 1, 64)
    other = -x.flip(0) + 0.05
    lean = planner.optimize(step, x, **ALL_IN_THE_ARENA)
    with pytest.raises(planner.InputError, match=cause):
        lean(other)
    assert_same(lean(other), step(other))


def test_a_departure_is_an_error_even_if_the_step_catches_it():
    def step(x):
        try:
            return branching(x)
        except Exception:
            return None

    lean = planner.optimize(step, torch.ones(64), **ALL_IN_THE_ARENA)
    with pytest.raises(planner.InputError, match="ran cos"):
        lean(-torch.ones(64))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows which pages were read")
def test_a_read_from_another_thread_is_an_error():
    def step(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.sum, x * 2).result()

    lean = planner.optimize(step, torch.ones(64), **ALL_IN_THE_ARENA)
    with pytest.raises(planner.InputError, match="without an operator"):
        lean(torch.ones(64))


def test_compiled_code_is_refused_a_planned_tensors_address():
    def step(x, pin):
        y = x * 2
        if pin:
            y.data_ptr()
        return torch.from_dlpack(torch.utils.dlpack.to_dlpack(y)) + 1

    x = torch.ones(64)
    with pytest.raises(planner.InputError, match="call data_ptr"):
        planner.optimize(step, x, False)(x, False)
    assert_same(planner.optimize(step, x, True)(x, True), x * 3)


def test_a_librarys_state_is_wound_back():
    cache = pytest.importorskip("transformers").DynamicCache()
    keys = torch.ones(1, 2, 3, 8)
    lean = planner.optimize(lambda keys: cache.update(keys * 2, keys * 3, 0), keys)
    assert cache.get_seq_length() == 0
    assert_same(lean(keys), (keys * 2, keys * 3))


def test_a_rehearsal_spills_to_the_host_when_memory_runs_out():
    made = []

    @torch.library.custom_op("planner_tests::needs_room", mutates_args=())
    def needs_room(x: torch.Tensor) -> torch.Tensor:
        if sum(memory().nbytes() for memory in made if memory() is not None) > 4 * 4096:
            raise torch.OutOfMemoryError
        return x.clone()

    weight = nn.Parameter(torch.rand(1024))

    def step():
        x = weight
        for _ in range(10):
            x = x.tanh()
            made.append(weakref.ref(x.untyped_storage()))
        needs_room(torch.ones(2))
        gradients.put(torch.autograd.grad(x.sum(), weight)[0])

    gradients = queue.SimpleQueue()  # which, unlike a list, is not wound back
    planner.optimize(step)
    x = weight
    for _ in range(10):
        x = x.tanh()
    assert_same(gradients.get(), torch.autograd.grad(x.sum(), weight)[0])


@pytest.mark.gpu
def test_a_step_that_runs_out_of_gpu_memory_runs_within_a_budget():
    weight = nn.Parameter(torch.rand(2**24, device="cuda"))

    def step():
        return torch.autograd.grad(chain(weight, 40).sum(), weight)[0]

    wanted = step().cpu()
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 24 * weight.nbytes
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            step()
        gc.collect()
        assert_same(planner.optimize(step, budget=16 * weight.nbytes)().cpu(), wanted)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_operators_outside_the_plan_run_plainly_with_a_warning():
    def accumulate(prepare):
        training = Training()

        def step(x, apply):
            training.network(x).square().mean().backward()
            if apply:
                training.optimizer.step()

        step = prepare(step, training.x, 0)
        for apply in (0, 0, 1, 0):
            step(training.x, apply)
        return training.state()

    with pytest.warns(UserWarning, match="not in its plan"):
        lean = accumulate(lambda *call: planner.optimize(*call, **RECOMPUTING))
    assert_same(lean, accumulate(lambda step, *_: step))


def test_an_unplanned_write_cannot_reach_a_recomputation():
    weight = nn.Parameter(torch.ones(4096))

    def step(x, meddle):
        loss = chain(weight + x, 12).sum()
        if meddle:
            x.add_(1)
        loss.backward()
        weight.grad = None

    lean = planner.optimize(step, torch.ones(4096), 0, budget="45%")
    with pytest.raises(planner.InputError, match="changed an input of add"):
        lean(torch.ones(4096), 1)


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
