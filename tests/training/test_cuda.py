"""Inductor's CUDA code with computed values: the bits of `torch.compile`, at a tight budget."""

import pytest

import planner

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch import nn  # noqa: E402

from tests.stand_in import ordering  # noqa: E402
from tests.support.budgets import least_for, peak_of, within  # noqa: E402
from tests.support.compiling import CHEAP, Stack, rows  # noqa: E402
from tests.support.language_models import decoder, texts  # noqa: E402

pytestmark = pytest.mark.cuda


def next_tokens(model):
    return model, {"input_ids": texts(2, 64, 64), "labels": texts(2, 64, 64)}


def t5():
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_heads": 2, "num_layers": 1}
    config = transformers.T5Config(
        vocab_size=64, decoder_start_token_id=0, use_cache=False, **sizes
    )
    return next_tokens(transformers.T5ForConditionalGeneration(config).train())


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[2])
    batch = {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.zeros(4, dtype=torch.long)}
    return transformers.ResNetForImageClassification(config).train(), batch


FAMILIES = {
    "gpt2": lambda: next_tokens(decoder("gpt2", words=64)),
    "llama": lambda: next_tokens(decoder(words=64, dtype=torch.bfloat16)),
    "t5": t5,
    "resnet": resnet,
    "mixtral": lambda: next_tokens(decoder("mixtral", 1, words=64)),
}


def two_steps(model, compiled, loss_of):
    """The losses and gradients of each. A plan is made in the first, and followed in the second."""
    found = []
    for seed in range(2):
        torch.manual_seed(seed)
        loss = loss_of(compiled)
        loss.backward()
        found += [
            loss.detach().cpu(),
            *(w.grad.cpu() for w in model.parameters() if w.grad is not None),
        ]
        del loss
        model.zero_grad()
    return found


def assert_same_bits_when_tight(model, loss_of, **options):
    """Returns the planned model."""
    plain_peak, expected = peak_of(
        lambda: two_steps(model, torch.compile(model, **options), loss_of)
    )

    def planned(budget):
        return planner.compile(model, budget, split=False, **options)

    least = least_for(lambda budget: two_steps(model, planned(budget), loss_of))
    model.zero_grad()
    compiled = planned(budget := min(least, plain_peak - 1))
    with within(budget, capped=False):
        found = two_steps(model, compiled, loss_of)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return compiled


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in ("t5", "llama"))) for n in FAMILIES]
)
def test_each_family_gives_the_bits_of_torch_compile(name):
    torch.manual_seed(0)
    model, batch = FAMILIES[name]()
    batch = {key: value.cuda() for key, value in batch.items()}
    planned = assert_same_bits_when_tight(model.cuda(), lambda m: m(**batch).loss)
    assert planned.overhead > 0


class Biased(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 48) for _ in range(2))
        self.distances = nn.Parameter(torch.randn(256))

    def forward(self, x):
        from torch.nn.attention.flex_attention import flex_attention

        for layer in self.layers:
            table = self.distances.tanh()
            query, key, value = layer(x)[None, None].chunk(3, -1)
            attended = flex_attention(
                query, key, value, lambda s, b, h, q, k, t=table: s + t[q - k + 128]
            )
            x = x + attended[0, 0]
        return x.square().mean()


def test_a_kernel_that_adds_to_an_input_is_known_to_write_it():
    x = torch.randn(128, 16, device="cuda")
    assert_same_bits_when_tight(Biased().cuda(), lambda model: model(x))


@pytest.mark.parametrize("way", ["a descriptor", "a parameter named as an input"])
def test_a_triton_kernel_of_the_users_is_known_to_write(way):
    from tests.support.own_kernels import Doubling

    x = rows(256).cuda()
    assert_same_bits_when_tight(Stack(dropout=0, between=Doubling(way)).cuda(), lambda m: m(x))


def test_another_librarys_operator_is_repeated_with_the_numbers_that_it_drew():
    @torch.library.custom_op("elsewhere::widened", mutates_args=())
    def widened(x: torch.Tensor) -> torch.Tensor:
        return x.repeat(1, 16) * torch.rand(len(x), 1, device=x.device)

    widened.register_fake(lambda x: x.new_empty(len(x), 16 * x.shape[1]))

    class Model(nn.ModuleList):
        def forward(self, x):
            for layer in self:
                x = x + layer(widened(x.detach()))
            return x.square().mean()

    x = rows().cuda()
    model = Model(nn.Linear(512, 32) for _ in range(4)).cuda()
    planned = assert_same_bits_when_tight(model, lambda m: m(x), **CHEAP)
    steps = [planned.trace.ops.names[op] for op in planned.plan.schedule]
    assert steps.count("elsewhere::widened") > 4


@pytest.mark.parametrize("stream", [False, True], ids=["default stream", "own stream"])
def test_offloading_waits_for_each_copy_and_pins_no_more_than_it_may(stream):
    model, x, limit = Stack(depth=6).cuda(), rows(2100).cuda(), 3 * 2**20 + 2**19
    plain_peak, expected = peak_of(lambda: two_steps(model, model, lambda m: m(x)))
    options = {"link": "10TB/s", "host_budget": limit, "split": False, **CHEAP}
    planned = planner.compile(model, budget := plain_peak // 2, **options)
    torch.cuda.synchronize()
    with (
        torch.cuda.stream(torch.cuda.Stream() if stream else None),
        within(budget, capped=False),
        ordering.checked(),
    ):
        found = two_steps(model, planned, lambda m: m(x))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert planned.plan.transfers
    assert 0 < torch.cuda.host_memory_stats()["allocated_bytes.peak"] <= limit


def test_a_sum_over_parts_is_as_exact_as_one_product():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 64)).cuda().bfloat16()
    x, weights = torch.randn(2048, 16).cuda().bfloat16(), torch.randn(2048, 64).cuda().bfloat16()

    def gradient(model, budget=None):
        compiled = planner.compile(model, budget, **CHEAP) if budget else model
        (compiled(x) * weights).sum().backward()
        found, model[1].weight.grad = model[1].weight.grad.cpu().double(), None
        model.zero_grad()
        return found

    exact = weights.cpu().double().T @ model[0](x).detach().cpu().double()
    whole, split = gradient(model), gradient(model, least_for(lambda b: gradient(model, b)))
    assert (split - exact).norm() <= 1.05 * (whole - exact).norm()
