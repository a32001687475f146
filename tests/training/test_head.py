"""Splitting the output projection and its loss."""

import pytest

import planner

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.functional import cross_entropy  # noqa: E402

from tests.support.compiling import CHEAP, assert_keeps_to, assert_same_bits, run  # noqa: E402

WORDS = 1000


class Model(nn.Module):
    def __init__(self, loss_of):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS)
        self.head.weight, self.loss_of = self.embedding.weight, loss_of

    def forward(self, tokens, labels):
        logits = self.head(self.embedding(tokens).tanh())
        return self.loss_of(logits, labels), logits


def batch(length=64):
    tokens = torch.randint(WORDS, (4, length), generator=torch.Generator().manual_seed(0))
    labels = tokens.roll(1)
    labels[0], labels[2, :40] = -100, -100
    return tokens, labels


def plain_loss(logits, labels, **options):
    return cross_entropy(logits.float().view(-1, logits.size(-1)), labels.view(-1), **options)


LOSSES = {
    "scaled loss": lambda logits, labels: plain_loss(logits, labels) * 1024,
    "soft cap": lambda x, y: plain_loss(torch.tanh(x / 3) * 3, y, label_smoothing=0.1),
    "shifted": lambda x, y: cross_entropy(
        x[:, :-1].flatten(0, 1), y[:, 1:].flatten(), reduction="sum"
    ),
    "token weights": lambda x, y: (plain_loss(x, y, reduction="none") * y.view(-1).sin()).sum(),
}


def loss_only(model):
    return lambda *batch: model(*batch)[0]


def assert_close(measured, plain):
    for ours, theirs in zip(measured.numbers, plain.numbers, strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


@pytest.mark.parametrize("name", LOSSES)
def test_a_split_head_fits_where_the_logits_do_not(name):
    model = Model(LOSSES[name])
    plain = run(model, loss_only(model), *batch())
    budget = 4 * 64 * WORDS * 4  # the logits alone
    planned = planner.compile(model, budget, **CHEAP)
    for _ in range(2):
        measured = run(model, loss_only(planned), *batch())
        assert_keeps_to(budget, measured)
        assert_close(measured, plain)
    assert planned.is_split


@pytest.mark.slow
def test_with_inductor_the_parts_are_compiled_too():
    model = Model(LOSSES["soft cap"])
    planned = planner.compile(model, "1MiB")
    planned(*batch())[0].backward()  # as a user's first call is, with no profiler running
    model.zero_grad()
    measured = run(model, loss_only(planned), *batch())
    assert_keeps_to(2**20, measured)
    assert_close(measured, run(model, loss_only(model), *batch()))


def test_it_splits_only_where_that_helps_and_is_allowed():
    model = Model(plain_loss)
    ample = planner.compile(model, "1GiB", **CHEAP)
    plain = run(model, loss_only(torch.compile(model, **CHEAP)), *batch())
    assert_same_bits(run(model, loss_only(ample), *batch()), plain)
    assert not ample.is_split
    with pytest.raises(planner.BudgetError) as unsplit:
        planner.compile(model, "1%", split=False, **CHEAP)(*batch())
    with pytest.raises(planner.BudgetError) as split:
        planner.compile(model, "1%", **CHEAP)(*batch())
    least = split.value.least_bytes
    assert least < unsplit.value.least_bytes / 3
    assert_keeps_to(least, run(model, loss_only(planner.compile(model, least, **CHEAP)), *batch()))


@pytest.mark.slow
def test_lengths_may_vary_and_every_label_may_be_ignored():
    model = Model(plain_loss)
    planned = planner.compile(model, "1MiB", dynamic=True, **CHEAP)
    for length in (64, 50, 61):
        measured = run(model, loss_only(planned), *batch(length))
        assert_keeps_to(2**20, measured)
        assert_close(measured, run(model, loss_only(model), *batch(length)))
    tokens, labels = batch()
    loss, *gradients = run(model, loss_only(planned), tokens, torch.full_like(labels, -100)).numbers
    assert loss.isnan() and not any(gradient.any() for gradient in gradients)


def test_logits_are_computed_if_they_are_read():
    model = Model(plain_loss)
    planned, optimizer = (
        planner.compile(model, "1MiB", **CHEAP),
        torch.optim.SGD(model.parameters(), 1),
    )
    expected = run(model, lambda *batch: sum(part.mean() for part in model(*batch)), *batch())
    measured = run(model, lambda *batch: sum(part.mean() for part in planned(*batch)), *batch())
    assert_keeps_to(2**20, measured)
    assert_close(measured, expected)

    before = model(*batch())[1]
    loss, logits = planned(*batch())
    assert (logits.shape, logits.dtype) == (before.shape, before.dtype)
    loss.backward()
    optimizer.step()
    assert torch.equal(logits.detach().float(), before)

    logits = planned(*batch())[1]
    with torch.no_grad():
        model.head.bias.add_(1)
    with pytest.raises(RuntimeError, match="weights have changed"):
        logits.sum()


def test_a_head_whose_logits_feed_more_than_the_loss_is_right():
    model = Model(lambda logits, labels: plain_loss(logits, labels) + logits.mean(0).square().sum())
    planned = planner.compile(model, "1GiB", split=True, **CHEAP)
    assert_close(run(model, loss_only(planned), *batch()), run(model, loss_only(model), *batch()))
