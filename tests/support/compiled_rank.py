"""One of two ranks that train together: python -m tests.support.compiled_rank CASE FILE RANK."""

import os
import sys
import tempfile

import pytest
import torch
import torch.distributed as distributed
import transformers
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

import planner
from tests.support.budgets import peak_of, within
from tests.support.compiling import CHEAP
from tests.support.language_models import decoder, texts
from tests.support.torch_memory import peak


def model_of(checkpointing=False):
    model = decoder(layers=3, width=64, intermediate_size=256)
    if checkpointing:
        model.activation_checkpointing_enable()
    return model


def sharded(model):
    for layer in model.model.layers:
        fully_shard(layer)
    return fully_shard(model)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()


def passes(model, lengths):
    """The highest peak, with the weights, and the last gradients."""
    local = (getattr(w, "to_local", w.detach)() for w in model.parameters())
    held, peaks = sum(weight.nbytes for weight in local), []
    for length in lengths:
        model.zero_grad()
        tokens = texts(4, length, seed=distributed.get_rank())
        peaks.append(peak(lambda t=tokens: model(input_ids=t, labels=t).loss.backward()))
    return held + max(peaks), [whole(weight.grad) for weight in model.parameters()]


def check(wrap, rank):
    """`wrap` takes a model, and a function that plans one. The ranks' batches differ."""
    lengths = [128, 128, 128 - 48 * rank]
    budget, expected = passes(wrap(model_of(True), lambda model: model), lengths)
    highest, found = passes(
        wrap(model_of(), lambda m: planner.compile(m, budget, **CHEAP)), lengths
    )
    assert highest <= budget, (highest, budget)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-4)

    model = wrap(model_of(), lambda m: planner.compile(m, "1GiB" if rank else 1, **CHEAP))
    with pytest.raises(planner.BudgetError, match="another rank" if rank else "Every rank can"):
        passes(model, [32])


def ddp(rank):
    check(lambda model, plan: DistributedDataParallel(plan(model)), rank)


def fsdp(rank):
    check(lambda model, plan: plan(sharded(model)), rank)


def fsdp_under_trainer(rank, smoothing=0.0):
    """On the stand-in, since accelerate shards only there. It does so after `planner.compile`."""
    data = [{"input_ids": text, "labels": text} for text in texts(16, 64)]

    def trained(plan, checkpointing=False):
        model = plan(model_of(checkpointing))
        with tempfile.TemporaryDirectory() as folder:
            settings = transformers.TrainingArguments(
                folder, max_steps=2, per_device_train_batch_size=4, fsdp=True,
                ddp_backend="gloo", save_strategy="no", dataloader_pin_memory=False,
                optim="sgd", learning_rate=0.1, disable_tqdm=True, label_smoothing_factor=smoothing,
            )  # fmt: skip
            trainer = transformers.Trainer(model, settings, train_dataset=data)
            trainer.train()
        assert isinstance(trainer.model, FSDPModule)
        return [weight.to_local().detach().cpu() for weight in trainer.model.parameters()]

    budget, expected = peak_of(lambda: trained(lambda model: model, checkpointing=True))
    with within(budget, capped=False):
        found = trained(lambda model: planner.compile(model, budget, **CHEAP))
    torch.testing.assert_close(found, expected)


def fsdp_under_trainer_with_smoothing(rank):
    fsdp_under_trainer(rank, 0.1)


if __name__ == "__main__":
    case, meeting, rank = sys.argv[1:]
    os.environ |= {"RANK": rank, "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    distributed.init_process_group("gloo", f"file://{meeting}", rank=int(rank), world_size=2)
    globals()[case](int(rank))
    distributed.destroy_process_group()
