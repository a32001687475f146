"""optnet's standard: outputs unchanged, gradients within 1e-6, memory no larger, and undoable."""

import copy
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

import planner
from tests.stand_in.fixture import uses_real_gpu
from tests.support.awkward_networks import AWKWARD
from tests.support.torch_memory import peak
from traces import networks


def images(batch, side):
    return lambda: torch.randn(batch, 3, side, side, requires_grad=True)


def tokens(batch=4):
    return torch.randint(200, (batch, 64))


class Pretrained(torch.nn.Module):
    """Code that we did not write, with random weights."""

    def __init__(self, family):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        sizes = {"vocab_size": 200, "num_hidden_layers": 4, "num_attention_heads": 4}
        if family == "gpt2":
            config = transformers.GPT2Config(n_embd=64, bos_token_id=0, eos_token_id=0, **sizes)
            self.model = transformers.GPT2LMHeadModel(config)
        else:
            config = transformers.BertConfig(hidden_size=64, intermediate_size=256, **sizes)
            self.model = transformers.BertForMaskedLM(config)

    def forward(self, ids):
        result = self.model(ids, attention_mask=torch.ones_like(ids), labels=ids)
        return result.loss, result.logits


def case(name, build, batch, *, budget=None, device="cpu", slow=False):
    # The stand-in lacks cuDNN's recurrent layers.
    needs = pytest.mark.gpu if name == "Recurrent" else pytest.mark.cuda
    marks = [pytest.mark.slow] * slow + [needs] * (device == "cuda")
    return pytest.param(build, batch, budget, device, id=f"{name}-{device}", marks=marks)


def resnets():
    for depth in (20, 32, 56, 110):
        for name, preactivation in [("resnet", False), ("preresnet", True)]:
            build = partial(networks.resnet, depth, preactivation=preactivation)
            slow = depth > 20 or preactivation
            yield case(f"{name}{depth}", build, images(8, 32), budget="70%", slow=slow)


# cuDNN's workspace grows with the batch, so on a GPU it takes depth for activations to outweigh it.
DEPTH, IMAGES, TEXTS = (56, 256, 512) if uses_real_gpu() else (8, 16, 4)
CASES = [
    case("alexnet", networks.alexnet, images(4, 224), slow=True),
    case("vgg-a", networks.vgg_a, images(2, 224), slow=True),
    case("googlenet", networks.googlenet, images(4, 224), budget="80%", slow=True),
    case("narrow-vgg-a", partial(networks.vgg_a, 10, 32, 32), images(2, 32)),
    *resnets(),
    case("unet", partial(networks.UNet, width=4, levels=3), images(4, 32), budget="80%"),
    case("lstm", partial(networks.UnrolledLSTM, 200, 32), lambda: tokens()[:, :12]),
    case("gpt2", partial(Pretrained, "gpt2"), tokens, budget="60%"),
    case("bert", partial(Pretrained, "bert"), tokens, budget="60%", slow=True),
    *(case(kind.__name__, kind, images(4, 16)) for kind in AWKWARD),
    case(
        "resnet", partial(networks.resnet, DEPTH), images(IMAGES, 32), budget="60%", device="cuda"
    ),
    case("gpt2", partial(Pretrained, "gpt2"), partial(tokens, TEXTS), budget="60%", device="cuda"),
    *(case(kind.__name__, kind, images(4, 16), device="cuda") for kind in AWKWARD[-3:]),
]
every_network = pytest.mark.parametrize(("build", "batch", "budget", "device"), CASES)
repeatable_kernels = torch.backends.cudnn.flags(enabled=True, deterministic=True)


def trainer(network):
    def train(x):
        network.zero_grad()
        x.grad = None
        outputs = tree_leaves(network(x))
        sum(output.square().mean() for output in outputs).backward()
        return [output.detach() for output in outputs]

    return train


def assert_trains_alike(step, network, reference, x):
    results = []
    for run, model in [(step, network), (trainer(reference), reference)]:
        torch.manual_seed(1)
        outputs = run(x)
        results.append((outputs, list(model.buffers()), [t.grad for t in (x, *model.parameters())]))
    torch.testing.assert_close(results[0][:2], results[1][:2], rtol=0, atol=0)
    torch.testing.assert_close(results[0][2], results[1][2], rtol=0, atol=1e-6)


def assert_no_larger(optimized, plain, x):
    peaks = []
    for step in (optimized, plain):
        x.grad = None
        peaks.append(peak(partial(step, x)))
    assert optimized.memory.after_bytes <= optimized.memory.before_bytes
    if not x.is_cuda:  # whose allocator hands out blocks up to a mebibyte too large
        # The profiler counts the bytes asked for, and the arena has them rounded up.
        assert optimized.memory.arena_bytes + peaks[0] <= peaks[1] * 1.001 + 1024


@every_network
@repeatable_kernels
def test_inference(build, batch, budget, device):
    torch.manual_seed(0)
    network, x = build().eval().to(device), batch().detach().to(device)
    plain = torch.no_grad()(network)
    optimized = planner.optimize(network, mode="inference")
    for inputs in (x, x, batch().detach().to(device)):
        torch.testing.assert_close(optimized(inputs), plain(inputs), rtol=0, atol=0)
    assert_no_larger(optimized, plain, x)


@every_network
@repeatable_kernels
def test_training_and_removal(build, batch, budget, device):
    torch.manual_seed(0)
    network, x = build().to(device), batch()
    x = x.detach().to(device).requires_grad_(x.requires_grad)
    reference = copy.deepcopy(network)

    def checked(**options):
        step = planner.optimize(trainer(network), mode="training", **options)
        for _ in range(2):
            x.grad = None
            assert_trains_alike(step, network, reference, x)
        return step

    assert checked(strategy="pack", budget="300%").memory.arena_bytes > 0
    if budget:
        assert checked(budget=budget).memory.recomputed_ops > 0
    optimized = checked()
    for model in (network, reference):
        model.zero_grad()
    assert_no_larger(optimized, trainer(reference), x)
    optimized.remove()
    assert_trains_alike(optimized, network, reference, x)
