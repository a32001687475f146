"""The host's share of `planner.compile`, on the stand-in with launches dropped."""

import os
import statistics
import time

import pytest

import planner

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from tests.support.language_models import decoder  # noqa: E402

pytestmark = pytest.mark.slow


def step_of(layers, compile_model):
    sizes = {"intermediate_size": 2048, "num_attention_heads": 8}
    with torch.device("cuda"):
        model = decoder(layers=layers, words=8000, width=512, dtype=torch.bfloat16, **sizes)
        tokens, compiled = torch.zeros(8, 512, dtype=torch.long), compile_model(model)

    def step():
        compiled(input_ids=tokens, labels=tokens).loss.backward()
        model.zero_grad()

    return step


def seconds_to_start(layers):
    """Of the first two steps, since the second is the one that is planned."""
    from torch._inductor.utils import fresh_cache

    step = step_of(layers, lambda model: planner.compile(model, "60%"))
    with fresh_cache():
        began = sum(os.times()[:4])
        step()
        step()
        return sum(os.times()[:4]) - began


def seconds_a_step(is_planned):
    # Only a model without a mask would get cuDNN's attention, which the stand-in fakes slowly.
    torch.backends.cuda.enable_cudnn_sdp(False)
    step = step_of(
        12, (lambda model: planner.compile(model, "60%")) if is_planned else torch.compile
    )
    times = []
    for _ in range(15):
        began = time.process_time()
        step()
        times.append(time.process_time() - began)
    return statistics.median(times[5:])


def test_a_deep_model_starts_in_about_the_time_of_a_shallow_one(gates, on_stand_in):
    seconds, _ = gates.ours(
        lambda: [on_stand_in(seconds_to_start, n, dry=True) for n in (2, 32)], rounds=1
    )
    gates.show(f"2 layers start in {seconds[0]:.1f} s, and 32 in {seconds[1]:.1f} s")
    gates.at_most("32 layers against 2", seconds[1] / seconds[0], 2)


def test_a_step_takes_the_host_little_longer_than_under_torch_compile(gates, on_stand_in):
    seconds, _ = gates.ours(
        lambda: [on_stand_in(seconds_a_step, p, dry=True) for p in (False, True)], rounds=1
    )
    gates.show(
        f"a step takes the host {seconds[0] * 1e3:.1f} ms, and {seconds[1] * 1e3:.1f} ms planned"
    )
    gates.at_most("the host's time, against torch.compile's", seconds[1] / seconds[0], 1.5)
