"""What the scripts share: where the traces are, and how a page gets its table."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from planner.formats.outputs import write_whole
from planner.report.render.figure_style import PALETTE, finish

FOLDER = Path(__file__).parent
TRACES = sorted(FOLDER.parent.glob("traces/*.json"))


def write_table(page: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Replace the page's table, so that its figures are always the script's own."""
    lines = [headings, [":--", *["--:"] * (len(headings) - 1)], *rows]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    path = FOLDER / f"{page}.md"
    text = re.sub(r"(^\|.*\n)+", lambda _: table, path.read_text(), count=1, flags=re.MULTILINE)
    write_whole(path, text.encode())
    print(table)


def plot_shares(ax: Axes, names: Sequence[str], shares: dict[str, list[float]], title: str) -> None:
    """A group of bars for each name."""
    height = 0.8 / len(shares)
    for index, (label, values) in enumerate(shares.items()):
        rows = np.arange(len(names)) - 0.4 + (index + 0.5) * height
        ax.barh(rows, values, height, color=PALETTE[index], label=label)
    ax.set_yticks(range(len(names)), names)
    ax.invert_yaxis()
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    finish(ax, title)
