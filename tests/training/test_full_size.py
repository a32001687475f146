"""Models at full size, with launches dropped and the allocator capped, from their first call."""

import pytest

import planner

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

from planner.training.runtime import pinned, placement  # noqa: E402
from planner.training.runtime.steps import Step  # noqa: E402
from tests.stand_in.fixture import uses_real_gpu  # noqa: E402
from tests.support.budgets import least_for, peak_of, within  # noqa: E402
from tests.support.language_models import with_lora  # noqa: E402
from traces.workloads import RECIPES, Training  # noqa: E402

pytestmark = pytest.mark.cuda(dry=True)
GIB = 2**30
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "use_cache": False,
}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def unfilled(device, kind="llama", **settings):
    config = transformers.AutoConfig.for_model(kind, **LLAMA_8B | settings)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device=device).tie_weights()
    return model.train()


def train(model, optimizer, shape, steps=3, clips=False):
    tokens = torch.zeros(shape, dtype=torch.long).cuda()
    for _ in range(steps):
        model(
            input_ids=tokens, labels=tokens, attention_mask=torch.ones_like(tokens)
        ).loss.backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("name", [n if n in ("llama", "bert") else slow(n) for n in RECIPES])
def test_each_workload_meets_the_peak_of_checkpointing(name):
    def steps(budget=None):
        job = Training(name, "cuda")
        if budget:
            job.forward = planner.compile(job.model, budget, optimizer=job.optimizer)
        else:
            job.checkpoint_blocks()
        for _ in range(4):
            job.step()
        return budget and job.forward.overhead

    budget, _ = peak_of(steps)
    with within(budget):
        assert steps(budget) < 1 / 3  # one more forward pass


def test_steady_steps_follow_their_plan_while_inputs_are_on_their_way_to_the_host():
    job, planned_steps = Training("gpt2", "cuda"), []
    with within(budget := 2200 * 2**20), pytest.MonkeyPatch.context() as patch:
        job.forward = planner.compile(job.model, budget, optimizer=job.optimizer, link="25GB/s")
        for _ in range(3):
            job.step()
        backward = Step.backward
        patch.setattr(
            Step, "backward", lambda s, *a: planned_steps.append(s.is_planned) or backward(s, *a)
        )
        for _ in range(3):
            job.step()
    assert job.forward.plan.transfers and planned_steps and all(planned_steps)


@pytest.mark.parametrize("kind", ["llama", slow("qwen3")])
def test_a_long_text_takes_at_most_14_hidden_vectors_a_token(kind):
    length, model = (
        65536,
        with_lora(unfilled("cuda", kind, num_hidden_layers=4), r=32, init_lora_weights=True),
    )
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    held = sum(w.nbytes for w in model.parameters()) + 3 * sum(w.nbytes for w in trained)
    with within(budget := held + 14 * length * 4096 * 2):
        train(
            planner.compile(model, budget, optimizer=optimizer, link="25GB/s"),
            optimizer,
            (1, length),
        )


@pytest.mark.slow
def test_llama_8b_with_lora_trains_on_its_whole_context_in_22_gib():
    with within(22 * GIB):
        model = with_lora(unfilled("cpu", num_hidden_layers=32), r=32, init_lora_weights=True)
        optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad])
        train(
            planner.compile(model, "22GiB", optimizer=optimizer, link="25GB/s"),
            optimizer,
            (1, 131072),
        )


@pytest.mark.slow
def test_a_full_fine_tune_of_llama_1b_takes_3_gib():
    with within(3 * GIB):
        model = unfilled("cpu", **RECIPES["llama"].full.config)
        optimizer = torch.optim.AdamW(model.parameters())
        planned = planner.compile(model, "3GiB", optimizer=optimizer, link="25GB/s")
        train(planned.cuda(), optimizer, (2, 2048), clips=True)
    assert planned.plan.on_host


@pytest.mark.slow
def test_a_full_fine_tune_of_llama_8b_takes_21_gib():
    """Dropped copies touch none of the host's memory. Clipping would, so it is left out."""
    if not uses_real_gpu():
        placement.host_bytes = pinned.available_host_bytes = lambda: 128 * GIB
    with within(21 * GIB):
        model = unfilled("cpu", num_hidden_layers=32)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        planned = planner.compile(model, "21GiB", optimizer=optimizer, link="25GB/s")
        train(planned, optimizer, (4, 4096))
    assert planned.plan.on_host


def quantized(library):
    """An MLP block whose frozen weights are quantized, under one trained scale."""
    layers = [nn.Linear(*sides, bias=False).bfloat16() for sides in [(512, 8192), (8192, 512)]]
    if library == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(
            whole := nn.Sequential(*layers).cuda().requires_grad_(False), Int8WeightOnlyConfig()
        )
        layers = list(whole)
    else:
        from bitsandbytes.nn import Linear4bit

        layers = [
            Linear4bit(x.in_features, x.out_features, False, torch.bfloat16, quant_type="nf4")
            for x in layers
        ]
    return nn.Sequential(
        nn.RMSNorm(512, dtype=torch.bfloat16), layers[0], nn.SiLU(), layers[1]
    ).cuda()


@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
def test_an_mlp_over_quantized_weights_is_split(library):
    pytest.importorskip(library)
    model, x = quantized(library), torch.empty(32768, 512, dtype=torch.bfloat16, device="cuda")
    with within(budget := 32768 * 8192 * 2):  # one of its wide tensors
        planned = planner.compile(lambda x: model(x).float().square().mean(), budget)
        for _ in range(2):
            planned(x).backward()
    assert planned.is_split


def test_the_first_call_never_holds_logits_that_do_not_fit():
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 200_000)).cuda().bfloat16()
    x = torch.empty(8192, 128, dtype=torch.bfloat16, device="cuda")
    labels = torch.zeros(8192, dtype=torch.long, device="cuda")
    with within(GIB):
        planned = planner.compile(lambda: functional.cross_entropy(model(x).float(), labels), GIB)
        planned().backward()
        with torch.no_grad():
            planned()


@pytest.mark.parametrize("rows", [11_300, 2_100])
def test_blocks_that_the_allocator_rounds_up_stay_inside_the_least(rows):
    def steps(budget):
        model = nn.Sequential(
            *(m for _ in range(10) for m in (nn.Linear(256, 256), nn.Tanh()))
        ).cuda()
        optimizer, x = torch.optim.AdamW(model.parameters()), torch.empty(rows, 256, device="cuda")
        planned = planner.compile(
            lambda: model(x).mean(), budget, optimizer=optimizer, split=False, backend="aot_eager"
        )
        for _ in range(3):
            loss = planned()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    least = least_for(steps)
    for budget in (least, least * 5 // 4):
        with within(budget, capped=False):
            steps(budget)


def test_a_second_function_in_tuned_code_is_read():
    from torch._inductor import config, select_algorithm

    def favouring_decomposed(_, choices, *args, **kwargs):
        return {choice: 1 + ("decompose" not in choice.name) for choice in choices}

    tuner = select_algorithm.AlgorithmSelectorCache
    tuner.benchmark_choices, tuner.make_precompile_fn = (
        classmethod(favouring_decomposed),
        lambda *a, **k: dict,
    )
    config.test_configs.max_mm_configs, config.benchmark_epilogue_fusion = 1, False
    model = nn.Linear(32, 32, bias=False).cuda().bfloat16()
    planned = planner.compile(
        lambda x: model(x).sin().sum(), GIB, mode="max-autotune-no-cudagraphs"
    )
    planned(torch.empty(32768, 32, dtype=torch.bfloat16, device="cuda")).backward()
    assert "bmm" in planned.trace.ops.names


@pytest.mark.slow
@pytest.mark.parametrize("link", [None, "25GB/s"])
def test_padded_texts_of_varying_length_stay_inside_the_least_of_the_longest(link):
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "num_attention_heads": 8}

    def steps(budget):
        model = unfilled("cuda", num_hidden_layers=5, vocab_size=32000, **sizes).float()
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
        planned = planner.compile(model, budget, optimizer=optimizer, link=link)
        for batch, length in [(4, 2048), (4, 1500), (3, 1900), (4, 2047), (4, 700), (4, 2048)]:
            tokens = torch.ones(batch, length, dtype=torch.long).cuda()
            mask = torch.ones(batch, length, dtype=torch.long).tril(length - 3).cuda()
            with torch.autocast("cuda", torch.float16):
                loss = planned(input_ids=tokens, labels=tokens, attention_mask=mask).loss
            scaler.scale(loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.inference_mode():
                planned(input_ids=tokens).logits.argmax(-1)
        assert planned.is_split

    with within(least := least_for(steps), capped=False):
        steps(least)
