"""One added line under each trainer: its peak with checkpointing, and the plain run's weights."""

import uuid

import pytest

import planner

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tests.support.budgets import assert_moved_alike, on_host, peak_of, within  # noqa: E402
from tests.support.compiling import CHEAP  # noqa: E402
from tests.support.language_models import decoder, texts  # noqa: E402

pytestmark = pytest.mark.cuda
WORDS, LENGTH = 1024, 64
DATA = [{"input_ids": text, "labels": text} for text in texts(16, LENGTH, WORDS)]
QUIET = {"disable_tqdm": True, "report_to": [], "logging_steps": 100, "learning_rate": 1e-3}


def model_of():
    return decoder(words=WORDS)


def compare(train, share=1.0):
    """`train` takes a function that wraps its model, and whether to checkpoint."""
    peak, expected = peak_of(lambda: on_host(train(lambda model: model, True)))
    made, budget = [], int(share * peak)

    def wrap(model):
        made.append(planner.compile(model, budget, optimizer=torch.optim.AdamW, **CHEAP))
        return made[0]

    with within(budget, capped=False):
        found = on_host(train(wrap, False))
    start = on_host(model_of())
    assert_moved_alike(found, expected, {name: start.get(name, 0) for name in expected}, 5e-3)
    assert made[0].plan is not None


def settings_for(folder, kind=transformers.TrainingArguments, **settings):
    usual = {"max_steps": 2, "per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    return kind(folder, **usual | QUIET | settings)


def test_trainer_with_smoothing_accumulation_metrics_and_resuming(tmp_path):
    def train(wrap, checkpointing):
        model = wrap(model_of())
        settings = settings_for(
            tmp_path,
            label_smoothing_factor=0.1,
            gradient_accumulation_steps=2,
            gradient_checkpointing=checkpointing,
            eval_strategy="steps",
            eval_steps=1,
            save_steps=1,
        )
        trainer = transformers.Trainer(
            model,
            settings,
            train_dataset=DATA,
            eval_dataset=DATA[:4],
            preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
            compute_metrics=lambda found: {"right": (found[0] == found[1]).mean()},
        )
        trainer.train()
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
        return model

    compare(train, share=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_trainer_with_checkpointing_left_on(tmp_path, reentrant):
    def train(wrap, _):
        model, how = wrap(decoder(layers=5, words=WORDS)), {"use_reentrant": reentrant}
        settings = settings_for(
            tmp_path, gradient_checkpointing=True, gradient_checkpointing_kwargs=how
        )
        transformers.Trainer(model, settings, train_dataset=DATA).train()
        return model

    compare(train)


def trl_trainer(kind, model, folder, checkpointing, peft_config):
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    from tokenizers import Tokenizer, models, pre_tokenizers

    datasets.fingerprint.Hasher.hash = classmethod(lambda *_: uuid.uuid4().hex)
    words = Tokenizer(models.WordLevel({f"w{at}": at for at in range(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w1"
    )

    def prose(seed, length):
        return [" " + tokenizer.decode(text) for text in texts(8, length, WORDS, seed)]

    columns, own, given = {"text": prose(0, LENGTH)}, {}, {}
    if kind == "DPO":
        columns = {"prompt": prose(0, 8), "chosen": prose(1, 24), "rejected": prose(2, 24)}
        given = {} if peft_config else {"ref_model": model_of()}
    elif kind == "GRPO":
        columns, own = {"prompt": prose(0, 48)}, {"num_generations": 2, "max_completion_length": 3}
        given = {
            "reward_funcs": lambda completion_ids, **_: [ids[0] / WORDS for ids in completion_ids]
        }
    settings = settings_for(
        folder,
        getattr(trl, f"{kind}Config"),
        gradient_checkpointing=checkpointing,
        bf16=False,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="no",
        **own,
    )
    data = datasets.Dataset.from_dict(columns)
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=settings,
        train_dataset=data,
        eval_dataset=data.select(range(4)),
        processing_class=tokenizer,
        peft_config=peft_config,
        **given,
    )


@pytest.mark.parametrize(
    ("kind", "adapters"),
    [("SFT", True)]
    + [
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [("SFT", False), ("DPO", False), ("DPO", True), ("GRPO", False), ("GRPO", True)]
    ],
)
def test_trl(kind, adapters, tmp_path):
    peft = pytest.importorskip("peft")

    def train(wrap, checkpointing):
        config = (
            peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
            if adapters
            else None
        )
        trainer = trl_trainer(kind, wrap(model_of()), tmp_path, checkpointing, config)
        trainer.train()
        return trainer.model

    compare(train)


@pytest.mark.slow
def test_accelerate():
    accelerate = pytest.importorskip("accelerate")

    def train(wrap, checkpointing):
        model, accelerator = wrap(model_of()), accelerate.Accelerator(gradient_accumulation_steps=2)
        if checkpointing:
            model.activation_checkpointing_enable()
        parts = model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(DATA, 4)
        model, optimizer, batches = accelerator.prepare(*parts)
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
        return accelerator.unwrap_model(model, keep_fp32_wrapper=False)

    compare(train)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True], ids=["its model", "the LightningModule"])
def test_lightning(whole, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch, index):
            loss = self.model(**batch).loss
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, index):
            self.log("validation loss", self.model(**batch).loss)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def train(wrap, checkpointing):
        model = model_of()
        if checkpointing:
            model.activation_checkpointing_enable()
        task = wrap(Task(model)) if whole else Task(wrap(model))
        trainer = lightning.Trainer(
            max_epochs=1, default_root_dir=tmp_path, logger=False, enable_progress_bar=False
        )
        trainer.fit(
            task, *(torch.utils.data.DataLoader(part, 4) for part in (DATA[:12], DATA[12:]))
        )
        return model

    compare(train, share=0.7)


def test_training_the_original_in_place_of_the_planned_model_is_an_error():
    model = decoder(layers=1)
    planned, optimizer = planner.compile(model, "1GiB"), torch.optim.SGD(model.parameters(), 1)
    before = on_host(model)
    model(input_ids=texts(1, 8), labels=texts(1, 8)).loss.backward()
    with pytest.raises(planner.InputError, match="no plan has run"):
        optimizer.step()
    torch.testing.assert_close(on_host(planned), before, rtol=0, atol=0)
