"""What do reordering, offloading, splitting and weights on the host each add to recomputation?"""

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

import planner
from analysis.pages import FOLDER, write_table
from planner.passes.checkpointing import checkpoint_every_block
from planner.report.figure_files import saved_figure
from planner.report.render.figure_style import BLUE, GREEN, GREY, ORANGE, PINK, RED, SKY

MODELS = ("gpt2", "llama", "qwen-lora", "bert", "vit", "t5")
SHARES = (80, 60, 50, 40, 30, 20, 10)
LINK, EFFORT = "25GB/s", 0.3

# Each curve's switches, whether the trace is split first, and how it is drawn.
CURVES = {
    "Recompute": ("reorder=false,offload=false", False, {"color": GREY, "linewidth": 5}),
    "+ reorder": ("offload=false", False, {"color": BLUE}),
    "+ reorder, offload": ("host_sources=false", False, {"color": GREEN}),
    "+ reorder, split": ("offload=false", True, {"color": ORANGE, "linestyle": "--"}),
    "All four": ("host_sources=false", True, {"color": PINK, "linestyle": "--"}),
    "+ weights on the host": ("", True, {"color": RED}),
    "Offload alone": (
        "reorder=false,recompute=false,host_sources=false",
        False,
        {"color": SKY, "linestyle": ":"},
    ),
}

Curve = dict[int, float]  # overhead at each budget in bytes that is met under 100%


def measure(trace: planner.Trace, budgets: list[int]) -> dict[str, Curve]:
    curves = {}
    for split in (False, True):
        named = {
            label: f"joint:effort={EFFORT},{switches}"
            for label, (switches, splits, _) in CURVES.items()
            if splits == split
        }
        sweep = planner.sweep(trace, named.values(), budgets, link=LINK, passes=["split"] * split)
        for label, strategy in named.items():
            curves[label] = {size: cost for size, cost in sweep.curve(strategy) if cost < 1}
    return curves


def draw(ax: Axes, curves: dict[str, Curve], peak: int) -> None:
    for label, (_, _, look) in CURVES.items():
        sizes = sorted(curves[label])
        shares, costs = [size / peak for size in sizes], [curves[label][size] for size in sizes]
        ax.plot(shares, costs, marker=".", label=label, **look)
    ax.set(xlim=(0.05, 0.95), ylim=(0, 0.6))
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.spines[["top", "right"]].set_visible(False)


def main() -> None:
    rows = []
    with saved_figure(FOLDER / "techniques.png", (11, 6.5)) as figure:
        axes = figure.subplots(2, 3, sharex=True, sharey=True)
        for ax, model in zip(axes.flat, MODELS, strict=True):
            trace = planner.load(FOLDER.parent / f"traces/{model}-train.json")
            peak, blocks = trace.live_bytes, checkpoint_every_block(trace)
            assert blocks is not None
            curves = measure(trace, [blocks.peak_bytes, *(peak * s // 100 for s in SHARES)])
            draw(ax, curves, peak)
            point = blocks.peak_bytes / peak, blocks.recompute_overhead
            ax.plot(*point, "k*", markersize=11, label="Checkpointing every block")
            ax.set_title(model, loc="left")
            least = [min(curves[label]) for label in ("All four", "+ weights on the host")]
            for size in dict.fromkeys([blocks.peak_bytes, *least]):
                costs = [blocks.recompute_overhead if size == blocks.peak_bytes else None]
                costs += [curves[label].get(size) for label in CURVES]
                cells = ["-" if cost is None else f"{cost:.1%}" for cost in costs]
                rows.append([model, f"{size / peak:.0%}", *cells])
        figure.supxlabel("Budget, as a share of the recorded peak")
        figure.supylabel("Added time")
        handles, labels = axes[0, 0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside upper center", ncols=4, frameon=False)
    write_table("techniques", ["Model", "Budget", "Checkpointing", *CURVES], rows)


if __name__ == "__main__":
    main()
