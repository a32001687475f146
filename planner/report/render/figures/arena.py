"""The arena as a map of address against time."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgb

from planner.core.plan import Plan
from planner.core.tables import KINDS
from planner.core.trace import Trace
from planner.core.units import format_bytes
from planner.report.render.figures.style import KIND_COLOURS, SKY, finish, label_bytes

_MOST_OUTLINED = 3000  # past this, outlines hide the colours and vector files grow huge


def plot_arena(ax: Axes, trace: Trace, plan: Plan) -> None:
    """One rectangle for each placement, coloured by kind. Recomputed copies are hatched."""
    plan = plan.bound_to(trace)
    top = plan.offset + trace.buffers.size[plan.buffer]
    across = np.stack([plan.start, plan.end, plan.end, plan.start], axis=1)
    up = np.stack([plan.offset, plan.offset, top, top], axis=1)
    corners = np.stack([across, up], axis=2).astype(float)
    kind = trace.buffers.kind[plan.buffer]
    crowded = len(corners) > _MOST_OUTLINED
    shade = 1 - 0.06 * crowded * (np.arange(len(corners))[:, None] % 5)  # in place of outlines

    for name, colour in KIND_COLOURS.items():
        if (rows := kind == KINDS.index(name)).any():
            shapes = PolyCollection(
                corners[rows],
                facecolors=shade[rows] * to_rgb(colour if kind.any() else SKY),
                edgecolors="white",
                linewidths=0 if crowded else 0.15,
                label=name if kind.any() else None,
                rasterized=crowded,
            )
            ax.add_collection(shapes, autolim=False)

    first_start = np.full(len(trace.buffers), np.iinfo(np.int64).max)
    np.minimum.at(first_start, plan.buffer, plan.start)
    if (recomputed := plan.start > first_start[plan.buffer]).any():
        marks = PolyCollection(
            corners[recomputed],  # type: ignore[arg-type]
            facecolors="none",
            edgecolors="black",
            linewidths=0,
            hatch="////",
            label="recomputed",
            rasterized=crowded,
        )
        ax.add_collection(marks, autolim=False)

    height = max(int(top.max(initial=0)), 1)
    if len(corners):
        ax.set_xlim(int(plan.start.min()), int(plan.end.max()))
    ax.set_ylim(0, height * 1.03)
    ax.set_xlabel("step" if trace.ops else "time")
    label_bytes(ax.yaxis, "address", height)
    finish(ax, f"{trace.name}: {plan.strategy}, {format_bytes(plan.peak_bytes)}")
