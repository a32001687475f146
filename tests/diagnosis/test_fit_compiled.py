"""The line that `fit` prints for `planner.compile` runs inside the budget that it prints."""

import tempfile
from dataclasses import replace

import pytest
import torch
import transformers

import planner
from planner.diagnosis.fit import compiled
from planner.diagnosis.fit.setups import Setup
from tests.support.cli import run
from tests.support.corpus import ROOT
from tests.support.fitting import SMALL, saved, trials_of

DEEP = {"num_hidden_layers": 6, "vocab_size": 32000, "num_key_value_heads": 2}
GPT2 = {"model_type": "gpt2", "architectures": None, "vocab_size": 50257, "num_hidden_layers": 6}
QWEN = DEEP | {"model_type": "qwen3", "architectures": None, "tie_word_embeddings": True}
BERT = {"model_type": "bert", "architectures": ["BertForMaskedLM"], "num_hidden_layers": 6}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def on_the_smallest_card(fields, setup, with_host):
    """The model's class, and the remedy on the smallest card on which there is one."""
    with trials_of(saved(**fields)) as trials, pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled, "_longest", lambda *arguments: 2 ** bool(arguments[-1].link))

        def remedies(room):
            trials.machine = replace(trials.machine, capacity_bytes=room)
            return [r for r in compiled.compiled(trials, setup) if bool(r.host_bytes) == with_host]

        low, high = 0, 2**37
        while high - low > 2**20:
            middle = (low + high) // 2
            low, high = (low, middle) if remedies(middle) else (middle, high)
        return trials.architecture.name, remedies(high)[0]


def peak_of_training(name, fields, setup, remedy):
    torch.cuda.set_per_process_memory_fraction(remedy.reserved_bytes / torch.cuda.mem_get_info()[1])
    kind, is_mixed = getattr(transformers, name), setup.precision == "bf16-mixed"
    config = kind.config_class.from_dict(SMALL | fields | {"use_cache": False})
    with torch.device("meta"):
        model = kind._from_config(config, dtype=torch.float32 if is_mixed else torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for buffer in model.buffers():
        buffer.zero_()
    if setup.four_bit:
        nf4 = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype="bfloat16",
        )
        with tempfile.TemporaryDirectory() as folder:
            kind._from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
            model = kind.from_pretrained(folder, quantization_config=nf4, device_map="cpu")
    if setup.lora:
        import peft

        adapters = peft.LoraConfig(r=setup.lora, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    model = model if remedy.host_bytes else model.cuda()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=setup.optimizer == "adamw" or None)
    names = {"planner": planner, "model": model.train(), "optimizer": optimizer}
    exec(remedy.code, names)
    tokens = torch.full((setup.batch, setup.length), 5, device="cuda")
    for _ in range(3):
        for _ in range(setup.accumulate):
            with torch.autocast("cuda", torch.bfloat16, enabled=is_mixed):
                loss = names["model"](input_ids=tokens, labels=tokens).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated()


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("fields", "setup", "with_host"),
    [
        slow(DEEP, Setup(batch=4, length=2048), True),
        (DEEP, Setup(batch=4, length=2048), False),
        slow(DEEP, Setup(batch=1, length=32768, lora=16), True),
        slow(QWEN, Setup(batch=2, length=4096, optimizer="adamw-foreach", accumulate=2), False),
        slow(DEEP, Setup(batch=2, length=2048, lora=16, four_bit=True, prepared_by="trl"), True),
        slow(QWEN, Setup(batch=1, length=256), True),
        slow(GPT2, Setup(batch=8, length=1024, precision="bf16-mixed"), False),
        slow(BERT, Setup(batch=32, length=512, precision="bf16-mixed"), True),
    ],
)
def test_the_line_runs_inside_its_budget(on_stand_in, fields, setup, with_host):
    name, remedy = on_the_smallest_card(fields, setup, with_host)
    peak = on_stand_in(peak_of_training, name, fields, setup, remedy, dry=True)
    print(f"peak {peak / 2**20:.0f} MiB under {remedy.code}")
    assert peak <= remedy.peak_bytes


def compiled_remedies(*question):
    remedies = run("fit", *question, "--json").json["remedies"]
    return [remedy for remedy in remedies if "planner.compile" in remedy["name"]]


@pytest.mark.slow
def test_weights_that_the_card_cannot_hold_go_to_the_host_if_it_has_room():
    question = saved(**DEEP), "--gpu", "2GiB", "--length", 512
    [quick] = compiled_remedies(*question, "--link", "50GB/s")
    assert 'link="50GB/s"' in quick["code"]
    assert quick["largest_length"] > 512
    [slower] = compiled_remedies(*question, "--link", "5GB/s", "--host-memory", quick["host_bytes"])
    assert slower["time_overhead"] > 2 * quick["time_overhead"]
    assert f"host_budget={quick['host_bytes']}" in slower["code"]
    assert not compiled_remedies(*question, "--host-memory", "1GiB")


@pytest.mark.slow
def test_an_8b_model_is_fine_tuned_whole_on_one_consumer_card():
    question = "--gpu", "rtx4090", "--batch", 4, "--length", 4096
    [remedy] = compiled_remedies(ROOT / "docs/examples/llama-3-8b.json", *question)
    assert remedy["host_bytes"] > 8 * 8e9
    assert remedy["time_overhead"] <= 0.5
