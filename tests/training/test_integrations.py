"""One line each: transformers, peft and Trainer, on a CPU."""

import pytest

import planner

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tests.support.compiling import CHEAP, assert_keeps_to, run  # noqa: E402
from tests.support.torch_memory import peak  # noqa: E402

WORDS, LENGTH = 2000, 64
LOGITS_BYTES = 4 * LENGTH * WORDS * 4


def language_model(kind="llama", **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=WORDS, bos_token_id=0, eos_token_id=0, **sizes, **settings
    )
    return transformers.AutoModelForCausalLM.from_config(config).train()


def llama():
    return language_model(intermediate_size=32)


def tokens(count=4):
    return torch.randint(WORDS, (count, LENGTH), generator=torch.Generator().manual_seed(0))


def with_lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(llama(), config)


GEMMA = {"intermediate_size": 32, "head_dim": 8, "num_key_value_heads": 1}


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: language_model("gpt2", n_positions=LENGTH), id="gpt2"),
        pytest.param(with_lora, id="lora", marks=pytest.mark.slow),
        pytest.param(
            lambda: language_model("gemma2", **GEMMA), id="gemma2", marks=pytest.mark.slow
        ),
    ],
)
def test_an_unchanged_language_model_trains_in_less_than_its_logits(make):
    model = make()
    planned = planner.compile(model, LOGITS_BYTES, **CHEAP)
    plain = run(model, lambda ids: model(input_ids=ids, labels=ids).loss, tokens())
    for _ in range(2):
        measured = run(model, lambda ids: planned(input_ids=ids, labels=ids).loss, tokens())
        assert_keeps_to(LOGITS_BYTES, measured)
        torch.testing.assert_close(measured.numbers, plain.numbers)


def test_trainer_keeps_to_the_budget_and_saves_the_plain_model(tmp_path):
    class Watch(transformers.Trainer):
        peaks = []  # noqa: RUF012

        def training_step(self, *args):
            losses, step = [], super().training_step
            self.peaks.append(peak(lambda: losses.append(step(*args))))
            return losses[0]

    def trained(model, folder):
        settings = transformers.TrainingArguments(
            tmp_path / folder,
            max_steps=2,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            bf16=True,
            use_cpu=True,
            save_steps=2,
            disable_tqdm=True,
        )
        data = [{"input_ids": ids, "labels": ids, "unused": "text"} for ids in tokens(16)]
        loss = Watch(model, settings, train_dataset=data).train().training_loss
        saved = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / folder / "checkpoint-2"
        )
        assert saved.config.architectures == ["LlamaForCausalLM"]
        return loss, saved.state_dict()

    budget = 3 * 2**20
    plain_loss, plain_state = trained(llama(), "plain")
    assert min(Watch.peaks) > budget
    Watch.peaks.clear()
    model = planner.compile(llama(), budget, optimizer=torch.optim.AdamW, **CHEAP)
    loss, state = trained(model, "planned")
    weights = sum(p.nbytes for p in model.parameters())
    assert max(Watch.peaks) + 3 * weights <= 1.02 * budget
    assert loss == pytest.approx(plain_loss, rel=1e-3)
    torch.testing.assert_close(state, plain_state, rtol=0, atol=2e-4)  # two steps of 5e-5
