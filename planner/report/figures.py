"""Figures. Each `plot_` function draws on a matplotlib `Axes` that the caller supplies."""

from collections import Counter
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb, to_rgba
from matplotlib.ticker import PercentFormatter

from planner.core.columns import Column
from planner.core.errors import InputError
from planner.core.history import Action
from planner.core.plan import Plan
from planner.core.tables import KINDS
from planner.core.trace import Trace
from planner.core.units import format_bytes
from planner.diagnosis.heap_state import Heap
from planner.report import series
from planner.report.outcomes import Sweep
from planner.report.render.figure_style import (
    BLUE,
    GREEN,
    GREY,
    KIND_COLOURS,
    ORANGE,
    PALETTE,
    RED,
    SKY,
    finish,
    label_bytes,
    plain,
    rectangles,
)
from planner.report.results import TraceReport

_ROLES = {
    "placement": (BLUE, "placement"),
    "recompute": (GREEN, "with recomputation"),
    "allocator": (GREY, "allocator model"),
}
_WIDEST = 3  # times the bound; `naive` would otherwise squeeze the rest into a corner
_HIGHEST_OVERHEAD = 1.05
_MOST_OUTLINED = 3000  # past this, outlines hide the colours and vector files grow huge
_FREE = "#DDDDDD"
MOST_OPS = 60
_ROWS = 9  # a longer graph snakes through further columns


def plot_strategies(ax: Axes, report: TraceReport) -> None:
    """Each strategy's peak, beside the lower bound, the recorded allocator and the budget."""
    results = [(result, result.peak_bytes) for result in report.results if result.peak_bytes]
    lines = [
        (report.lower_bound_bytes, "bound without recomputation", "black", "-"),
        (report.recorded_reserved_bytes, "recorded allocator", RED, ":"),
        (report.budget_bytes, "budget", "black", "--"),
    ]
    widest_bar = max((peak for _, peak in results), default=1)
    width = max(min(widest_bar, _WIDEST * report.lower_bound_bytes), *(at or 1 for at, *_ in lines))

    labelled = set()
    for row, (result, peak) in enumerate(results):
        colour, role = _ROLES[result.role]
        ax.barh(row, min(peak, width), 0.7, color=colour, label=None if role in labelled else role)
        labelled.add(role)
        text = ("… " if peak > width else "") + format_bytes(peak)
        text += f", +{result.overhead:.1%} time" if result.overhead else ""
        ax.annotate(
            text,
            (min(peak, width), row),
            (5, 0),
            textcoords="offset points",
            va="center",
            size="small",
            zorder=3,
            weight="bold" if result.strategy == report.chosen else "normal",
            bbox={"facecolor": "white", "linewidth": 0, "pad": 1},
        )
    for at, label, colour, dashes in lines:
        if at is not None:
            ax.axvline(at, color=colour, linestyle=dashes, linewidth=1, label=label, zorder=2)
    ax.set_yticks(range(len(results)), [plain(result.strategy, 30) for result, _ in results])
    ax.set_ylim(max(len(results), 1) - 0.5, -0.5)
    ax.set_xlim(0, width * 1.3)
    label_bytes(ax.xaxis, "peak memory", width)
    finish(ax, report.name)


def plot_overhead(ax: Axes, sweep: Sweep) -> None:
    """The overhead at each budget that was met, with the bound if the sweep has it."""
    draw_overheads(ax, series.overheads(sweep.points), sweep.points[0])


def draw_overheads(ax: Axes, overheads: series.Overheads, report: TraceReport) -> None:
    # Labels start with a space, because matplotlib hides one that starts with an underscore.
    curves = reversed(overheads.curves.items())
    for (name, curve), colour, marker in zip(curves, cycle(PALETTE), cycle("os^Dv")):
        points = np.reshape(curve, (-1, 2)).T
        ax.plot(*points, marker=marker, ms=4, color=colour, label=f" {plain(name, 30)}")
    if overheads.bound:
        bound = np.transpose(overheads.bound)
        ax.plot(*bound, "--", color="black", linewidth=1, label=" lower bound")
    if overheads.checkpointing:
        ax.plot(*overheads.checkpointing, "*", color="black", ms=10, label=" block checkpointing")
    largest = max(ax.dataLim.x1, report.budget_bytes or 1)
    ax.set_xlim(0, largest * 1.03)
    ax.set_ylim(0, min(max(ax.get_ylim()[1], 0.01), _HIGHEST_OVERHEAD))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set_ylabel("overhead")
    label_bytes(
        ax.xaxis, "budget" if report.budget_on == "arena" else "budget on live bytes", largest
    )
    finish(ax, f"{report.name}: the price of a budget")


def _frame(ax: Axes, trace: Trace, times: Column, highest: int) -> None:
    ax.set_xlim(int(times[0]), int(times[-1]))
    ax.set_ylim(0, max(highest, 1) * 1.05)
    ax.set_xlabel("operator" if trace.ops else "time")
    label_bytes(ax.yaxis, "memory", highest)


def plot_memory(
    ax: Axes, trace: Trace, plan: Plan | None = None, budget: int | None = None
) -> None:
    """Live bytes stacked by kind, under a plan's schedule or else as recorded."""
    layout = series.layout_of(trace, plan)
    times, live = series.live_by_kind(trace, layout)
    shown = {name: colour for name, colour in KIND_COLOURS.items() if live[KINDS.index(name)].any()}
    rows = [KINDS.index(name) for name in shown]
    if list(shown) == ["unknown"]:
        shown = {"live": SKY}
    if shown:
        ax.stackplot(
            times, live[rows], labels=shown, colors=list(shown.values()), step="post", linewidth=0
        )
    if budget is not None:
        ax.axhline(budget, color="black", linestyle="--", linewidth=1, label="budget")
    highest = max(int(live.sum(axis=0).max()), budget or 0)
    if host := series.on_host(trace, layout):
        ax.step(*host, where="post", color="black", linestyle=":", linewidth=1, label="on the host")
        highest = max(highest, int(host.values.max()))
    _frame(ax, trace, times, highest)
    finish(ax, f"{trace.name}: live memory {f'under {plan.strategy}' if plan else 'as recorded'}")


def plot_reserved(ax: Axes, trace: Trace) -> None:
    """What the recorded allocator held from the driver, against what the program used."""
    history, curve = trace.history, series.reserved(trace)
    if history is None or curve is None:
        raise InputError(f"{trace.name} has no allocator history; a memory snapshot has one")
    times, live = series.live_by_kind(trace, series.layout_of(trace))
    changes, reserved = curve
    ax.fill_between(changes, reserved, step="post", color=ORANGE, linewidth=0, label="reserved")
    ax.fill_between(times, live.sum(axis=0), step="post", color=SKY, linewidth=0, label="live")
    for index, time in enumerate(history.events.of(Action.oom).time):
        ax.axvline(time, color=RED, linewidth=1, label=None if index else "out of memory")
    _frame(ax, trace, changes, max(int(reserved.max()), trace.live_bytes))
    ax.set_xlabel("allocator event")
    finish(ax, f"{trace.name}: reserved against live")


def plot_arena(ax: Axes, trace: Trace, plan: Plan) -> None:
    """A rectangle for each placement, coloured by kind. Repeats and transfers are marked."""
    layout = series.layout_of(trace, plan)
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
    for made, hatch in ((series.Made.recomputed, "////"), (series.Made.fetched, "....")):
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
    ax.set_xlabel("operator" if trace.ops else "time")
    label_bytes(ax.yaxis, "address", height)
    finish(ax, f"{trace.name}: {plan.strategy}, {format_bytes(plan.peak_bytes)}")


def plot_heap(ax: Axes, heap: Heap, title: str) -> None:
    """A row for each segment, as tall as the segment is large, so that area stands for bytes."""
    sizes = heap.segments.size
    order = np.argsort(-sizes, kind="stable")
    bottom = np.cumsum(sizes[order])[np.argsort(order)]
    top, reserved = bottom - sizes, max(int(sizes.sum()), 1)
    pins, pending = np.isin(heap.segment, heap.pinned), heap.pending != 0
    edges = {"edgecolors": "white", "linewidths": 0.2}
    if len(sizes):
        rectangles(ax, 0 * sizes, sizes > 0, top, bottom, facecolors=_FREE, label="free", **edges)
    for label, colour, blocks in [
        ("live", SKY, ~pins & ~pending),
        ("in use on another stream", ORANGE, pending),
        ("pins a mostly free segment", RED, pins & ~pending),
    ]:
        if blocks.any():
            row, start = heap.segment[blocks], heap.offset[blocks]
            left, right = start / sizes[row], (start + heap.size[blocks]) / sizes[row]
            look = {"color": colour, "linewidths": 0.2, "label": label}
            rectangles(ax, left, right, top[row], bottom[row], **look)
    ax.set_xlim(0, 1)
    ax.set_ylim(reserved, 0)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set_xlabel("place in the segment")
    label_bytes(ax.yaxis, "segments, largest first", reserved)
    finish(ax, title)


def _positions(parents: list[set[int]]) -> list[tuple[float, float]]:
    """Each operator goes one row below its lowest parent, beside others of the same depth."""
    depths: list[int] = []
    for each in parents:
        depths.append(max((depths[parent] + 1 for parent in each), default=0))
    # One with no parent, such as a weight's transpose, goes just above its first reader.
    for op in reversed(range(len(parents))):
        readers = [depths[child] for child, each in enumerate(parents) if op in each]
        if readers and not parents[op]:
            depths[op] = min(readers) - 1
    widths = Counter(depths)
    lanes = [
        max(widths[depth] for depth in range(first, first + _ROWS))
        for first in range(0, max(depths) + 1, _ROWS)
    ]
    positions, taken = [], Counter[int]()
    for depth in depths:
        fold, row = divmod(depth, _ROWS)
        row = _ROWS - 1 - row if fold % 2 else row
        positions.append((float(sum(lanes[:fold]) + taken[depth]), float(-row)))
        taken[depth] += 1
    return positions


def plot_graph(ax: Axes, trace: Trace, plan: Plan) -> None:
    """Operators as boxes. Those whose outputs start at one address share a colour and a number."""
    if not 0 < len(trace.ops) <= MOST_OPS:
        raise InputError(f"a graph needs 1 to {MOST_OPS} operators, not {len(trace.ops)}")
    plan = plan.bound_to(trace)
    offset_of = dict(zip(plan.buffer[::-1].tolist(), plan.offset[::-1].tolist(), strict=True))
    maker, size = trace.producer.tolist(), trace.buffers.size.tolist()
    parents = [
        {max(maker[b], maker[trace.storage[b]]) for b in inputs} - {-1}
        for inputs in trace.ops.inputs
    ]
    positions = _positions(parents)

    blocks: dict[int, int] = {}
    boxes = []
    for name, outputs, (x, y) in zip(trace.ops.names, trace.ops.outputs, positions, strict=True):
        largest = max((b for b in outputs if b in offset_of), key=size.__getitem__, default=None)
        label, colour = plain(name, 18), to_rgba("white")
        if largest is not None:
            block = blocks.setdefault(offset_of[largest], len(blocks))
            label += f"\n{format_bytes(size[largest])}, block {block}"
            red, green, blue, _ = to_rgba(PALETTE[block % len(PALETTE)])
            colour = ((red + 1) / 2, (green + 1) / 2, (blue + 1) / 2, 1)  # light enough for text
        box = {"boxstyle": "round", "facecolor": colour, "edgecolor": "0.4", "linewidth": 0.5}
        boxes.append(ax.text(x, y, label, ha="center", va="center", size=6, bbox=box, zorder=3))

    for op, each in enumerate(parents):
        for parent in each:
            (x0, y0), (x1, y1) = positions[parent], positions[op]
            skips = x0 == x1 and abs(y0 - y1) > 1
            arrow = {
                "arrowstyle": "-|>",
                "color": "0.45",
                "linewidth": 0.6,
                "mutation_scale": 7,
                "connectionstyle": f"arc3,rad={-0.9 / abs(y0 - y1) ** 0.5 if skips else 0}",
                "patchA": boxes[parent].get_bbox_patch(),
                "patchB": boxes[op].get_bbox_patch(),
            }
            ax.annotate("", positions[op], positions[parent], arrowprops=arrow, zorder=4)

    ax.set_xlim(-0.6, max(x for x, _ in positions) + 0.6)
    ax.set_ylim(min(y for _, y in positions) - 0.5, 0.5)
    ax.set_axis_off()
    finish(ax, f"{trace.name}: blocks shared under {plan.strategy}")
