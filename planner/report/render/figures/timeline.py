"""Memory over time."""

from matplotlib.axes import Axes

from planner.core.columns import Column
from planner.core.errors import InputError
from planner.core.history import Action
from planner.core.plan import Plan
from planner.core.tables import KINDS
from planner.core.trace import Trace
from planner.report import series
from planner.report.render.figures.style import KIND_COLOURS, ORANGE, RED, SKY, finish, label_bytes


def _frame(ax: Axes, trace: Trace, times: Column, highest: int) -> None:
    ax.set_xlim(int(times[0]), int(times[-1]))
    ax.set_ylim(0, max(highest, 1) * 1.05)
    ax.set_xlabel("step" if trace.ops else "time")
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
