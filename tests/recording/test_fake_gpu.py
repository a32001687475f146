"""`record --fake` must record what CUDA would do, on a machine that has no CUDA."""

import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import planner
from planner.core.cards import CARDS, find_card
from planner.core.records import buffer_records, op_records
from planner.recording.pytorch.fake import autocast
from planner.recording.pytorch.fake.running import on_fake_gpu, script_on_fake_gpu
from planner.recording.pytorch.script_tape import ScriptTape
from tests.support.cli import run
from traces.workloads import Training

MIB = 2**20
CUBLAS = 64 * MIB


@pytest.fixture
def notes():
    found = set()
    with script_on_fake_gpu(CARDS["h100"], found.add, pytest.fail):
        yield found


def names_run_by(code):
    with planner.Tape() as tape:
        code()
    return list(tape.trace.ops.names)


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def record(source, *options, fake=True, apart=False):
        Path("train.py").write_text("import torch\n" + textwrap.dedent(source))
        command = ["record", "train.py", "-o", "t.json", "--skip", "1", "--steps", "1", *options]
        command += ["--fake"] if fake else []
        if apart:  # libraries remember that they have seen a GPU
            subprocess.run([sys.executable, "-m", "planner", *command], check=True)
        else:
            result = run(*command)
            assert result.status == 0, result.stderr
            record.notes = result.stderr
        return planner.load("t.json")

    return record


def training(model, loss, optimizer="torch.optim.AdamW(model.parameters())"):
    return f"""{textwrap.dedent(model)}
optimizer = {optimizer}
for _ in range(3):
    ({loss}).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


# What an H100 gave for these steps: max_memory_allocated in GB, and the kernels' time in ms.
MEASURED = {
    "gpt2": (13.31, 63.4),
    "llama": (20.98, 91.1),
    "qwen-lora": (13.90, 62.7),
    "bert": (14.87, 72.4),
    "vit": (11.17, 52.8),
    "resnet50": (11.80, 62.9),
}


@pytest.mark.parametrize("name", MEASURED)
def test_peak_and_cost_are_those_measured_on_an_h100(notes, name):
    tape = ScriptTape(name)
    job = Training(name, "cuda")
    job.step()
    with tape:
        job.step()
    peak, milliseconds = MEASURED[name]
    assert tape.trace.live_bytes == pytest.approx(peak * 1e9, rel=0.03)
    assert tape.trace.cost == pytest.approx(milliseconds * 1e6, rel=0.2)


def test_python_sees_cuda_in_every_way_of_asking(notes):
    made = [
        torch.ones(3, device="cuda"),
        torch.ones(3, device=0),
        torch.ones(3).cuda(),
        torch.ones(3).to(0),
        torch.tensor([1.0, 1, 1], device=torch.device("cuda:0")),
        torch.as_tensor([1.0, 1, 1], device="cuda"),
        torch.ones(3).pin_memory().to("cuda", torch.float32, non_blocking=True),
    ]
    for tensor in made:
        assert (tensor.device, tensor.is_cuda) == (torch.device("cuda", 0), True)
        assert tensor.to(tensor.device) is tensor.cuda() is tensor
        assert (tensor.tolist(), tensor.cpu().is_cuda) == ([1, 1, 1], False)
    assert not notes


def test_nothing_stays_patched():
    before = torch.Generator, torch.cuda.is_available(), dict(vars(torch.Tensor))
    with on_fake_gpu(CARDS["t4"], print):
        assert torch.cuda.get_device_capability() == (7, 5)
    assert (torch.Generator, torch.cuda.is_available(), dict(vars(torch.Tensor))) == before
    assert "bernoulli_" in names_run_by(lambda: functional.dropout(torch.ones(4)))


@pytest.mark.parametrize(
    ("code", "dtype"),
    [
        (lambda x: x.float() @ x.float(), torch.bfloat16),
        (lambda x: functional.layer_norm(x, (8,)), torch.float32),
        (lambda x: x.softmax(-1), torch.float32),
        (lambda x: x.softmax(-1, torch.bfloat16), torch.bfloat16),
        (lambda x: x**2, torch.float32),
        (lambda x: x.sum(), torch.float32),
        (lambda x: functional.gelu(x), torch.bfloat16),
        (lambda x: torch.addcmul(x, x, x), torch.bfloat16),
        (lambda x: torch.addcmul(x, x, x.float()), torch.float32),
        (lambda x: x.float().cpu() @ x.float().cpu(), torch.float32),
    ],
)
def test_autocast_follows_cudas_lists(notes, code, dtype):
    with torch.autocast("cuda", torch.bfloat16):
        assert code(torch.ones(8, 8, dtype=torch.bfloat16, device="cuda")).dtype == dtype


def test_every_autocast_rule_is_that_of_pytorchs_header():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    lists = {"LOWER_PRECISION_FP": "narrow", "FP32": "float32", "PROMOTE": "widest"}
    for macro, rule in (lists | {"FP32_SET_OPT_DTYPE": "result in float32"}).items():
        body = header.split(f"#define AT_FORALL_{macro}(_)")[1].split("\n\n")[0]
        names = [part.split(")")[0].split(",")[0] for part in body.split(" _(")[1:]]
        assert len(names) > 5
        assert {name: autocast.rule_of(name) for name in names} == dict.fromkeys(names, rule)


def test_autocast_casts_a_weight_once_in_a_region(notes):
    layer, x = nn.Linear(8, 8, bias=False).cuda(), torch.ones(2, 8, device="cuda").bfloat16()

    def twice():
        with torch.autocast("cuda", torch.bfloat16):
            layer(layer(x))

    assert names_run_by(lambda: (twice(), twice())).count("_to_copy") == 2


@pytest.mark.parametrize(
    ("card", "dtype", "heads", "masked", "kernel"),
    [
        ("h100", torch.bfloat16, 8, False, "flash"),
        ("h100", torch.bfloat16, 2, False, "flash"),
        ("h100", torch.bfloat16, 8, True, "efficient"),
        ("h100", torch.bfloat16, 2, True, "cudnn"),
        ("h100", torch.float32, 8, False, "efficient"),
        ("t4", torch.float16, 8, False, "efficient"),
        ("t4", torch.bfloat16, 8, False, None),
        ("h100", torch.float32, 2, False, None),
    ],
)
def test_attention_takes_the_kernel_that_cuda_would(card, dtype, heads, masked, kernel):
    with on_fake_gpu(CARDS[card], print), torch.device("cuda"):
        query, key = (
            torch.ones(1, n, 100, 64, dtype=dtype, requires_grad=True) for n in (8, heads)
        )
        mask = torch.ones(100, 100, dtype=torch.bool) if masked else None
        names = names_run_by(
            lambda: (
                functional.scaled_dot_product_attention(query, key, key, mask, 0.1, enable_gqa=True)
                .sum()
                .backward()
            )
        )
    fused = f"_scaled_dot_product_{kernel}_attention"
    assert [n for n in names if "attention" in n] == (
        [fused, f"{fused}_backward"] if kernel else []
    )


def test_fused_operators_are_reached_from_inside_pytorchs_own_layers(notes):
    model = nn.Sequential(nn.TransformerEncoderLayer(64, 4), nn.RMSNorm(64)).cuda()
    names = Counter(names_run_by(lambda: model(torch.ones(9, 2, 64).cuda()).sum().backward()))
    assert (names["native_dropout"], names["bernoulli_"]) == (3, 0)
    assert (
        names["_scaled_dot_product_efficient_attention"] == names["_fused_rms_norm_backward"] == 1
    )


def test_a_loss_is_made_up_consistently(notes):
    loss = nn.Linear(4, 4).cuda()(torch.ones(4, device="cuda")).sum()
    assert (f"{loss.detach():.1f}", bool(loss.isfinite()), bool(loss.isnan())) == (
        "1.0",
        True,
        False,
    )
    assert any("read values" in note for note in notes)


def test_tokens_are_routed_evenly(notes):
    x = torch.randn(4096, 64, device="cuda")
    _, experts = nn.Linear(64, 4).cuda()(x).topk(2)
    assert torch.bincount(experts.flatten()).tolist() == [2048] * 4
    assert x[(experts == 3).any(-1)].shape == (2048, 64)
    assert any("routing" in note for note in notes)


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_every_expert_of_a_mixture_is_trained(notes, experts):
    config = transformers.MixtralConfig(
        hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=8
    )
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts)
    model.to("cuda", torch.bfloat16)
    ids = torch.randint(100, (2, 64), device="cuda")
    model(ids, labels=ids).loss.backward()
    assert all(p.grad is not None and p.grad.is_cuda for p in model.parameters())


def test_the_default_optimizer_is_cudas_and_a_scaler_steps_it(record):
    source = """
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Linear(4096, 4096, bias=False).to(device)
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
    for _ in range(3):
        scaler.scale(model(torch.ones(2, 4096, device="cuda")).sum()).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    """
    trace = record(source)
    assert "_foreach_lerp_" in trace.ops.names
    # The weight, its gradient, two moments, and the square root of one.
    assert trace.live_bytes == pytest.approx(5 * 64 * MIB + CUBLAS, rel=1e-3)


def test_what_stays_on_the_host_is_not_counted_and_what_lies_idle_is(record):
    model = """
    import copy
    samples = torch.randn(10**7, 1024)
    model = torch.nn.Linear(1024, 1024, bias=False).cuda()
    average = copy.deepcopy(model)
    """
    trace = record(
        training(model, "model(samples[:2].cuda()).sum()", "torch.optim.SGD(model.parameters())")
    )
    assert trace.live_bytes == pytest.approx(3 * 4 * MIB + CUBLAS, rel=1e-3)


def test_a_shuffled_loader_draws_every_sample(notes):
    loader = torch.utils.data.DataLoader(range(50), shuffle=True, num_workers=2, pin_memory=True)
    drawn = [int(batch.cuda()) for batch in loader]
    assert sorted(drawn) == list(range(50)) != drawn


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (
            """
            with torch.device("meta"):
                model = torch.nn.Sequential(torch.nn.Embedding(999, 512), torch.nn.Linear(512, 999))
            model.to_empty(device="cpu")
            model[1].weight = model[0].weight
            """,
            "model(torch.arange(32)).sum()",
        ),
        (
            """
            from transformers import AutoModelForCausalLM, Qwen2Config
            sizes = dict(hidden_size=64, intermediate_size=256, num_hidden_layers=2, vocab_size=500)
            heads = dict(num_attention_heads=4, num_key_value_heads=2)
            config = Qwen2Config(use_cache=False, **heads, **sizes)
            model, ids = AutoModelForCausalLM.from_config(config), torch.randint(500, (2, 1024))
            """,
            "model(ids, labels=ids, attention_mask=torch.ones_like(ids)).loss",
        ),
    ],
)
def test_a_script_for_the_cpu_gives_its_real_peak(record, model, loss):
    real, faked = (record(training(model, loss), fake=fake).live_bytes for fake in (False, True))
    assert faked == pytest.approx(real, rel=0.03)
    assert "never uses cuda" in record.notes


LAYERS = """
torch.distributed.init_process_group("nccl", rank=0, world_size=8)
model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(16)))
"""


def test_a_rank_of_fsdp_holds_its_shards_and_a_few_layers(record):
    sharded = LAYERS + "from torch.distributed.fsdp import fully_shard\n"
    sharded += "for part in [*model, model]: fully_shard(part)"
    trace = record(training(sharded, "model(torch.ones(2, 4096, device='cuda')).sum()"))
    layers = (trace.live_bytes - CUBLAS) / (64 * MIB)
    assert 4 * 16 / 8 < layers < 4 * 16 / 8 + 5
    assert not torch.distributed.is_initialized()


def test_a_rank_of_ddp_also_holds_its_buckets(record):
    wrapped = LAYERS + "model = torch.nn.parallel.DistributedDataParallel(model.to(0), [0])"
    trace = record(training(wrapped, "model(torch.ones(2, 4096).to(0)).sum()"))
    assert trace.live_bytes == pytest.approx(6 * 16 * 64 * MIB + CUBLAS, rel=0.01)


def test_a_checkpoint_loads_and_is_never_replaced(record):
    torch.save(nn.Linear(512, 512).state_dict(), "weights.pt")
    saved = Path("weights.pt").read_bytes()
    model = """
    model = torch.nn.Linear(512, 512).cuda()
    model.load_state_dict(torch.load("weights.pt", map_location="cuda"))
    """
    source = training(model, "model(torch.ones(512).cuda()).sum()")
    record(source + "torch.save(model.state_dict(), 'weights.pt')", "--steps", "9")
    assert "would have saved fake weights" in record.notes
    assert Path("weights.pt").read_bytes() == saved


def test_trainer_and_its_precision(record):
    source = """
    import transformers as hf
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1))
    rows = [{"input_ids": list(range(64)), "labels": list(range(64))}] * 32
    settings = hf.TrainingArguments("out", bf16=True, logging_steps=1, report_to=[])
    hf.Trainer(model, settings, train_dataset=rows).train()
    """
    trace = record(source, apart=True)
    buffers = {buffer.id: buffer for buffer in buffer_records(trace.buffers)}
    products = [op for op in op_records(trace.ops, trace.buffers.ids) if op.name == "addmm"]
    assert {buffers[op.outputs[0]].dtype for op in products} == {"bfloat16"}
    assert (trace.device, products[0].module) == ("cuda:0", "transformer.h.0.attn.c_attn")


def test_lightning_with_logging(record):
    source = """
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 8)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).square().mean(), prog_bar=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    rows = torch.utils.data.DataLoader(torch.ones(32, 8), batch_size=4)
    lightning.Trainer(max_epochs=1, logger=False, precision="bf16-mixed").fit(Model(), rows)
    """
    trace = record(source, apart=True)
    assert (trace.device, list(trace.ops.names).count("addmm")) == ("cuda:0", 1)


def test_the_card_sets_the_costs(record):
    source = training("model = torch.nn.Linear(8192, 8192).cuda()", "model(model.weight).sum()")
    fast, slow = record(source), record(source, "--gpu", "NVIDIA T4")
    assert (fast.source["cost_model"], slow.source["cost_model"]) == ("h100", "t4")
    assert slow.cost > 5 * fast.cost


@pytest.mark.parametrize(
    ("written", "card"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("GeForce RTX 4090", "rtx4090"),
        ("a100-80gb", "a100"),
        ("A100-SXM4-40GB", "a100-40gb"),
        ("RTX A6000", "a6000"),
    ],
)
def test_cards_by_their_usual_names(written, card):
    assert find_card(written).name == card


def test_an_unknown_card_is_named():
    with pytest.raises(planner.InputError, match="unknown GPU 'rtx4091'; did you mean 'rtx4090'"):
        find_card("rtx4091")


@pytest.mark.parametrize(
    "last", ["torch.nn.GELU()", "torch.nn.Linear(8, 512)", "torch.nn.Softmax(1)"]
)
def test_the_copy_of_a_broadcast_gradient_is_counted_as_on_a_real_cpu(record, last):
    model = f"model = torch.nn.Sequential(torch.nn.Linear(8, 8), {last})"
    script = training(model, "model(torch.ones(2**14, 8)).sum()")
    assert record(script).live_bytes == pytest.approx(record(script, fake=False).live_bytes, 0.02)
