"""The operator graph of a small trace."""

from collections import Counter

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from planner.core.errors import InputError
from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.core.units import format_bytes
from planner.report.render.figures.style import PALETTE, finish, plain

MOST_OPS = 60
_ROWS = 9  # a longer graph snakes through further columns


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
