"""The figures in docs/results.md. With -s, the slow tests print that page's rows."""

from statistics import mean

import pytest

import planner
from tests.support import corpus
from tests.support.layered import layered_graph
from tests.support.recomputing import result_of

# Overhead in percent at 90%, 80% and 70% of the peak, as Imanishi et al. (2023) published it for
# FastSA. It found no plan where there is None.
FASTSA = {100: (0.0, 0.3, None), 250: (0.0, 0.0, 2.6), 500: (0.03, 2.3, None)}


def overheads(trace, budget, strategies=("remat", "joint"), **options):
    [report] = planner.evaluate(trace, strategies, budget, jobs=1, replay="host", **options).traces
    assert report.replay.ok
    assert [result.status for result in report.results] == ["ok"] * len(strategies)
    return [100 * result.overhead for result in report.results]


def test_order_and_recomputation_together_beat_either_alone():
    trace = layered_graph(150)
    repeats, both = overheads(
        trace, "65%", ["remat:effort=0.2", "joint:effort=0.2"], budget_on="live"
    )
    assert result_of(trace, "joint:effort=0.2,recompute=false", "65%").status == "over-budget"
    assert both < repeats / 2


@pytest.mark.slow
@pytest.mark.parametrize("nodes", FASTSA)
def test_it_is_at_or_below_fastsa(nodes):
    trace, cells = corpus.load(f"graphs/layered-{nodes}.json"), []
    for share, published in zip((90, 80, 70), FASTSA[nodes], strict=True):
        remat, joint = overheads(trace, f"{share}%", budget_on="live")
        cells.append(f"{'-' if published is None else published} / {remat:.2f} / **{joint:.2f}**")
        assert joint <= (remat if published is None else published)
    print(f"| {nodes} | {' | '.join(cells)} |")


@pytest.mark.slow
def test_a_link_halves_the_overhead_on_the_logs():
    corpus.path("expected.json")
    pairs = []
    for name in corpus.files("dtr"):
        trace = corpus.load(name)
        both = [overheads(trace, budget, link="12GB/s") for budget in ("50%", "30%")]
        print(f"| {trace.name} | " + " | ".join(f"{r:.1f} / **{j:.1f}**" for r, j in both) + " |")
        pairs += both
    mean_ratio = mean(joint / remat for remat, joint in pairs)
    ratio_of_means = mean(joint for _, joint in pairs) / mean(remat for remat, _ in pairs)
    print(f"mean ratio {mean_ratio:.3f}, ratio of the means {ratio_of_means:.3f}")
    assert max(mean_ratio, ratio_of_means) <= 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "budget", "most"),
    [
        ("gpt2", "30%", 100),
        ("qwen-lora", "30%", 100),
        ("llama", "50%", 100),
        # At the memory of checkpointing every block, half of its measured overhead.
        ("gpt2", "52%", 22 / 2),
        ("qwen-lora", "63%", 29 / 2),
        ("llama", "67%", 20 / 2),
    ],
)
def test_after_a_split_decoders_go_below_their_logits(model, budget, most):
    trace = planner.load(corpus.ROOT / f"traces/{model}-train.json")
    split = planner.apply_passes(trace, ["split"], budget=budget)
    [overhead] = overheads(split, budget, ["joint"])
    print(f"| {model} | {budget} | {overhead:.1f}% |")
    assert overhead < most


@pytest.mark.slow
def test_with_weights_on_the_host_llama_goes_below_its_state():
    trace, times = planner.load(corpus.ROOT / "traces/llama-train.json"), []
    for budget in ("40%", "30%", "20%", "15%", "11%"):
        split = planner.apply_passes(trace, ["split"], budget)
        plan = planner.solve(split, "joint", budget, link="25GB/s")
        figures = planner.verify(split, plan)
        times.append(split.cost + figures.recompute_cost + figures.stall_cost)
        sizes = (f"{size / 2**30:.2f} GiB" for size in (figures.peak_bytes, figures.host_bytes))
        print(f"| {budget} | {' | '.join(sizes)} | {times[-1] / 1e6:.0f} ms |")
    assert times == sorted(times)
