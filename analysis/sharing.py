"""What does sharing leave on the table against packing?"""

import planner
from analysis.pages import FOLDER, TRACES, plot_shares, write_table
from planner.core.units import format_bytes
from planner.report.figure_files import saved_figure

STRATEGIES = ("sharing", "first-fit", "greedy-size", "pack")


def main() -> None:
    reports = planner.evaluate(TRACES, STRATEGIES).traces
    excess = {
        name: [report[name].peak_bytes / report.lower_bound_bytes - 1 for report in reports]
        for name in STRATEGIES
    }
    rows = [
        [report.name, format_bytes(report.lower_bound_bytes)]
        + [f"{excess[name][row]:.2%}" for name in STRATEGIES]
        for row, report in enumerate(reports)
    ]
    write_table("sharing", ["Trace", "Lower bound", *(f"`{name}`" for name in STRATEGIES)], rows)
    with saved_figure(FOLDER / "sharing.png", (8.5, 5)) as figure:
        names = [report.name for report in reports]
        plot_shares(figure.add_subplot(), names, excess, "Arena above the lower bound")


if __name__ == "__main__":
    main()
