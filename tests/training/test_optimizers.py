"""Optimizers as people write and combine them: the plain weights, inside the least budget."""

import gc
import weakref
from functools import partial

import pytest

import planner

torch = pytest.importorskip("torch")

from planner.training.runtime.optimizer_needs import needs_of  # noqa: E402
from tests.support.budgets import least_for, within  # noqa: E402
from tests.support.compiling import CHEAP  # noqa: E402

pytestmark = pytest.mark.cuda


class Clipping(torch.optim.Optimizer):
    """It reads its data before it makes its state, and keeps counts of its own."""

    def __init__(self, weights, read=torch.Tensor.item):
        super().__init__(weights, {})
        self.read, self.norms = read, []

    @torch.no_grad()
    def step(self):
        weights = self.param_groups[0]["params"]
        self.norms.append(sum(self.read(weight.grad.norm()) for weight in weights))
        for weight in weights:
            speed = self.state[weight].setdefault("speed", torch.zeros_like(weight))
            weight.sub_(speed.add_(weight.grad), alpha=len(self.norms) / self.norms[-1])


class Decaying(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})
        self.rate = torch.ones(())

    @torch.no_grad()
    def step(self):
        self.rate *= 0.5
        for weight in self.param_groups[0]["params"]:
            weight.sub_(weight.grad, alpha=self.rate.item())


class Wrapping(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})
        self.inner = torch.optim.AdamW(self.param_groups)

    def step(self):
        self.inner.step()


def through_the_host(tensor):
    return float(tensor.cpu().numpy())


OPTIMIZERS = {
    "reading its data": lambda weights: [Clipping(weights)],
    "reading it on the host": lambda weights: [Clipping(weights, through_the_host)],
    "with a tensor of its own": lambda weights: [Decaying(weights)],
    "around another": lambda weights: [Wrapping(weights)],
    "two": lambda weights: [torch.optim.SGD(weights[:2], 0.1), torch.optim.AdamW(weights[2:])],
}


def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(6))).cuda()


def trained(name, is_given, budget=None):
    model = layers()
    optimizers = OPTIMIZERS[name](list(model.parameters()))
    if budget:
        model = planner.compile(model, budget, optimizer=optimizers if is_given else None, **CHEAP)
    for _ in range(3):
        model(torch.ones(4, 256, device="cuda")).square().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    return [weight.detach().cpu() for weight in model.parameters()]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_steps_once_and_inside_the_least_whether_or_not_it_was_given(name):
    expected, least = trained(name, False), least_for(partial(trained, name, True))
    for is_given in (True, False):
        with within(least, capped=False):
            found = trained(name, is_given, least)
        assert all(map(torch.equal, found, expected))


def test_a_second_optimizer_that_does_not_fit_is_an_error():
    def with_the_first_alone(budget):
        model = layers()
        optimizer = OPTIMIZERS["two"](list(model.parameters()))[0]
        model = planner.compile(model, budget, optimizer=optimizer, **CHEAP)
        model(torch.ones(4, 256, device="cuda")).square().sum().backward()

    budget = least_for(with_the_first_alone)
    with within(budget, capped=False), pytest.raises(planner.BudgetError, match="optimizer's"):
        trained("two", False, budget)


class Remembering(torch.optim.Optimizer):
    """It keeps four times Adam's state, and makes it only after `prepare`."""

    def __init__(self, weights, prepare):
        super().__init__(weights, {})
        self.prepare, self.steps = prepare, torch.zeros(())

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.prepare(self, weight.grad)
            self.state[weight] = {age: torch.zeros_like(weight) for age in range(8)}


LIBRARY = torch.library.Library("optimizer_tests", "DEF")
LIBRARY.define("clip_(Tensor(a!) gradient) -> ()")
LIBRARY.impl("clip_", lambda _: pytest.fail("a dry step ran another library's kernel"), "CUDA")

PREPARATIONS = {
    "numpy": lambda _, gradient: through_the_host(gradient.norm()),
    "tolist": lambda _, gradient: gradient[0].tolist(),
    "counting": lambda optimizer, _: optimizer.steps.add_(1),
    "a mask": lambda _, gradient: gradient[gradient > 0].mean(),
    "nonzero": lambda _, gradient: gradient.nonzero(),
    "unique": lambda _, gradient: gradient.unique(),
    "equal": lambda _, gradient: torch.equal(gradient, gradient),
    "a tensor on the device": lambda _, gradient: gradient * torch.ones(256, device="cuda"),
    "another library's kernel": lambda _, gradient: torch.ops.optimizer_tests.clip_(gradient),
}


@pytest.mark.parametrize("name", PREPARATIONS)
def test_state_that_is_made_after_using_data_counts_in_full(name):
    weight = torch.nn.Parameter(torch.ones(256, 256, device="cuda"))
    optimizer = Remembering([weight], PREPARATIONS[name])
    optimizer.param_groups[0][name] = True  # so that no other case's answer is reused
    assert needs_of(optimizer, weight, weight.device).state == 8 * weight.nbytes
    assert not optimizer.state and optimizer.steps == 0


def test_a_step_that_iterates_until_its_data_converge_is_cut_short():
    def converge(optimizer, gradient):
        state = optimizer.state[optimizer.param_groups[0]["params"][0]]
        state["error"] = gradient.clone()
        while state["error"].norm().item() > 1e-3:
            state["error"].mul_(0.5)

    weight = torch.nn.Parameter(torch.ones(128, 128, device="cuda"))
    assert needs_of(Remembering([weight], converge), weight, weight.device).state == weight.nbytes


def test_an_optimizer_that_is_dropped_frees_its_state():
    model = layers()
    optimizer = torch.optim.AdamW(model.parameters())
    model = planner.compile(model, "1GiB", optimizer=optimizer, **CHEAP)
    model(torch.ones(4, 256, device="cuda")).sum().backward()
    optimizer.step()
    state = weakref.ref(optimizer.state[model[0].weight]["exp_avg"])
    del optimizer
    gc.collect()
    assert state() is None
