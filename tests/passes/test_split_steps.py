"""`split` on optimizers, and on hundreds of recorded steps that nobody wrote by hand."""

from collections import Counter
from functools import cache

import pytest

import planner
from planner.passes import splitting
from planner.passes.splitting.updates import cut_by_parameter
from planner.strategies.recompute.floor import memory_floor
from planner.strategies.registry import choose
from planner.strategies.solving import attempt, make_request
from tests.support import cli
from tests.support.corpus import ROOT
from tests.support.traces import op, trace_of

torch = pytest.importorskip("torch")


@cache
def step(seed):
    from tests.support.random_steps import random_step

    return random_step(seed, torch.float64 if seed % 2 else torch.float32)


def seeds(quick, all_of_them):
    rest = pytest.param(range(quick, all_of_them), marks=pytest.mark.slow, id="the rest")
    return pytest.mark.parametrize("seeds", [pytest.param(range(quick), id="the first"), rest])


@seeds(200, 700)
def test_the_parts_of_any_step_compute_what_it_does(seeds):
    from tests.support.interpreter import evaluate, random_sources

    seen = Counter()
    for seed in seeds:
        trace = step(seed)
        split, cut = cut_by_parameter(splitting.in_parts(trace, [2, 3, 5, 12][seed // 2 % 4]))
        seen.update(by_rows=bool(split.source["split"]), by_parameter=bool(cut))
        if seed % 2:
            sources = random_sources(trace)
            torch.testing.assert_close(evaluate(split, sources), evaluate(trace, sources))
    assert min(seen.values()) > len(seeds) / 2


@seeds(40, 700)
def test_the_pass_splits_any_step_or_leaves_it_alone(seeds):
    for seed in seeds:
        split = splitting.split(step(seed), ["50%", "70%", "30%", None][seed % 4])
        assert planner.replay(split, planner.solve(split, "first-fit"), "host").ok


@seeds(6, 200)
def test_a_split_never_loses_a_plan(seeds):
    def fits(trace, budget):
        return attempt(make_request(trace, budget), choose("remat")).status == "ok"

    for seed in seeds:
        trace = step(seed)
        budget = int(memory_floor(make_request(trace)).bytes * [1, 1.02, 1.1][seed % 3])
        assert fits(planner.apply_passes(trace, ["split"], budget), budget) or not fits(
            trace, budget
        )


def test_a_split_that_would_lose_the_plan_is_undone_with_a_note(monkeypatch, tmp_path):
    def chain(size):
        return trace_of(
            [{"id": "a", "size": size}, {"id": "b", "size": 8}],
            [op("f", "", "a"), op("g", "a", "b")],
        )

    monkeypatch.setattr("planner.passes.registry.split", lambda trace, budget: chain(200))
    planner.save(whole := chain(100), path := tmp_path / "whole.json")
    assert planner.apply_passes(whole, ["split"], 208).digest != whole.digest
    kept = planner.apply_passes(whole, ["split"], 108)
    assert kept.digest == whole.digest and "found only without" in kept.notes[-1]
    run = cli.run("compare", path, "--pass", "split", "-s", "dtr", "--budget", "108B")
    assert run.status == 0 and "found only without" in " ".join(run.stderr.split())
    points = planner.sweep(whole, "remat", [208, 108], passes=["split"]).points
    assert [point.plan.peak_bytes for point in points] == [208, 108]


def test_a_workspace_is_not_taken_for_the_widest_tensor():
    weight = torch.randn(257, 8, requires_grad=True)
    with planner.Tape() as tape:
        logits = torch.randn(64, 8) @ weight.T
        (logits - logits.amax(-1, keepdim=True)).square().mean().backward()
    chains = splitting.find_chains(splitting.Draft(tape.trace))
    assert all(chain.pressure > 0 for chain in chains)


def recorded_mlp(clip, **options):
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(4)))
    optimizer, inputs = torch.optim.AdamW(model.parameters(), **options), torch.randn(2, 64)

    def step():
        model(inputs).sum().backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    step()
    with planner.Tape() as tape:
        step()
    return tape.trace


@pytest.mark.parametrize(
    ("kind", "last"), [("foreach", "_foreach_addcdiv_"), ("fused", "_fused_adamw_")]
)
def test_each_update_follows_its_gradient(kind, last):
    trace = recorded_mlp(clip=False, **{kind: True})
    split = planner.apply_passes(trace, ["split"])
    names = [name for name in split.ops.names if name in ("mm", last)]
    assert names == ["mm"] * 4 + ["mm", "mm", last] * 3 + ["mm", last]
    assert split.lower_bound_bytes() <= trace.lower_bound_bytes() - 2.9 * 64 * 64 * 4
    assert last in split.source["split_by_parameter"]


def test_with_clipping_each_norm_follows_its_gradient_and_the_updates_wait():
    split, _ = cut_by_parameter(recorded_mlp(clip=True, fused=True))
    letters = {"mm": "m", "_foreach_norm": "n", "_foreach_mul_": "c", "_fused_adamw_": "u"}
    assert (
        "".join(letters.get(name, "") for name in split.ops.names)
        == "mmmm" + "mmn" * 3 + "mn" + "cu" * 4
    )


def test_parameters_in_one_storage_are_cut_but_gradients_that_are_written_together_are_not():
    weights = torch.zeros(4, 256)
    with planner.Tape() as tape:
        gradients = list(torch.ones(4, 256))
        torch._foreach_mul_(gradients, 0.5)
        torch._foreach_add_(list(weights), gradients)
    assert cut_by_parameter(tape.trace)[1] == ["_foreach_add_"]


def test_a_split_keeps_the_baseline_of_the_whole_step():
    arguments = (
        "compare",
        ROOT / "traces/gpt2-train.json",
        "-s",
        "first-fit",
        "--json",
        "--replay",
        "off",
    )
    [whole], [split] = (
        cli.run(*arguments, *more).json["traces"]
        for more in ([], ["--pass", "split", "--budget", "90%"])
    )
    assert split["live_bytes"] < whole["live_bytes"] < whole["modelled_reserved_bytes"]
    assert split["modelled_reserved_bytes"] == whole["modelled_reserved_bytes"]
