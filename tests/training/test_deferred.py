"""Whatever the user's code makes of returned logits has the plain values and gradients."""

import copy
import pickle

import pytest

import planner

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

from tests.support.compiling import CHEAP, assert_keeps_to, run  # noqa: E402

WORDS, SHAPE = 1000, (4, 96)
LOGITS_BYTES = 4 * WORDS * SHAPE[0] * SHAPE[1]
TOKENS = torch.randint(WORDS, SHAPE, generator=torch.Generator().manual_seed(0))
LABELS, MASK = TOKENS.roll(1), TOKENS % 3 > 0
CLASS_WEIGHTS = torch.linspace(0.5, 2, WORDS)


def model_of(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(WORDS, 16), nn.Tanh(), nn.Linear(16, WORDS))


def chosen(logits):
    return logits[:, :-1].log_softmax(-1).gather(-1, LABELS[:, 1:, None]).squeeze(-1)


def preference(logits):
    better, worse = (chosen(logits) * MASK[:, 1:]).sum(-1).chunk(2)
    return -functional.logsigmoid(0.1 * (better - worse)).mean()


def policy(logits):
    logits = logits[:, :-1]
    logits.div_(0.7)
    picked = logits.gather(-1, LABELS[:, 1:, None]).squeeze(-1)
    chances = picked - torch.stack([row.logsumexp(-1) for row in logits])
    with torch.no_grad():
        spread = torch.distributions.Categorical(logits=logits).entropy()
    return ((chances - chances.detach()).exp() * spread).mean()


def smoothed(logits):
    from transformers.trainer_pt_utils import LabelSmoother

    return LabelSmoother(0.1)(
        {"logits": logits}, LABELS.masked_fill(~MASK, -100), shift_labels=True
    )


ROWWISE = {
    "preference": preference,
    "policy": policy,
    "smoothed": smoothed,
    "entropy": lambda x: -(x.softmax(-1) * x.log_softmax(-1)).sum(-1).mean(),
    "z-loss": lambda x: x.logsumexp(-1).square().mean(),
    "class weights": lambda x: functional.cross_entropy(
        x.transpose(1, 2), LABELS, CLASS_WEIGHTS, label_smoothing=0.1
    ),
    "masked rows": lambda x: functional.cross_entropy(x[MASK], LABELS[MASK]),
    "indexed": lambda x: (
        x.flatten(0, 1).log_softmax(1)[torch.arange(LABELS.numel()), LABELS.flatten()].sum()
    ),
    "fewer words": lambda x: (x[..., :900].amax(-1) - x[..., 3]).square().mean(),
    "by text": lambda x: x.tanh().mean((1, 2)).square().sum(),
    "top": lambda x: x.topk(3).values.sum() * (x.argmax(-1) != LABELS).float().mean(),
    "regression": lambda x: functional.mse_loss(x, CLASS_WEIGHTS.expand_as(x)),
}


def assert_close(measured, plain):
    for ours, theirs in zip(measured.numbers, plain.numbers, strict=True):
        assert (ours - theirs).norm() <= 2e-5 * theirs.norm()


@pytest.mark.parametrize("name", ROWWISE)
def test_a_rowwise_loss_outside_the_call_needs_less_than_the_logits(name):
    model, loss_of = model_of(), ROWWISE[name]
    plain = run(model, lambda x: loss_of(model(x)), TOKENS)
    planned = planner.compile(model, LOGITS_BYTES * 3 // 4, **CHEAP)
    for _ in range(2):
        measured = run(model, lambda x: loss_of(planned(x)), TOKENS)
        assert_keeps_to(planned.budget_bytes, measured)
        assert_close(measured, plain)


def test_a_divergence_between_two_planned_models_needs_less_than_either_logits():
    student, teacher = model_of(), model_of(1).requires_grad_(False)

    def loss_with(student, teacher):
        def loss_of(x):
            with torch.no_grad():
                wanted = (teacher(x) / 2).softmax(-1)
            found = (student(x) / 2).log_softmax(-1)
            return functional.kl_div(found, wanted, reduction="batchmean")

        return loss_of

    plain = run(student, loss_with(student, teacher), TOKENS)
    budget = LOGITS_BYTES * 3 // 4
    planned = [planner.compile(model, budget, **CHEAP) for model in (student, teacher)]
    for _ in range(2):
        measured = run(student, loss_with(*planned), TOKENS)
        assert_keeps_to(budget, measured)
        assert_close(measured, plain)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().sum(-1)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] * gradient[..., None]  # not the true one, on purpose


def hooked(x):
    x.register_hook(lambda gradient: 2 * gradient)
    return x.logsumexp(-1).mean()


def edited(x):
    before = x.clone()
    x[:, 0, :5] = 0
    x[1].mul_(3)
    return (x * before).mean()


def operand_changed(x):
    scale = CLASS_WEIGHTS.clone()
    y = x + scale
    scale.zero_()
    return y.logsumexp(-1).mean()


WHOLE = {
    "across rows": lambda x: x.softmax(1).square().sum(),
    "flattened": lambda x: x.flatten()[::7].sum(),
    "joined": lambda x: torch.cat([x, x.flip(0)]).logsumexp(-1).mean(),
    "reversed gradient": lambda x: Reversed.apply(x).logsumexp(-1).mean(),
    "own function": lambda x: Squared.apply(x).mean() + x.logsumexp(-1).mean(),
    "hook": hooked,
    "edited": edited,
    "operand changed": operand_changed,
    "detached": lambda x: (x * x.detach()).mean() + x.data.mean(),
    "dropout": lambda x: functional.dropout(x, 0.5).logsumexp(-1).mean(),
    "compiled": lambda x: torch.compile(lambda y: y.logsumexp(-1).mean(), **CHEAP)(x),
}


@pytest.mark.parametrize("name", WHOLE)
def test_any_other_use_has_the_plain_gradients(name):
    model = model_of()
    plain = run(model, lambda x: WHOLE[name](model(x)), TOKENS)
    planned = planner.compile(model, "1GiB", split=True, **CHEAP)
    assert_close(run(model, lambda x: WHOLE[name](planned(x)), TOKENS), plain)


READS = {
    "numpy": lambda x: torch.from_numpy(x.detach().numpy()),
    "list": lambda x: torch.tensor(x[0, :2].tolist()),
    "pickle": lambda x: pickle.loads(pickle.dumps(x.detach())),
    "deep copy": lambda x: copy.deepcopy(x.detach()),
    "last token": lambda x: x[:, -1].softmax(-1).cumsum(0),
    "one number": lambda x: torch.tensor(x[1, 2, 3].item()),
    "half": lambda x: x.half().contiguous().sort().values.float(),
    "transposed": lambda x: x.mT.contiguous().view(-1)[:5000] + 0,
}


@pytest.mark.parametrize("name", READS)
def test_logits_read_after_the_update_are_those_of_the_call(name):
    model = model_of()
    expected, optimizer = (
        READS[name](model(TOKENS)),
        torch.optim.AdamW(model.parameters(), 1, fused=True),
    )
    logits = planner.compile(model, "1GiB", split=True, **CHEAP)(TOKENS)
    logits.logsumexp(-1).mean().backward()
    optimizer.step()
    torch.testing.assert_close(READS[name](logits), expected, atol=2e-3, rtol=0)


def test_comparing_with_whole_logits_of_the_users_is_no_budget_error():
    model = model_of()
    whole = model(TOKENS).detach()
    logits = planner.compile(model, whole.nbytes, **CHEAP)(TOKENS)
    logits.logsumexp(-1).mean().backward()
    assert (logits.detach() - whole).abs().max() < 1e-4


def test_a_write_through_data_is_an_error_and_no_wrong_value():
    model = model_of()
    logits = planner.compile(model, "1GiB", split=True, **CHEAP)(TOKENS)
    logits.logsumexp(-1).mean().backward()
    model[2].weight.data -= 1e-3 * model[2].weight.grad
    with pytest.raises(RuntimeError, match="weights have changed"):
        logits + 0
