"""`planner fit`, against an H100's measurements and against real runs of small models."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from planner.core.errors import InputError
from planner.diagnosis.fit.configs import read_architecture
from planner.diagnosis.fit.largest import largest_length
from planner.diagnosis.fit.setups import Setup
from tests.recording.test_fake_gpu import MEASURED
from tests.support.cli import run
from tests.support.fitting import SMALL, WEIGHTS, saved, sizing, trials_of
from traces.workloads import RECIPES


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "vit"])
def test_the_peak_is_that_measured_on_an_h100(name):
    recipe = RECIPES[name]
    config = getattr(transformers, recipe.architecture).config_class(**recipe.full.config)
    config.architectures = [recipe.architecture]
    config.save_pretrained("model")
    batch, length = recipe.full.shape
    precision = "bf16" if recipe.weights == torch.bfloat16 else "bf16-mixed"
    found = sizing("model", batch=batch, length=length, precision=precision)
    assert found.peak_bytes == pytest.approx(MEASURED[name][0] * 1e9, rel=0.02)


@pytest.mark.parametrize(
    ("setup", "weights", "gradients", "state"),
    [
        ({}, 2, 2, 4),
        ({"precision": "bf16-mixed"}, 4, 4, 8),
        ({"optimizer": "adamw-foreach"}, 2, 2, 6),
        ({"optimizer": "sgd", "precision": "fp32"}, 4, 4, 4),
        ({"optimizer": "adamw-8bit"}, 2, 2, 2.03 + 6 * 4096 * 1024 / WEIGHTS),
        ({"inference": True}, 2, 0, 0),
    ],
)
def test_bytes_for_each_weight(setup, weights, gradients, state):
    largest = sizing(saved(), **setup).largest
    found = [largest[part] / WEIGHTS for part in ("weights", "gradients", "optimizer_state")]
    assert found == pytest.approx([weights, gradients, state], rel=0.005)


def test_a_type_in_the_config_changes_nothing():
    plain = sizing(saved())
    assert sizing(saved(torch_dtype="float32")) == sizing(saved(dtype="float16")) == plain


@pytest.mark.parametrize("infinity", [float("inf"), {"__float__": "Infinity"}])
def test_a_config_may_hold_infinity_as_either_version_of_transformers_saves_it(infinity):
    fields = {"model_type": "Mamba2", "architectures": None, "num_heads": 32}
    found = read_architecture(saved(**fields, time_step_limit=[0.0, infinity]), None)
    assert (found.name, found.config.time_step_limit[1]) == ("Mamba2ForCausalLM", float("inf"))


def test_a_tied_head_counts_once_and_every_expert_counts():
    def weights(**fields):
        return sizing(saved(**fields)).largest["weights"]

    assert weights() - weights(tie_word_embeddings=True) == 2 * 4096 * 1024
    mixture = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
    few, many = (weights(**mixture, num_local_experts=count) for count in (4, 8))
    assert many - few == 2 * 2 * 4 * (3 * 4096 * 1024 + 1024)


def test_lora_trains_only_adapters_and_four_bits_shrink_the_rest():
    adapters = 2 * 8 * (4 * 2 * 1024 + 3 * (1024 + 4096))
    lora, narrow = (
        sizing(saved(), lora=8),
        sizing(saved(), lora=8, four_bit=True, prepared_by="trl"),
    )
    assert lora.largest["gradients"] == narrow.largest["gradients"] == 2 * adapters
    assert sizing(saved(), lora=8, float32_adapters=True).largest["gradients"] == 4 * adapters
    linear = WEIGHTS - 2 * 4096 * 1024
    saving = lora.largest["weights"] - narrow.largest["weights"]
    assert saving == pytest.approx(linear * (2 - 0.5 - 1 / 64), rel=0.005)


def test_lora_takes_targets_and_dropout():
    setup = {"lora": 8, "lora_targets": ("q_proj", "v_proj"), "length": 1024}
    plain, dropped = sizing(saved(), **setup), sizing(saved(), **setup, lora_dropout=0.1)
    assert plain.largest["gradients"] == 2 * 2 * 8 * 2 * 2 * 1024
    # Each of four adapters saves a dropped copy of an input that two shared. The first layer's
    # inputs need no gradient, so only the second's save a mask.
    extra = (2 * 2 + 2 * 1) * 1024 * 1024
    assert dropped.largest["activations"] - plain.largest["activations"] == extra


def test_peft_widens_what_four_bits_leave():
    trl, peft = (
        sizing(saved(), lora=8, four_bit=True, prepared_by=name).largest for name in ("trl", "peft")
    )
    embeddings = 2 * 4096 * 1024
    assert peft["gradients"] == 2 * trl["gradients"]
    widened = peft["weights"] - trl["weights"] - trl["gradients"]
    assert widened == pytest.approx(2 * embeddings, rel=0.005)


def test_offloading_moves_each_blocks_input_and_chunking_drops_the_logits():
    config, setup = saved(vocab_size=2**17), {"length": 8192, "checkpointing": True, "lora": 8}
    kept, moved = sizing(config, **setup), sizing(config, **setup, offload=True)
    assert (kept.host_bytes, moved.host_bytes) == (0, 2 * 8192 * 1024 * 2)
    assert moved.sample_ns - kept.sample_ns == pytest.approx(2 * moved.host_bytes / 50, rel=0.1)
    chunked = sizing(config, **setup, chunked_loss=True)
    assert chunked.peak_bytes < 8192 * 2**17 * 2 < kept.peak_bytes / 4
    at_the_cards_rate = 3 * 2 * 8192 * 1024 * 2**17 / 989e3  # forward, again, and one gradient
    assert at_the_cards_rate < chunked.sample_ns < kept.sample_ns


@pytest.mark.parametrize(
    ("fields", "setup"),
    [
        ({}, {}),
        ({}, {"checkpointing": True, "offload": True, "chunked_loss": True, "length": 50_000}),
        ({"model_type": "gptj", "architectures": None, "n_positions": 2**20}, {}),
        ({"model_type": "mistral", "architectures": None}, {"inference": True}),
    ],
)
def test_the_longest_text_fits_and_a_longer_one_does_not(fields, setup):
    with trials_of(saved(**fields), room=2**31) as trials:
        asked = Setup(**{"batch": 2, "length": 512} | setup)
        longest = largest_length(trials, asked)
        assert trials.fits(replace(asked, length=longest))
        assert not trials.fits(replace(asked, length=int(1.01 * longest) + 1))
        assert len(trials.tried) < 10


def test_the_longest_text_at_the_extremes():
    def longest(room, **fields):
        with trials_of(saved(architectures=None, **fields), room=room) as trials:
            return largest_length(trials, Setup(batch=1, length=224))

    assert longest(4 * WEIGHTS) == 0
    assert longest(2**40, model_type="gpt2") == 1024
    assert longest(2**40, model_type="vit") is None


def test_ranks_share_the_state_and_accumulation_keeps_the_gradients():
    assert sizing(saved(), ranks=4).largest["optimizer_state"] == pytest.approx(WEIGHTS, rel=0.005)
    once, twice = (sizing(saved(), batch=8, length=2048, accumulate=n) for n in (1, 2))
    assert twice.peak_bytes - once.peak_bytes == pytest.approx(2 * WEIGHTS, rel=0.25)


LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "first_k_dense_replace": 2}


@pytest.mark.parametrize(
    "fields",
    [
        {"head_dim": 32},
        {"num_key_value_heads": 2},
        {"model_type": "mistral", "sliding_window": 16, "num_key_value_heads": 4},
        {"model_type": "deepseek_v3", "num_key_value_heads": 8, **LATENT},
    ],
)
def test_the_kv_cache_is_a_real_models(fields):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "architectures": None}
    config = saved(**sizes | fields)
    model = transformers.AutoModelForCausalLM.from_config(read_architecture(config, None).config)
    with torch.no_grad():
        cache = model(torch.ones(2, 64, dtype=torch.int64)).past_key_values
    real = sum(t.untyped_storage().nbytes() for c in cache.layers for t in (c.keys, c.values))
    found = sizing(config, batch=2, inference=True, precision="fp32").largest["kv_cache"]
    assert found == pytest.approx(real, abs=1024)


@pytest.mark.parametrize(
    ("model_type", "task", "fields"),
    [
        ("t5", None, {"num_layers": 1}),
        ("roberta", None, {"max_position_embeddings": 514}),
        ("bert", "token-classifier", {}),
        ("llama", "Text_Classifier", {}),
        ("bert", "question-answering", {}),
        ("vit", None, {}),
    ],
)
def test_each_kind_of_head_trains_with_lora(model_type, task, fields):
    with trials_of(saved(model_type=model_type, architectures=[], **fields), task) as trials:
        setup = Setup(batch=2, length=trials.architecture.usual_length(), lora=4)
        largest = trials.size(setup).largest
    assert 0 < largest["gradients"] < largest["weights"] / 20


QUESTION = ("--gpu", "2.5GiB", "--length", 2048)


def test_no_comes_with_remedies_that_really_fit():
    result = run("fit", saved(), *QUESTION, "--batch", 8, "--json")
    answer = result.json
    assert (result.status, answer["fits"], answer["capacity_bytes"]) == (1, False, 5 * 2**29)
    parts = [*answer["at_peak_bytes"].values(), answer["allocator_waste_bytes"]]
    assert sum(parts) + answer["context_bytes"] == answer["needed_bytes"]

    remedies = answer["remedies"]
    names = " ".join(remedy["name"] for remedy in remedies)
    assert all(word in names for word in ("accumulated", "compile", "offloaded", "LoRA"))
    ranks = [(not remedy["same_training"], remedy["time_overhead"]) for remedy in remedies]
    assert ranks == sorted(ranks)
    assert all(remedy["needed_bytes"] <= answer["capacity_bytes"] for remedy in remedies)
    for remedy in [remedy for remedy in remedies if remedy["options"]][-2:]:
        options = shlex.split(remedy["options"])
        again = run("fit", "config.json", *QUESTION, "--batch", 8, *options, "--json").json
        assert again["fits"]
        assert all(again[key] == remedy[key] for key in ("peak_bytes", "host_bytes"))
        assert again["largest_length"] == pytest.approx(remedy["largest_length"], rel=0.01)

    room, largest = answer["capacity_bytes"] - answer["context_bytes"], answer["largest_batch"]
    reserved = [
        sizing("config.json", batch=largest + n, length=2048).reserved_bytes for n in (0, 1)
    ]
    assert reserved[0] <= room < reserved[1]


@pytest.mark.slow
def test_no_remedy_takes_more_of_the_host_than_it_has():
    question = "fit", saved(), *QUESTION, "--host-memory", "1MiB", "--json"
    remedies = run(*question, "--batch", 8).json["remedies"]
    assert {remedy["host_bytes"] for remedy in remedies} == {0}
    assert not run(*question, "--offload").json["fits"]


def test_yes_in_words_and_as_a_page():
    Path("config.json").write_text(json.dumps(SMALL), "utf-16")
    result = run("fit", ".", "--gpu", "RTX 4090", "--precision", "BF16", "--html", "fit.html")
    assert (result.status, "Yes, it fits" in result.stdout) == (0, True)
    assert "optimizer state" in result.stdout
    page = Path("fit.html").read_text()
    assert "Yes, it fits" in page
    assert "<h1>Will LlamaForCausalLM fit on RTX 4090?</h1>" in page


def test_no_code_is_run_from_a_models_folder():
    Path("mine.py").write_text("open('ran', 'w')")
    own_code = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    sizing(saved(auto_map=own_code, _attn_implementation="someone/kernel"))
    result = run("fit", saved(model_type="mine", auto_map=own_code), "--gpu", "h100")
    assert (result.status, "cannot model 'mine'" in result.stderr) == (2, True)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("fields", "options", "cause"),
    [
        ({"architectures": ["LlamaModel"]}, [], "cannot model 'LlamaModel'; choose a head"),
        ({"quantization_config": {"quant_method": "hqq"}}, [], "quantized with 'hqq'"),
        ({"quantization_config": {"quant_method": "awq"}}, [], "add --lora RANK or --inference"),
        ({"quantization_config": {"quant_method": "awq", "bits": 0}}, [], "quantization_config"),
        ({"quantization_config": {"quant_method": "awq"}}, ["--lora", 4, "--4bit"], "leave out"),
        ({"model_type": None, "_class_name": "FluxPipeline"}, [], "diffusers; `planner record"),
        ({"num_hidden_layers": 10**9}, [], "fit builds at most 1,000"),
        ({"num_hidden_layers": 0}, [], "no model to build"),
        ({"text_config": {"n_layer": 10**9}}, [], "fit builds at most 1,000"),
        ({"num_labels": 10**10}, [], "num_labels is 10,000,000,000"),
        ({"vocab_size": 10**7}, ["--batch", 2**14, "--length", 2**20], "would take over"),
        ({}, ["--lora", 4, "--lora-targets", "q_proj,v_prj"], "did you mean 'v_proj'"),
        ({}, ["--lora-dropout", 0.1], "need --lora RANK"),
        ({}, ["--lora", 4, "--lora-dropout", "nan"], "at least 0 and below 1"),
        ({}, ["--link", "fast"], "not a link speed"),
        ({"model_type": None, "peft_type": "LORA"}, [], "give its base model"),
        ({"hidden_size": "wide"}, [], "transformers refuses it"),
        ({"model_type": "gpt2", "architectures": None}, ["--length", 4096], "1024 positions"),
        ({}, ["--task", "image-classifier"], "cannot model the task image-classifier"),
        ({}, ["--optimizer", "lion"], "cannot model the optimizer 'lion'"),
        ({}, ["--precision", "fp8"], "cannot model the precision 'fp8'"),
        ({}, ["--4bit"], "cannot be trained"),
        ({}, ["--ranks", 2, "--inference"], "cannot model FSDP with --inference"),
        ({}, ["--gpu", "tpu"], "unknown GPU 'tpu'"),
        ({}, ["--gpu", "24"], "unknown GPU '24'"),
        ({}, ["--gpu", "512MiB"], "--context"),
        ({}, ["--html", "config.json"], "would overwrite"),
    ],
)
def test_what_it_cannot_model_is_refused_by_name(fields, options, cause):
    result = run("fit", saved(**fields), "--gpu", "h100", *options)
    assert (result.status, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr


def test_a_missing_config_is_not_looked_for_on_the_hub():
    result = run("fit", "./missing", "--gpu", "h100")
    assert (result.status, "no such file" in result.stderr.lower()) == (2, True)


def test_it_says_when_four_bits_leave_the_experts_out():
    mixture = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
    options = "--gpu", "h100", "--length", 16, "--4bit", "--inference"
    assert "unquantized" in run("fit", saved(**mixture), *options).stderr
    assert "unquantized" not in run("fit", saved(), *options).stderr


def test_a_search_that_fails_is_not_taken_for_a_batch_of_none(monkeypatch):
    def failing(*_):
        raise InputError("its code raised an error")

    monkeypatch.setattr("planner.diagnosis.fit.answering.largest_batch", failing)
    transformers.GPT2Config(n_layer=1).save_pretrained("model")
    shown = run("fit", "model", "--gpu", "2GiB", "--batch", 8, "--inference", "--precision", "fp32")
    assert "could not be found" in shown.stdout and "Not even" not in shown.stdout
    assert "its code raised an error" in shown.stdout + shown.stderr
