"""`planner fit` on configs as they are published, against models that are really built."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from planner.diagnosis.fit import scans
from planner.diagnosis.fit.setups import Setup
from tests.support.cli import run
from tests.support.fitting import WEIGHTS, saved, sizing, trials_of

TEXT = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "patch_size": 8}
VISION |= {"num_attention_heads": 2, "image_size": 64}
GRID = {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
WHISPER = {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]}
LINEAR = WEIGHTS - 2 * 4096 * 1024 - 5 * 1024
MIXTURE = {"model_type": "mixtral", "architectures": None, "num_local_experts": 4}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(fields):
    Path("config.json").write_text(json.dumps(fields))
    return "config.json"


def seeing(model_type, vision=None, text=None, **fields):
    nested = {"text_config": TEXT | (text or {}), "vision_config": VISION | (vision or {})}
    tokens = {"image_token_id": 7, "image_token_index": 7}
    return written({"model_type": model_type} | nested | tokens | fields)


def answer(config, *options):
    result = run("fit", config, "--gpu", "1200MiB", "--length", 128, "--json", *options)
    assert result.status in (0, 1), result.stderr
    return result.json


@pytest.mark.parametrize(
    ("model_type", "vision", "fields", "tokens"),
    [
        ("qwen3_vl", GRID, {}, 16),
        ("llava", {"model_type": "clip_vision_model"}, {}, 64),
        ("gemma3", {}, {"mm_tokens_per_image": 4}, 4),
        ("mistral3", {"head_dim": 16}, {}, 16),
        ("smolvlm", {}, {"scale_factor": 4, "pad_token_id": 0}, 17 * 4),
    ],
)
def test_images_reach_the_encoder_and_take_up_tokens(model_type, vision, fields, tokens):
    with trials_of(seeing(model_type, vision, **fields)) as trials:
        largest = trials.size(Setup(batch=2, length=256, images=2, image_size=64)).largest
        assert (trials.model.media.tokens, trials.idle_parts()) == (2 * tokens, [])
        assert largest["gradients"] > 0.9 * largest["weights"]


def test_an_answer_for_a_part_of_a_model_says_so():
    config = seeing("qwen3_5", GRID, {"layer_types": ["linear_attention", "full_attention"]})
    assert "do not reach visual" in " ".join(answer(config, "--images", 0, "--inference")["notes"])
    alone = answer(config, "--task", "causal-lm", "--inference")
    assert "leaves out its other parts" in " ".join(alone["notes"])
    decoder = answer(written(WHISPER), "--task", "causal-lm", "--inference")
    assert "leaves out the encoder" in " ".join(decoder["notes"])


def test_a_text_grows_to_hold_its_image():
    found = answer(seeing("qwen3_vl", GRID), "--inference")
    assert (found["media_tokens"], found["setup"]["length"]) == (28 * 28, 28 * 28 + 2)


def test_the_lines_for_a_vision_language_model_run():
    config = seeing("qwen3_vl", GRID)
    question = "--gpu", "1600MiB", "--image-size", 64, "--batch", 2, "--length", 2**16
    remedies = answer(config, *question)["remedies"]
    assert any("offloaded" in remedy["name"] for remedy in remedies)
    for remedy in remedies:
        if remedy["options"] and "--ranks" not in remedy["options"]:
            model = transformers.AutoModelForImageTextToText.from_config(
                transformers.AutoConfig.from_pretrained(".")
            )
            # Without a GPU, TRL refuses its own default of bfloat16.
            code = remedy["code"].replace("SFTConfig(", "SFTConfig(bf16=False, ")
            exec(f"import peft, transformers, trl\n{code}", {"model": model})
            uses = any(word in remedy["options"] for word in ("--checkpointing", "--offload"))
            assert model.is_activation_checkpointing == uses


def test_whisper_hears_thirty_seconds():
    found = answer(written(WHISPER), "--inference")
    assert (found["task"], found["setup"]["audio_seconds"]) == ("speech-seq2seq", 30)
    keys_and_values = 4 * 2 * (1500 + 128) * 384 * 2
    assert found["largest_bytes"]["kv_cache"] == keys_and_values


@pytest.mark.parametrize("task", ["speech-ctc", "audio-classifier"])
def test_longer_sound_takes_more(task):
    with trials_of(written({"model_type": "wav2vec2", "num_hidden_layers": 1}), task) as trials:
        short = trials.size(Setup(batch=4, length=1, audio_seconds=10)).largest["activations"]
    with trials_of("config.json", task) as trials:
        long = trials.size(Setup(batch=4, length=1, audio_seconds=20)).largest["activations"]
    assert long / short == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("model_type", ["qwen3_next", "mamba"])
def test_a_folded_scan_holds_what_the_loop_does(monkeypatch, model_type):
    hybrid = {"layer_types": ["linear_attention", "full_attention"], "num_experts": 16}
    config = written(TEXT | {"model_type": model_type} | (hybrid if "qwen" in model_type else {}))
    setup = {"batch": 16, "length": 2048 if "qwen" in model_type else 64}
    folded = sizing(config, **setup).largest["activations"]
    monkeypatch.setattr(scans, "_MOST_TURNS", 10**6)
    assert folded == pytest.approx(sizing(config, **setup).largest["activations"], rel=0.1)


@pytest.mark.parametrize(("precision", "tied"), [("bf16", False), ("bf16", True), ("fp16", False)])
def test_t5_has_the_weights_that_from_pretrained_loads(precision, tied):
    sizes = {"vocab_size": 4096, "d_model": 256, "d_ff": 1024, "num_layers": 1, "num_heads": 4}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))
    if not tied:
        model.lm_head.weight = torch.nn.Parameter(torch.randn(4096, 256))
    model.save_pretrained(".")
    config = written(sizes | {"model_type": "t5", "tie_word_embeddings": tied})
    dtype = torch.bfloat16 if precision == "bf16" else torch.float16
    real = sum(p.nbytes for p in type(model).from_pretrained(".", dtype=dtype).parameters())
    found = sizing(config, precision=precision, inference=True).largest["weights"]
    assert found == pytest.approx(real, rel=0.001)


@pytest.mark.parametrize(
    ("quantization", "each"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, 0.5 + 2.5 / 128 + 0.0025),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 1.005),
        ({"quant_method": "AWQ", "bits": 4, "group_size": 64}, 0.5 + 2.5 / 64),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 1),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 0.5 + 4 / 64),
        ({"load_in_8bit": True}, 1.002),
        ({"quant_method": "fp8", "modules_to_not_convert": ["model.layers.*.mlp"]}, 1.75),
        ({"quant_method": "compressed-tensors"}, 2),
    ],
)
def test_bytes_for_each_weight_of_a_quantized_checkpoint(quantization, each):
    weights = sizing(saved(quantization_config=quantization), inference=True).largest["weights"]
    assert (weights - 2 * (WEIGHTS - LINEAR)) / LINEAR == pytest.approx(each, rel=0.003)


def test_experts_are_packed_unless_they_are_unpacked_on_loading():
    def weights(method, card="h100", **setup):
        config = saved(**MIXTURE, quantization_config=method and {"quant_method": method})
        return sizing(config, card, **setup).largest["weights"]

    experts, plain = 2 * 4 * 3 * 4096 * 1024, weights(None)
    assert plain - weights("mxfp4", inference=True) == experts * (2 - 0.5 - 1 / 32)
    assert weights("fp8", lora=1) < 0.6 * plain
    assert weights("mxfp4") == weights("fp8") == weights("fp8", "a100", inference=True) == plain


def test_a_diffusers_folder_is_sent_to_record():
    Path("model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    result = run("fit", ".", "--gpu", "h100")
    assert (result.status, "record --fake" in result.stderr) == (2, True)
