"""The peak, measured from outside, and the numbers, against those of `torch.compile`."""

import pytest

import planner

torch = pytest.importorskip("torch")

from tests.support.compiling import (  # noqa: E402
    CHEAP,
    Stack,
    assert_keeps_to,
    assert_same_bits,
    held_bytes,
    rows,
    run,
)
from tests.support.torch_memory import peak  # noqa: E402


def graph_break(x):
    torch._dynamo.graph_break()
    return x


@torch.compiler.disable
def eager_layer(x):
    return x.repeat(1, 4).tanh().view(-1, 4, x.shape[1]).sum(1)


@pytest.mark.parametrize("between", [None, graph_break, eager_layer])
def test_every_call_keeps_to_each_budget_with_the_same_bits(between):
    model, x = Stack(between=between), rows()
    plain = run(model, torch.compile(model, **CHEAP), x)
    overheads = []
    for share in (80, 60, 45):
        planned = planner.compile(model, f"{share}%", **CHEAP)
        for _ in range(2):  # the first call finds the graphs, and the second follows the plan
            measured = run(model, planned, x)
            assert_keeps_to(plain.peak * share / 100, measured)
            assert_same_bits(measured, plain)
        assert_keeps_to(planned.peak_bytes, measured)
        assert planned.peak_bytes <= planned.budget_bytes
        assert planned.plain_peak_bytes == pytest.approx(plain.peak, rel=0.02)
        planner.replay(planned.trace, planned.plan)
        overheads.append(planned.overhead)
    assert 0 < overheads[0] < overheads[1] < overheads[2]


def test_with_inductor_the_same_kernels_give_the_same_bits():
    model, x = Stack(depth=2), rows(2048)

    def loss_of(function):
        return torch.autocast("cpu", torch.bfloat16)(function)

    plain = run(model, loss_of(torch.compile(model)), x)
    planned = planner.compile(model, "80%")
    for _ in range(2):
        measured = run(model, loss_of(planned), x)
        assert_keeps_to(0.8 * plain.peak, measured)
        assert_same_bits(measured, plain)
    assert any(name.startswith("cpp_fused") for name in planned.trace.ops.names)


def test_the_least_that_an_error_gives_can_be_met_and_no_gradient_was_made():
    model, x = Stack(), rows()
    with pytest.raises(planner.BudgetError, match="the least that it can is") as raised:
        planner.compile(model, "1MiB", **CHEAP)(x)
    assert all(p.grad is None for p in model.parameters())
    least = raised.value.least_bytes
    planned = planner.compile(model, least, **CHEAP)
    for _ in range(2):
        assert_keeps_to(least, run(model, planned, x))
    with pytest.raises(planner.BudgetError):
        planner.compile(model, least * 9 // 10, **CHEAP)(x)


def test_the_batches_of_earlier_steps_do_not_count_on_a_cpu():
    planned, peaks = planner.compile(model := Stack(), "1GiB", **CHEAP), set()
    for batch in [rows() for _ in range(4)]:
        planned(batch).backward()
        model.zero_grad()
        peaks.add(planned.peak_bytes)
    assert len(peaks) == 1


@pytest.mark.parametrize("budget", ["auto", "1GiB"])
def test_an_ample_budget_repeats_nothing(budget):
    planned = planner.compile(Stack(depth=2), budget, **CHEAP)
    assert planned.plan is None
    planned(rows()).backward()
    assert planner.verify(planned.trace, planned.plan).recomputed_ops == 0
    assert planned.overhead == 0


@pytest.mark.slow
def test_varying_lengths_take_two_compiles_and_few_plans():
    from torch._dynamo.testing import CompileCounterWithBackend

    model, counter, budget = Stack(), CompileCounterWithBackend("aot_eager"), 4 * 2**20
    planned, plain = planner.compile(model, budget, backend=counter), torch.compile(model, **CHEAP)
    traces = set()
    for length in (700, 1024, 1000, 950, 300, 1010, 700):
        measured = run(model, planned, rows(length))
        assert_keeps_to(budget, measured)
        assert_same_bits(measured, run(model, plain, rows(length)))
        traces.add(planned.trace)
    assert counter.frame_count == 2
    assert len(traces) <= 4
    with pytest.raises(planner.BudgetError):
        planned(rows(8192))
    assert_keeps_to(budget, run(model, planned, rows(1024)))


def test_accumulated_gradients_and_optimizer_state_count():
    model, x = Stack(), rows(256)
    optimizer, weights = torch.optim.AdamW(model.parameters()), held_bytes(model)
    planned = planner.compile(model, 3 * 2**19, optimizer=optimizer, **CHEAP)
    for step in range(3):
        measured = run(model, planned, x, keep_gradients=True)
        assert measured.peak + 2 * weights <= 1.02 * planned.budget_bytes
        if step:  # the first keeps only checkpoints
            assert planned.peak_bytes == pytest.approx(measured.peak + 2 * weights, rel=0.02)
    optimizer.step()
    optimizer.zero_grad()
    measured = run(model, planned, x)
    assert planned.peak_bytes == pytest.approx(measured.peak + 2 * weights, rel=0.02)


def test_room_is_left_for_a_loss_that_the_caller_computes():
    model = torch.nn.Sequential(Stack().first, torch.nn.Linear(32, 200))
    x, labels = rows(), torch.randint(200, (1024,))
    planned = planner.compile(model, 5 * 2**20, **CHEAP)
    for _ in range(2):
        loss_of = lambda x, y: torch.nn.functional.cross_entropy(planned(x), y)  # noqa: E731
        assert_keeps_to(5 * 2**20, run(model, loss_of, x, labels))


def test_a_function_counts_the_weights_that_it_reaches():
    class Holder:
        model = Stack()

    @planner.compile(budget="50%", **CHEAP)
    def loss_of(x):
        return Holder.model(x)

    x = rows(256)
    plain = run(Holder.model, torch.compile(Holder.model, **CHEAP), x)
    for _ in range(2):
        assert_keeps_to(plain.peak / 2, run(Holder.model, loss_of, x))
    assert loss_of.trace.external_bytes(1) == held_bytes(Holder.model, x)
    assert "overhead" in repr(loss_of)


@pytest.mark.parametrize("between", [None, graph_break])
def test_a_fast_link_takes_the_place_of_repeats(between):
    model, x = Stack(between=between), rows()
    plain = run(model, torch.compile(model, **CHEAP), x)
    repeating = planner.compile(model, "50%", **CHEAP)
    offloading = planner.compile(model, "50%", link="1TB/s", host_budget="4MiB", **CHEAP)
    run(model, repeating, x)
    for _ in range(2):
        measured = run(model, offloading, x)
        assert_keeps_to(0.5 * plain.peak, measured)
        assert_same_bits(measured, plain)
    assert 0 < planner.verify(offloading.trace, offloading.plan).host_bytes <= 4 * 2**20
    assert offloading.overhead < repeating.overhead


def test_a_convolution_whose_workspace_is_the_floor_is_split():
    torch.manual_seed(0)
    model, x = torch.nn.Conv2d(3, 4, 7).double(), torch.randn(8, 3, 40, 40).double()

    def loss_of(x):
        return model(x).square().mean()

    plain = run(model, torch.compile(loss_of, **CHEAP), x)
    planned = planner.compile(loss_of, "50%", **CHEAP)
    measured = run(model, planned, x)
    assert_keeps_to(plain.peak / 2, measured)
    torch.testing.assert_close(measured.numbers, plain.numbers)
    assert planned.is_split
    with pytest.raises(planner.BudgetError):
        planner.compile(loss_of, "50%", split=False, **CHEAP)(x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": "lots"}, "not a size"),
        ({"budget": 0.5}, "not a whole number of bytes"),
        ({"link": "25Gb/s"}, "bits"),
        ({"host_budget": "1GiB"}, "needs link"),
        ({"optimizer": "adam"}, "optimizer must be"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises(planner.InputError, match=message):
        planner.compile(torch.sin, **arguments)


@pytest.mark.parametrize("version", ["2.10.0+cu128", "2.15.0a0+git", "3.0.0"])
def test_a_pytorch_that_was_never_tried_is_refused(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(planner.InputError, match=r"2\.11 to 2\.14, not of"):
        planner.compile(torch.sin)


def test_the_optimizers_temporaries_count_and_a_few_parameters_at_a_time_give_its_bits():
    def trained(budget=None):
        torch.manual_seed(0)
        model, x = (
            torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(12))),
            torch.ones(2, 128),
        )
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        compiled = planner.compile(model, budget, optimizer=optimizer, **CHEAP) if budget else model
        compiled(x).sum().backward()
        return held_bytes(model) + peak(optimizer.step), list(model.parameters())

    plain_peak, expected = trained()
    highest, found = trained(plain_peak * 9 // 10)
    assert highest <= plain_peak * 9 // 10
    assert all(map(torch.equal, found, expected))


def test_a_kernel_that_cannot_be_tried_on_fake_types_still_gets_room():
    """Fake tensors give batch norm's saved statistics the wrong type under a CPU's autocast."""
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 16, 1), torch.nn.BatchNorm2d(16), torch.nn.ReLU()
    )
    x = torch.randn(8, 3, 32, 32).contiguous(memory_format=torch.channels_last)

    @torch.autocast("cpu", torch.bfloat16)
    def loss(x):
        return model(x).sum()

    with pytest.raises(planner.BudgetError) as raised:
        planner.compile(loss, 1, **CHEAP)(x)
    least = raised.value.least_bytes
    assert_keeps_to(least, run(model, planner.compile(loss, least, **CHEAP), x))
