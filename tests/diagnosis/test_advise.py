"""Advice is held to what happens once its code has run."""

import pytest

import planner
from planner.strategies.registry import choose
from tests.support import cli
from tests.support.checkpointed_steps import build, real_peak, record
from tests.support.corpus import ROOT

QUICK = ["mlp", "shared", "encoder", "resnet", "unet"]
TRANSFORMERS = ["gpt2", "llama", "qwen-lora", "bert", "vit", "t5"]
GPT2 = ROOT / "traces/gpt2-train.json"


@pytest.fixture(autouse=True)
def quick_joint(monkeypatch):
    monkeypatch.setattr("planner.diagnosis.advice.choose", lambda _: choose("joint:effort=0"))


def assert_kept(training, advice):
    exec(advice.code, {"model": training.model})
    real = real_peak(training)
    for name in advice.modules:
        del training.model.get_submodule(name).forward
    assert advice.fits
    assert real == pytest.approx(advice.peak_bytes, rel=0.03)
    assert real <= advice.budget_bytes
    if advice.every_block:
        assert advice.recompute_overhead <= advice.every_block.recompute_overhead


@pytest.mark.parametrize(
    "name",
    [
        *QUICK,
        "llama",
        *(pytest.param(n, marks=pytest.mark.slow) for n in TRANSFORMERS if n != "llama"),
    ],
)
def test_the_real_peak_is_the_predicted_one_and_inside_the_budget(name):
    training = build(name)
    trace = record(training)
    leanest = planner.advise(trace, 1)
    assert not leanest.fits
    assert leanest.peak_bytes < 0.9 * trace.live_bytes
    for part in (0.05, 0.4, 0.8):
        budget = int(leanest.peak_bytes + part * (trace.live_bytes - leanest.peak_bytes))
        assert_kept(training, planner.advise(trace, budget))


def test_modules_that_fill_a_cache_are_left_out():
    training = build("llama")
    training.model.config.use_cache = True
    advice = planner.advise(record(training), "85%")
    assert "use_cache=False" in advice.notes[0]
    assert_kept(training, advice)


def test_the_command_gives_json_and_code_that_parses():
    found = cli.run("advise", GPT2, "--budget", "70%", "--json").json
    assert found["peak_bytes"] <= found["budget_bytes"] == int(0.7 * found["live_bytes"])
    assert 0 < found["recompute_overhead"] < 0.7 * found["every_block"]["recompute_overhead"]
    assert found["joint"]["fits"]
    assert set(found["modules"]) <= planner.load(GPT2).source["modules"].keys()

    run = cli.run("advise", GPT2, "--budget", "70%")
    assert run.status == 0
    assert run.stdout.endswith(found["code"])
    assert f"{found['recompute_overhead']:.1%}" in run.stdout


def test_a_budget_that_the_step_already_meets():
    run = cli.run("advise", GPT2, "--budget", "100%", "--json")
    assert (run.status, run.json["modules"], run.json["recompute_overhead"]) == (0, [], 0)


def test_a_budget_that_checkpoints_cannot_meet():
    run = cli.run("advise", GPT2, "--budget", "30%")
    assert run.status == 1
    assert "The least peak found is" in " ".join(run.stdout.split())


def test_a_trace_without_modules_is_refused():
    run = cli.run("advise", ROOT / "tests/fixtures/version1.trace.json", "--budget", "50%")
    assert run.status == 2
    assert "planner record" in run.stderr
