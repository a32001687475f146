from functools import cache

import pytest

import planner
from planner.passes import apply_passes, as_recorded
from planner.passes.splitting import in_parts, splittable
from tests.support.corpus import ROOT
from tests.support.traces import tiny

torch = pytest.importorskip("torch")
functional = torch.nn.functional

BATCH, LENGTH, WIDTH, WORDS = 4, 12, 8, 101


class Head:
    """A small body and an output projection in float64, with labels ignored unevenly."""

    def __init__(self):
        torch.manual_seed(0)
        self.x = torch.randn(BATCH, LENGTH, 5, dtype=torch.float64)
        self.body, self.weight, self.bias = (
            torch.randn(shape, dtype=torch.float64, requires_grad=True)
            for shape in [(WIDTH, 5), (WORDS, WIDTH), (WORDS,)]
        )
        self.labels = torch.randint(WORDS, (BATCH, LENGTH))
        self.labels[0], self.labels[2, :7] = -100, -100
        self.token_weights = torch.rand(BATCH * LENGTH, dtype=torch.float64)
        self.class_weights = torch.rand(1, WORDS, dtype=torch.float64)
        self.tensors = list(vars(self).values())

    def logits(self):
        return functional.linear(
            functional.linear(self.x, self.body).tanh(), self.weight, self.bias
        )

    def entropy(self, logits, **options):
        return functional.cross_entropy(logits.view(-1, WORDS), self.labels.view(-1), **options)

    def shifted(self):
        logits = self.logits()[:, :-1].reshape(-1, WORDS)
        return functional.cross_entropy(logits, self.labels[:, 1:].reshape(-1))

    def written_out(self):
        logits = self.logits()
        chosen = logits.gather(2, self.labels.clamp(min=0).unsqueeze(2)).squeeze(2)
        return (logits.exp().sum(2).log() - chosen).mean()

    def wide_mlp(self):
        inner = functional.gelu(self.logits())
        return ((inner * inner.sigmoid()) @ self.weight).square().mean()


LOSSES = {
    "mean": lambda head: head.entropy(head.logits()),
    "sum": lambda head: head.entropy(head.logits(), reduction="sum") / 7,
    "scaled loss": lambda head: head.entropy(head.logits()) * 1024,
    "soft cap": lambda head: head.entropy((head.logits() / 3).tanh() * 3),
    "in place": lambda head: head.entropy(head.logits().mul_(0.5)),
    "smoothing": lambda head: head.entropy(head.logits(), label_smoothing=0.1),
    "class weights": lambda head: head.entropy(head.logits(), weight=head.class_weights[0]),
    "token weights": lambda h: (h.entropy(h.logits(), reduction="none") * h.token_weights).sum(),
    "square": lambda head: head.logits().square().mean(),
    "shifted": Head.shifted,
    "written out": Head.written_out,
    "wide mlp": Head.wide_mlp,
}


def recorded(head, loss_of):
    with planner.Tape() as tape:
        loss = loss_of(head)
        loss.backward()
    return tape.trace, [loss.detach(), head.body.grad, head.weight.grad, head.bias.grad]


def widest(trace):
    made = (trace.producer >= 0) & (trace.buffers.view_of < 0)
    return int(trace.buffers.size[made].max())


@pytest.mark.parametrize("parts", [3, 8])
@pytest.mark.parametrize("name", LOSSES)
def test_the_parts_give_the_unsplit_loss_and_gradients(name, parts):
    from tests.support.interpreter import evaluate, sources_by_shape

    head = Head()
    trace, expected = recorded(head, LOSSES[name])
    split = in_parts(trace, parts)
    assert widest(split) <= widest(trace) / 2
    assert split.cost > trace.cost
    results = evaluate(split, sources_by_shape(split, head.tensors)).values()
    for wanted in expected:
        [got] = [result for result in results if result.numel() == wanted.numel()]
        got = got if got.shape == wanted.shape else got.T
        torch.testing.assert_close(got.reshape(wanted.shape), wanted, rtol=1e-11, atol=1e-11)
    planner.replay(split, planner.solve(split))


@pytest.mark.parametrize("name", ["mean", "sum", "soft cap", "token weights", "smoothing"])
def test_each_part_of_a_loss_runs_backward_before_the_next_begins(name):
    trace, _ = recorded(Head(), LOSSES[name])
    names = in_parts(trace, 4).ops.names
    softmaxes = [name for name in names if "softmax" in name]
    assert softmaxes == ["_log_softmax", "_log_softmax_backward_data"] * 4
    assert names.count("addmm_") == 3  # the weight's gradient, summed in place


@pytest.mark.parametrize(
    "mix",
    [
        lambda logits: functional.batch_norm(logits.view(-1, WORDS), None, None, training=True),
        lambda logits: logits.view(-1, WORDS).softmax(0),
        lambda logits: logits.view(-1, WORDS).cumsum(0),
    ],
    ids=["batch norm", "softmax over rows", "cumsum over rows"],
)
def test_what_mixes_rows_stays_whole(mix):
    from tests.support.interpreter import evaluate, sources_by_shape

    head = Head()
    trace, [loss, *_] = recorded(head, lambda head: head.entropy(mix(head.logits())))
    split = in_parts(trace, 4)
    for name in ("native_batch_norm", "_softmax", "cumsum"):
        assert split.ops.names.count(name) == trace.ops.names.count(name)
    [got] = [
        t for t in evaluate(split, sources_by_shape(split, head.tensors)).values() if not t.dim()
    ]
    torch.testing.assert_close(got, loss)


def test_logits_that_the_program_keeps_stay_whole():
    kept = []
    trace, _ = recorded(Head(), lambda head: head.entropy(kept.append(head.logits()) or kept[0]))
    split = in_parts(trace, 4)
    assert widest(split) == widest(trace)
    assert split.buffers.keep.sum() == trace.buffers.keep.sum()


def test_a_trace_without_shapes_is_left_as_it_is_with_a_note():
    trace = planner.load(ROOT / "tests/fixtures/version1.trace.json")
    split = apply_passes(trace, ["split"], budget="50%")
    assert split.digest == trace.digest
    assert "lacks the shapes" in split.notes[-1]
    assert len(splittable(tiny())) == 0


@cache
def bundled(name):
    return planner.load(ROOT / f"traces/{name}-train.json")


def test_a_tighter_budget_takes_more_parts_and_an_ample_one_none():
    trace = bundled("gpt2")
    ample, loose, tight = (apply_passes(trace, ["split"], b) for b in ("101%", "75%", "30%"))
    assert ample.digest == trace.digest
    assert 1 < loose.source["split"][0]["parts"] < tight.source["split"][0]["parts"]
    assert as_recorded(tight) == (trace.live_bytes, trace.cost)
    assert as_recorded(apply_passes(tight, ["forward-only"])).cost < trace.cost / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "budget", "most"),
    [
        ("gpt2", "30%", 1),
        ("qwen-lora", "30%", 1),
        ("llama", "50%", 1),
        ("gpt2", "52%", 0.22 / 2),
        ("qwen-lora", "63%", 0.29 / 2),
        ("llama", "67%", 0.20 / 2),
    ],
)
def test_language_models_get_below_their_logits(name, budget, most):
    """The last three are block checkpointing's memory, and half of its overhead on an H100."""
    trace = bundled(name)
    split = apply_passes(trace, ["split"], budget)
    figures = planner.verify(split, planner.solve(split, "joint", budget))
    assert (split.cost + figures.recompute_cost) / trace.cost - 1 < most


def test_nothing_is_split_where_recomputation_alone_is_cheaper():
    """A quick search makes the split of BERT's MLPs look better than it is, this near its floor."""
    assert "split" not in apply_passes(bundled("bert"), ["split"], "28%").source
