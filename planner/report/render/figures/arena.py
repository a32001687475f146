"""The arena as a map of address against time."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from planner.core.plan import Plan
from planner.core.tables import KINDS
from planner.core.trace import Trace
from planner.core.units import format_bytes
from planner.report.render.figures.style import KIND_COLOURS, SKY, finish, label_bytes, rectangles
from planner.report.series import Made, layout_of

_MOST_OUTLINED = 3000  # past this, outlines hide the colours and vector files grow huge


def plot_arena(ax: Axes, trace: Trace, plan: Plan) -> None:
    """A rectangle for each placement, coloured by kind. Repeats and transfers are marked."""
    layout = layout_of(trace, plan)
    buffer, start, end, offset = layout.held
    top, placed = offset + trace.buffers.size[buffer], offset >= 0
    corners, kind = np.stack([start, end, offset, top]), trace.buffers.kind[buffer]
    crowded = len(buffer) > _MOST_OUTLINED
    shade = 1 - 0.06 * crowded * (np.arange(len(buffer))[:, None] % 5)  # in place of outlines

    for name, colour in KIND_COLOURS.items():
        if (rows := placed & (kind == KINDS.index(name))).any():
            rectangles(
                ax,
                *corners[:, rows],
                facecolors=shade[rows] * to_rgb(colour if kind.any() else SKY),
                edgecolors="white",
                linewidths=0 if crowded else 0.15,
                label=name if kind.any() else None,
                rasterized=crowded,
            )
    for made, hatch in ((Made.recomputed, "////"), (Made.fetched, "....")):
        if (rows := layout.made == made).any():
            look = {"facecolors": "none", "edgecolors": "black", "linewidths": 0, "hatch": hatch}
            rectangles(ax, *corners[:, rows], **look, label=made.name, rasterized=crowded)
    flights = layout.flights
    for to_host, marker, label in ((1, "^", "copy to the host"), (0, "v", "copy to the device")):
        if (rows := flights.to_host == to_host).any():
            middle = ((offset + top) / 2)[flights.copy[rows]]
            ax.hlines(middle, flights.start[rows], flights.end[rows], "black", linewidth=0.6)
            ax.plot(flights.start[rows], middle, marker, color="black", ms=3, label=label)

    height = max(int(top[placed].max(initial=0)), 1)
    if len(buffer):
        ax.set_xlim(int(start.min()), int(end.max()))
    ax.set_ylim(0, height * 1.03)
    ax.set_xlabel("step" if trace.ops else "time")
    label_bytes(ax.yaxis, "address", height)
    finish(ax, f"{trace.name}: {plan.strategy}, {format_bytes(plan.peak_bytes)}")
