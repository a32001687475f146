"""`planner.compile` against compiled block checkpointing and `activation_memory_budget`."""

from statistics import fmean
from typing import NamedTuple

import pytest

pytest.importorskip("transformers")

import torch
from torch._inductor.utils import fresh_cache

from tests.support.compiled_steps import OTHERS, Comparison
from traces.workloads import RECIPES

ACTIVATION_BUDGETS = (0.5, 0.2, 0.0)
WITHIN = 1.02  # of a budget
ON_A_CPU = [*RECIPES, *OTHERS]


def _line(what, measured, plain):
    if measured is None:
        return f"  {what}: no plan"
    return (
        f"  {what}: {measured.peak / plain.peak:.1%} of the peak, "
        f"{measured.seconds / plain.seconds:.2f} times the step, "
        f"{measured.flops / plain.flops - 1:+.1%} FLOPs{', split' if measured.is_split else ''}"
    )


def race(gates, comparisons, rivals=ACTIVATION_BUDGETS):
    """Shows every figure, and gives the targets that were missed."""
    missed, at_half = [], []
    for name, comparison in comparisons.items():
        plain = comparison.plain()
        others = {"checkpointing": comparison.plain(checkpointing=True)}
        others |= {f"activation budget {b}": comparison.plain(activation_budget=b) for b in rivals}
        gates.show(f"{name}: {plain.peak / 1e9:.2f} GB and {plain.seconds * 1e3:.1f} ms")
        for rival, theirs in others.items():
            ours = comparison.planned(theirs.peak)
            gates.show(_line(rival, theirs, plain))
            gates.show(_line("planned at that peak", ours, plain))
            if not ours or ours.peak > WITHIN * theirs.peak or ours.seconds >= theirs.seconds:
                missed.append(f"{name} against {rival}")
        lowest = min(others[f"activation budget {b}"].peak for b in rivals)
        below = comparison.planned(int(lowest / WITHIN**2))
        if not below or below.peak >= lowest:
            missed.append(f"{name} below the lowest activation budget")
        half = comparison.planned(plain.peak // 2)
        gates.show(_line("planned at half", half, plain))
        at_half.append(half.seconds / plain.seconds if half else float("inf"))
    gates.show(f"half the memory takes {fmean(at_half):.3f} times the step (gate: at most 1.10)")
    return missed + ["half the memory"] * (fmean(at_half) > 1.10)


@pytest.mark.gpu
def test_on_a_gpu_it_is_faster_than_its_rivals_at_their_memory(gates):
    names = gates.size(list(RECIPES), ["llama"])
    comparisons = {name: Comparison(name, "cuda", tiny=not gates.enforced) for name in names}
    missed, _ = gates.ours(lambda: race(gates, comparisons), rounds=1)
    assert not (gates.enforced and missed), missed


@pytest.mark.slow
def test_the_race_can_be_rehearsed_on_a_cpu(gates):
    comparisons = {"mlp": Comparison("mlp", "cpu", tiny=True, backend="aot_eager")}
    missed, _ = gates.ours(lambda: race(gates, comparisons, rivals=[0.5]), rounds=1)
    assert "mlp below the lowest activation budget" not in missed  # the others are about time


class Ratios(NamedTuple):
    repeated_flops: float  # ours to checkpointing's, at its peak
    compile_seconds: float  # ours to plain torch.compile's, both with empty caches


@pytest.fixture(scope="module")
def ratios():
    # Inductor's first compile in a process also probes the C++ compiler.
    torch.compile(torch.sin)(torch.ones(64, requires_grad=True)).sum().backward()
    return {}


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_A_CPU)
def test_on_a_cpu_it_repeats_less_than_checkpointing_at_its_memory(gates, ratios, name):
    comparison = Comparison(name, "cpu", True, gates.size("inductor", "aot_eager"))
    with fresh_cache():
        plain, theirs = comparison.plain(), comparison.plain(checkpointing=True)
    with fresh_cache():
        ours, _ = gates.ours(lambda: comparison.planned(theirs.peak), rounds=1)
        most, half = comparison.planned("80%"), comparison.planned("50%")
        assert comparison.planned("1%") is None
        least = comparison.planned(comparison.least_bytes)
    gates.show(
        f"{name}: {plain.peak / 2**20:.2f} MiB; compiled in {plain.compile_seconds:.1f} s, "
        f"and with planning in {ours.compile_seconds:.1f} s"
    )
    shown = {
        "checkpointing": theirs,
        "at that peak": ours,
        "80%": most,
        "50%": half,
        "least": least,
    }
    for what, measured in shown.items():
        gates.show(_line(what, measured, plain))
    ratios[name] = Ratios(
        (ours.flops - plain.flops) / (theirs.flops - plain.flops),
        ours.compile_seconds / plain.compile_seconds,
    )

    assert most.peak <= WITHIN * 0.8 * plain.peak
    assert half.peak <= WITHIN * 0.5 * plain.peak if half else least.peak > 0.5 * plain.peak
    assert least.peak <= WITHIN * comparison.least_bytes
    assert ours.peak <= WITHIN * theirs.peak
    assert ours.flops < theirs.flops


@pytest.mark.slow
def test_on_a_cpu_the_averages_hold(gates, ratios):
    if not gates.enforced or len(ratios) < len(ON_A_CPU):
        pytest.skip("it needs the figures of every model, with Inductor")
    means, _ = gates.ours(lambda: Ratios(*map(fmean, zip(*ratios.values(), strict=True))), rounds=1)
    gates.at_most("repeated FLOPs, against checkpointing's", means.repeated_flops, 0.5)
    gates.at_most("compile time, against torch.compile's", means.compile_seconds, 1.2)
