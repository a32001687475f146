"""Programs that change state, branch, or use autograd in less usual ways."""

import copy
import gc
import io
import weakref

import pytest

import planner

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.support.compiling import (  # noqa: E402
    CHEAP,
    WIDTH,
    Stack,
    assert_keeps_to,
    assert_same_bits,
    rows,
    run,
)
from tests.support.torch_memory import allocations  # noqa: E402


def test_running_statistics_and_the_generator_advance_once_a_call():
    def trained(compile_model):
        model = Stack(between=nn.BatchNorm1d(WIDTH))
        compiled = compile_model(model)
        runs = [run(model, compiled, rows()) for _ in range(2)]
        return runs[1], [*model.buffers(), torch.rand(3)]

    plain = trained(lambda model: torch.compile(model, **CHEAP))
    planned = trained(lambda model: planner.compile(model, "45%", **CHEAP))
    assert_same_bits(planned[0], plain[0])
    assert all(map(torch.equal, planned[1], plain[1]))


@pytest.mark.parametrize(
    ("writer", "size"), [("graph", 1), ("later graph", 1024), ("eager", 1), ("caller", 1024)]
)
def test_no_read_is_repeated_past_a_write(writer, size):
    model = Stack()

    def write(shift):
        shift[:1].add_(1)

    def function(x, shift):
        hidden = model.first((x + shift).sin())
        if writer == "later graph":
            torch._dynamo.graph_break()
        if writer != "caller":
            (torch.compiler.disable(write) if writer == "eager" else write)(shift)
        return model.second(hidden).square().mean()

    def loss_with(compiled):
        def loss_of(x):
            shift = torch.ones(size, WIDTH)
            loss = compiled(x, shift)
            if writer == "caller":
                write(shift)
            assert shift[0, 0] == 2
            return loss

        return loss_of

    plain = run(model, loss_with(torch.compile(function, **CHEAP)), rows())
    planned = planner.compile(function, "50%", **CHEAP)
    for _ in range(2):
        assert_same_bits(run(model, loss_with(planned), rows()), plain)


@pytest.mark.parametrize("eager", [False, True])
def test_a_weight_that_the_call_changes_later_is_read_as_it_was(eager):
    def last_run(compile_function):
        model, mix = Stack(depth=2), nn.Parameter(torch.eye(WIDTH))

        def decay():
            mix.data.mul_(0.5)  # through `data`, which autograd does not notice

        def function(x):
            hidden = model.first(x @ mix)  # autograd does not save `mix`, as `x` needs no gradient
            torch._dynamo.graph_break()
            (torch.compiler.disable(decay) if eager else decay)()
            return model.second(hidden).square().mean()

        compiled = compile_function(function)
        return [run(model, compiled, rows()) for _ in range(2)]

    plain = last_run(lambda function: torch.compile(function, **CHEAP))
    for ours, theirs in zip(
        last_run(lambda f: planner.compile(f, "70%", **CHEAP)), plain, strict=True
    ):
        assert_same_bits(ours, theirs)


def test_a_result_may_be_changed_in_place_but_a_weight_may_not():
    model = Stack().first

    def loss_with(compiled):
        return lambda x: compiled(x)[0].mul_(2).sum()

    def function(x):
        early = model(x)
        return early, model(early + 1)

    planned = planner.compile(function, "60%", **CHEAP)
    plain = run(model, loss_with(torch.compile(function, **CHEAP)), rows())
    for _ in range(2):
        assert_same_bits(run(model, loss_with(planned), rows()), plain)
    loss = planned(rows())[1].sum()
    with torch.no_grad():
        model[0].up.bias.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_call_that_takes_another_branch_is_planned_anew():
    model, longer = Stack(), torch.zeros(())

    def function(x):
        x = model.first(x)
        if longer.item():
            x = model.second(model.second(x))
        return model.second(x).square().mean()

    budget = 3 * 2**20
    planned, plain = planner.compile(function, budget, **CHEAP), torch.compile(function, **CHEAP)
    for branch in (0, 0, 1, 1, 0):
        longer.fill_(branch)
        measured = run(model, planned, rows())
        assert_keeps_to(budget, measured)
        assert_same_bits(measured, run(model, plain, rows()))


def twice_retained(compiled, x):
    loss = compiled(x)
    loss.backward(retain_graph=True)
    return loss


USES = {
    "two forward passes": lambda compiled, x: compiled(x) + compiled(x * 2),
    "retained graph": twice_retained,
    "inside a checkpoint": lambda compiled, x: checkpoint(compiled, x, use_reentrant=False),
}


@pytest.mark.parametrize("use", USES)
def test_it_is_differentiated_as_the_original_is(use):
    model, x = Stack(), rows()
    plain = run(model, lambda x: USES[use](torch.compile(model, **CHEAP), x), x)
    planned = planner.compile(model, "50%", **CHEAP)
    for _ in range(2):
        assert_same_bits(run(model, lambda x: USES[use](planned, x), x), plain)


@pytest.mark.slow
def test_a_function_may_run_the_whole_step():
    def trained(compile_step):
        model = Stack(depth=2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x):
            for _ in range(2):
                model(x).backward()
            optimizer.step()
            optimizer.zero_grad()

        compiled = compile_step(step)
        for _ in range(2):
            compiled(rows())
        return list(model.parameters())

    plain = trained(lambda step: torch.compile(step, **CHEAP))
    assert all(
        map(torch.equal, trained(lambda step: planner.compile(step, "1GiB", **CHEAP)), plain)
    )


@pytest.mark.slow
def test_a_model_with_checkpoints_of_its_own_and_the_eager_back_end():
    model = Stack()

    def function(x):
        return model.second(checkpoint(model.first, x, use_reentrant=False)).square().mean()

    plain = run(model, function, rows())
    for backend in ("aot_eager", "eager"):
        planned = planner.compile(function, 3 * 2**20, backend=backend)
        for _ in range(2):
            measured = run(model, planned, rows())
            assert_keeps_to(planned.budget_bytes, measured)
            torch.testing.assert_close(measured.numbers, plain.numbers)


def test_a_forward_pass_with_no_backward_leaves_nothing_behind():
    from planner.training.runtime.transfers import HostCopy

    planned, x = planner.compile(Stack(), "50%", link="1TB/s", **CHEAP), rows()
    planned(x).backward()
    loss = planned(x)
    copies = [weakref.ref(found) for found in gc.get_objects() if type(found) is HostCopy]
    gc.disable()
    try:
        del loss
        assert copies and not any(reference() for reference in copies)
    finally:
        gc.enable()
    assert sum(allocations(lambda: planned(x).item())) == 0


def test_the_module_is_the_plain_one_to_everything_that_saves_or_inspects_it():
    model = Stack(depth=2)
    planned = planner.compile(model, "1GiB", **CHEAP)
    assert isinstance(planned, Stack) and "forward" not in vars(model)
    assert list(planned.state_dict()) == list(model.state_dict())
    assert not planned.eval().training and not model.training
    with torch.no_grad():
        assert torch.equal(planned(rows()), model(rows()))

    file = io.BytesIO()
    torch.save(planned, file)
    assert type(torch.load(io.BytesIO(file.getvalue()), weights_only=False)) is Stack
    twin = copy.deepcopy(planned)
    twin(rows()).backward()
    assert twin.plan is not None and planned.plan is None
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.slow
def test_sizes_that_depend_on_data_run_between_graphs_or_are_refused():
    model, x = Stack(between=lambda x: x[x[:, 0] > -1]), rows()
    plain = run(model, torch.compile(model, **CHEAP), x)
    measured = run(model, planner.compile(model, "60%", **CHEAP), x)
    assert_keeps_to(0.6 * plain.peak, measured)
    assert_same_bits(measured, plain)
    torch.compiler.reset()
    with pytest.raises(planner.InputError, match="depend on data"):
        planner.compile(model, "60%", fullgraph=True, **CHEAP)(x)


def with_wide_eager_code(activation):
    wide = nn.Sequential(nn.Linear(WIDTH, 16 * WIDTH), activation, nn.Linear(16 * WIDTH, WIDTH))
    wide.forward = torch.compiler.disable(wide.forward)
    model = Stack(depth=8, between=wide)
    return model, run(model, torch.compile(model, **CHEAP), rows()).peak


def test_eager_code_with_simple_gradients_takes_no_more_room_than_it_needs():
    model, plain = with_wide_eager_code(nn.Tanh())
    planned = planner.compile(model, "80%", **CHEAP)
    for _ in range(2):
        assert_keeps_to(0.8 * plain, run(model, planned, rows()))


def test_the_room_left_for_a_gradients_formula_does_not_inflate_a_share():
    model, plain = with_wide_eager_code(nn.Softsign())
    planned = planner.compile(model, "1GiB", **CHEAP)
    measured = run(model, planned, rows())
    assert_keeps_to(planned.peak_bytes, measured)
    assert planned.plain_peak_bytes <= plain


def test_python_runs_once_in_a_call_whose_head_is_then_split():
    model, calls = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2000)), []

    def function(x):
        calls.append(len(x))
        return model(x).logsumexp(-1).mean()

    planned = planner.compile(function, "4MiB", **CHEAP)
    planned(rows()).backward()
    assert planned.is_split and calls == [1024]


def test_a_fused_step_between_a_call_and_its_backward_pass_is_an_error():
    model = Stack(depth=2)
    planned, optimizer = (
        planner.compile(model, "1GiB", **CHEAP),
        torch.optim.SGD(model.parameters(), 1, fused=True),
    )
    planned(rows()).backward()
    loss = planned(rows())
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_backward_pass_reads_a_buffer_as_it_was_before_the_call_wrote_it():
    layer = nn.Linear(WIDTH, WIDTH)

    def function(x, scales):
        loss = (layer(x) * (scales[1] + 1)).sin().sum()
        scales[1].add_(1)
        return loss

    planned = planner.compile(function, "1GiB", **CHEAP)
    runs = [run(layer, f, rows(), torch.ones(2, WIDTH)) for f in (planned, function)]
    assert_same_bits(*runs)


def test_a_repeat_that_draws_other_numbers_is_an_error():
    from planner.training.tensors import Draw

    draw = Draw("cpu")
    torch.rand(1)  # as another thread would
    draw.first(torch.rand(8))
    with pytest.raises(RuntimeError, match="another thread drew"):
        for _ in draw.repeats():
            draw.matches(torch.rand(8))
