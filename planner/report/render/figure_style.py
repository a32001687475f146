"""What the figures have in common."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PolyCollection
from matplotlib.ticker import FuncFormatter, MaxNLocator, MultipleLocator

from planner.core.tables import KINDS
from planner.core.text import printable

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
BLUE, ORANGE, GREEN, PINK = "#0072B2", "#E69F00", "#009E73", "#CC79A7"
SKY, RED, YELLOW, GREY = "#56B4E9", "#D55E00", "#F0E442", "#999999"
PALETTE = (BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, GREY)

# From the bottom of a stack to its top: what stays longest comes first.
KIND_COLOURS = {
    "parameter": BLUE,
    "optimizer-state": PINK,
    "input": YELLOW,
    "unknown": GREY,
    "parameter-gradient": GREEN,
    "activation": SKY,
    "gradient": ORANGE,
    "workspace": RED,
}
assert KIND_COLOURS.keys() == set(KINDS)

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def plain(text: str, limit: int = 60) -> str:
    """A name from a trace, which matplotlib must not take for mathematics."""
    short = text if len(text) <= limit else text[: limit - 1] + "…"
    return printable(short).replace("$", r"\$")


def label_bytes(axis: Axis, what: str, largest: float) -> None:
    """Round ticks in the binary unit that suits the largest value."""
    power = min(max(int(largest).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    unit = 1024**power
    ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(0, max(largest, 1) / unit)
    axis.set_major_locator(MultipleLocator((ticks[1] - ticks[0]) * unit))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value / unit:g}"))
    axis.set_label_text(f"{what} ({_UNITS[power]})")


def rectangles(ax: Axes, left: Any, right: Any, bottom: Any, top: Any, **look: Any) -> None:
    across = np.stack([left, right, right, left], axis=1)
    up = np.stack([bottom, bottom, top, top], axis=1)
    corners: Any = np.stack([across, up], axis=2).astype(float)
    ax.add_collection(PolyCollection(corners, **look), autolim=False)


def finish(ax: Axes, title: str) -> None:
    ax.set_title(plain(title, 90), loc="left")
    ax.spines[["top", "right"]].set_visible(False)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize="small")
