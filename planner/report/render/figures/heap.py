"""The allocator's segments at one moment."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from planner.diagnosis.heap_state import Heap
from planner.report.render.figures.style import ORANGE, RED, SKY, finish, label_bytes, rectangles

_FREE = "#DDDDDD"


def plot_heap(ax: Axes, heap: Heap, title: str) -> None:
    """A row for each segment, largest first, with its blocks in use."""
    sizes = heap.segments.size
    row = np.argsort(np.argsort(-sizes, kind="stable")) + 1
    pins, pending = np.isin(heap.segment, heap.pinned), heap.pending != 0
    if len(sizes):
        rectangles(ax, 0 * sizes, sizes, row - 0.4, row + 0.4, facecolors=_FREE, label="free")
    for label, colour, blocks in [
        ("live", SKY, ~pins & ~pending),
        ("in use on another stream", ORANGE, pending),
        ("pins a mostly free segment", RED, pins & ~pending),
    ]:
        if blocks.any():
            left, middle = heap.offset[blocks], row[heap.segment[blocks]]
            corners = left, left + heap.size[blocks], middle - 0.4, middle + 0.4
            rectangles(ax, *corners, color=colour, linewidths=0.2, label=label)
    widest = int(sizes.max(initial=1))
    ax.set_xlim(0, widest)
    ax.set_ylim(len(sizes) + 0.6, 0.4)
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_ylabel("segments, largest first")
    label_bytes(ax.xaxis, "offset in the segment", widest)
    finish(ax, title)
