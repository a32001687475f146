"""Weights, gradients and optimizer state that live on the host, with computed values."""

import copy

import pytest

import planner

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch.utils._pytree import tree_map_only  # noqa: E402

from tests.stand_in import ordering  # noqa: E402
from tests.stand_in.fixture import uses_real_gpu  # noqa: E402
from tests.support.budgets import assert_moved_alike, on_host, peak_of, within  # noqa: E402
from tests.support.compiling import CHEAP  # noqa: E402
from tests.support.language_models import decoder, texts, with_lora  # noqa: E402

pytestmark = pytest.mark.cuda
LINK = {"link": "25GB/s", **CHEAP}


def model_of(**settings):
    return decoder(layers=6, width=64, intermediate_size=256, tie_word_embeddings=True, **settings)


def loss_of(model, seed):
    tokens = texts(2, 32, seed=seed).cuda()
    return model(input_ids=tokens, labels=tokens).loss


def compare(train, make=model_of, share=1 / 6, tolerance=1e-3, **settings):
    """Trains plainly and then in that share of the peak. Gives the planned model."""

    def run(budget=None):
        model = make()
        optimizer = torch.optim.AdamW(
            [w for w in model.parameters() if w.requires_grad], **settings
        )
        model = planner.compile(model, budget, optimizer=optimizer, **LINK) if budget else model
        train(model.cuda(), optimizer)
        return on_host(model), model if budget else None

    peak, (expected, _) = peak_of(run)
    with within(int(peak * share), capped=False):
        found, planned = run(int(peak * share))
    assert_moved_alike(found, expected, on_host(make()), tolerance)
    assert any(weight.is_cpu for weight in planned.parameters())
    return planned


def accumulating(model, optimizer, steps=range(3)):
    for step in steps:
        for part in range(2):
            (loss_of(model, 2 * step + part) / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_sixth_of_the_peak_ends_with_the_plain_weights(fused):
    planned = compare(accumulating, fused=fused)
    assert planned.plan.version == 3 and "model.embed_tokens.weight.state" in planned.plan.on_host
    figures = planner.verify(planned.trace, planned.plan)
    assert figures.live_bytes <= planned.budget_bytes and figures.stall_cost > 0
    planner.replay(planned.trace, planned.plan, backend="host")


def test_no_copy_races_with_a_kernel():
    model = decoder(layers=3)
    optimizer = torch.optim.AdamW(model.parameters())
    planned = planner.compile(model, "600KiB", optimizer=optimizer, **LINK)
    with ordering.checked():
        accumulating(planned, optimizer, range(2))
    assert any(weight.is_pinned() for weight in model.parameters())


@pytest.mark.slow
def test_saving_and_resuming_with_a_schedule(tmp_path):
    def train(model, optimizer):
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        accumulating(model, optimizer, [0])
        schedule.step()
        model.save_pretrained(tmp_path)
        state = copy.deepcopy(optimizer.state_dict()) if next(model.parameters()).is_cpu else None
        torch.save(state or optimizer.state_dict(), tmp_path / "optimizer.pt")
        accumulating(model, optimizer, [5])
        model.load_state_dict(type(model_of()).from_pretrained(tmp_path).state_dict())
        optimizer.load_state_dict(torch.load(tmp_path / "optimizer.pt", map_location="cpu"))
        accumulating(model, optimizer, [1])

    compare(train, share=1 / 5, fused=True)


@pytest.mark.parametrize("fused", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_step_that_the_scaler_skips_changes_nothing(fused):
    def train(model, optimizer):
        scaler = torch.amp.GradScaler(init_scale=4.0)
        for step in range(3):
            scaler.scale(loss_of(model, step) * (torch.inf if step == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 2

    compare(train, fused=fused)


def test_after_an_exception_no_update_is_lost_or_applied_twice():
    def fail(*_):
        raise KeyboardInterrupt

    def train(model, optimizer):
        accumulating(model, optimizer, [0])
        loss = loss_of(model, 9)
        with (
            model.model.layers[4].mlp.up_proj.weight.register_hook(fail),
            pytest.raises(KeyboardInterrupt),
        ):
            loss.backward()
        del loss
        optimizer.zero_grad()
        loss_of(model, 1).backward()
        if next(model.parameters()).is_cpu:
            update, calls = torch.optim.AdamW._init_group, iter([False, False, True])
            with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(
                    torch.optim.AdamW,
                    "_init_group",
                    lambda *a: fail() if next(calls) else update(*a),
                )
                optimizer.step()
        optimizer.step()

    compare(train)


@pytest.mark.slow
def test_frozen_weights_under_adapters():
    compare(accumulating, lambda: with_lora(model_of(), r=2), share=1 / 4)


@pytest.mark.slow
def test_four_bit_weights():
    bitsandbytes = pytest.importorskip("bitsandbytes")

    def on_the_host(operator):
        def kernel(*args):
            moved = tree_map_only(torch.Tensor, torch.Tensor.cpu, args)
            return tree_map_only(torch.Tensor, torch.Tensor.cuda, operator(*moved))

        return kernel

    library = torch.library.Library("bitsandbytes", "IMPL")
    names = [f"{way}quantize_{kind}" for way in ("", "de") for kind in ("4bit", "blockwise")]
    for name in () if uses_real_gpu() else [*names, "gemm_4bit"]:
        kernel = on_the_host(getattr(torch.ops.bitsandbytes, name))  # the stand-in lacks its own
        library.impl(name, kernel, "CUDA", allow_override=True)

    def quantized():
        model = decoder(layers=6, width=64, intermediate_size=512).requires_grad_(False)
        for layer in model.model.layers:
            layer.input_layernorm.requires_grad_()
            for name, old in layer.mlp.named_children():
                if isinstance(old, torch.nn.Linear):
                    new = bitsandbytes.nn.Linear4bit(
                        old.in_features, old.out_features, False, torch.float32
                    )
                    new.weight = bitsandbytes.nn.Params4bit(
                        old.weight.data, quant_type="nf4", module=new
                    )
                    setattr(layer.mlp, name, new.to("cpu"))
        return model

    compare(accumulating, quantized, share=1 / 2)


@pytest.mark.slow
def test_trainer_needs_no_change(tmp_path):
    data = [{"input_ids": text, "labels": text} for text in texts(8, 32)]

    def run(budget=None):
        model = model_of()
        model = (
            planner.compile(model, budget, optimizer=torch.optim.AdamW, **LINK) if budget else model
        )
        settings = transformers.TrainingArguments(
            tmp_path,
            max_steps=3,
            per_device_train_batch_size=2,
            learning_rate=1e-3,
            disable_tqdm=True,
        )
        transformers.Trainer(model, settings, train_dataset=data).train()
        return on_host(model)

    peak, expected = peak_of(run)
    with within(peak // 6, capped=False):
        assert_moved_alike(run(peak // 6), expected, on_host(model_of()))


def test_too_little_host_memory_is_an_error_before_anything_runs():
    model = model_of()
    planned = planner.compile(
        model, "2MiB", optimizer=torch.optim.AdamW, host_budget="4MiB", **LINK
    )
    with pytest.raises(planner.BudgetError, match=r"too little host memory.*host_budget is 4"):
        loss_of(planned, 0)
    assert all(weight.grad is None and weight.is_cpu for weight in model.parameters())


@pytest.mark.slow
def test_weights_move_to_the_device_once_they_are_seen_to_fit_and_back_for_a_longer_text():
    model = model_of()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    planned = planner.compile(model, "16MiB", optimizer=optimizer, **LINK)
    with within(16 * 2**20, capped=False):
        accumulating(planned, optimizer, range(2))
        assert all(weight.is_cuda for weight in model.parameters())
        tokens = texts(8, 256).cuda()
        planned(input_ids=tokens, labels=tokens).loss.backward()
        assert all(weight.is_cpu for weight in model.parameters())
        optimizer.step()
