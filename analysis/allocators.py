"""How much do real allocators waste, and which settings help?"""

import os
import sys
from pathlib import Path

import planner
from analysis.pages import FOLDER, plot_shares, write_table
from planner.core.units import format_bytes
from planner.report.figure_files import saved_figure

COMPARED = {
    "Expandable": "torch:expandable_segments:True",
    "Split 128": "torch:max_split_size_mb:128",
    "Divisions 4": "torch:roundup_power2_divisions:4",
    "Static plan": "pack",
}


def main() -> None:
    paths = sorted(Path(os.environ.get("PLANNER_CORPUS", ""), "snapshots").glob("*.pickle"))
    if not paths:
        print("allocators.md is left as it is: it says how to get its snapshots", file=sys.stderr)
        return
    reports = planner.evaluate(paths, COMPARED.values()).traces
    peaks = {"Recorded": [report.recorded_reserved_bytes for report in reports]}
    peaks |= {label: [r[text].peak_bytes for r in reports] for label, text in COMPARED.items()}
    waste = {
        label: [peak / report.live_bytes - 1 for peak, report in zip(row, reports, strict=True)]
        for label, row in peaks.items()
    }
    rows = [
        [report.name, format_bytes(report.live_bytes), *(f"{w[row]:.1%}" for w in waste.values())]
        for row, report in enumerate(reports)
    ]
    write_table("allocators", ["Snapshot", "Live peak", *waste], rows)
    with saved_figure(FOLDER / "allocators.png", (8.5, 5.5)) as figure:
        names = [report.name for report in reports]
        plot_shares(figure.add_subplot(), names, waste, "Reserved above the live peak")


if __name__ == "__main__":
    main()
