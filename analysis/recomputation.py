"""What does recomputation cost, for DTR and for remat?"""

import planner
from analysis.pages import FOLDER, TRACES, write_table
from planner.report.figure_files import saved_figure
from planner.report.figures import plot_arena, plot_overhead

STRATEGIES = ("checkpoint", "dtr", "dtr-online", "remat")
NETWORKS = ("alexnet", "googlenet", "gpt", "lstm", "resnet110", "unet", "vgg-a")
SHARES = (90, 80, 70, 60, 50, 40, 30, 20)
TABULATED = (70, 50)
PLOTTED = ("resnet110-train", "googlenet-train", "unet-train", "gpt-train")


def main() -> None:
    budgets = [f"{share}%" for share in SHARES]
    sweeps = {
        path.stem: planner.sweep(path, STRATEGIES, budgets, bound=True)
        for path in TRACES
        if path.stem.removesuffix("-train") in NETWORKS
    }
    rows = []
    for name, sweep in sweeps.items():
        for share in TABULATED:
            point = sweep.points[SHARES.index(share)]
            overheads = [r.recompute_overhead if r.status == "ok" else None for r in point.results]
            cells = ["-" if o is None else f"{o:.1%}" for o in [*overheads, point.bound_overhead]]
            if point.bound_overhead is not None:  # otherwise the budget is proved impossible
                rows.append([name, f"{share}%", *cells])
    headings = ["Trace", "Budget", *(f"`{name}`" for name in STRATEGIES), "Bound"]
    write_table("recomputation", headings, rows)
    with saved_figure(FOLDER / "recomputation.png", (11, 6.5)) as figure:
        for ax, name in zip(figure.subplots(2, 2).flat, PLOTTED, strict=True):
            plot_overhead(ax, sweeps[name])
            ax.set_title(name, loc="left")
            ax.get_legend().set_visible(name == PLOTTED[1])
    with saved_figure(FOLDER / "recomputation-arena.png", (8.5, 3.6)) as figure:
        half = sweeps["unet-train"].points[SHARES.index(50)]
        plot_arena(figure.add_subplot(), half.trace, half["remat"].plan)


if __name__ == "__main__":
    main()
