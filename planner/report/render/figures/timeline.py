"""Memory over time."""

import numpy as np
from matplotlib.axes import Axes

from planner.core.columns import Column
from planner.core.errors import InputError
from planner.core.history import Action
from planner.core.lifetimes import Lifetimes
from planner.core.plan import Plan
from planner.core.tables import KINDS
from planner.core.trace import Trace
from planner.report.render.figures.style import KIND_COLOURS, ORANGE, RED, SKY, finish, label_bytes

_MOST_POINTS = 4000


def _live_by_kind(trace: Trace, plan: Plan | None) -> tuple[Column, Column]:
    """The times at which memory changes, and a row of bytes for each kind."""
    lifetimes = Lifetimes(trace, 1, plan.schedule if plan else None, as_recorded=plan is None)
    buffers, blocks = trace.buffers, lifetimes.blocks
    # Blocks, not copies: what is written in place takes no more memory.
    kind = lifetimes.per_block(buffers.kind)
    times, at = np.unique(np.concatenate([blocks.start, blocks.end]), return_inverse=True)
    times = times if len(times) else np.arange(2)
    change = np.zeros((len(KINDS), len(times)), np.int64)
    np.add.at(change, (np.tile(kind, 2), at), np.concatenate([blocks.size, -blocks.size]))
    external = buffers.external != 0
    np.add.at(change, (buffers.kind[external], 0), buffers.size[external])
    live = np.cumsum(change, axis=1)
    if len(times) <= _MOST_POINTS:
        return times, live
    # Each stretch is drawn at its fullest moment, so thinning never hides a peak.
    stretches = np.array_split(np.arange(len(times)), _MOST_POINTS)
    total = live.sum(axis=0)
    fullest = [stretch[total[stretch].argmax()] for stretch in stretches]
    return times[[stretch[0] for stretch in stretches]], live[:, fullest]


def _frame(ax: Axes, trace: Trace, times: Column, highest: int) -> None:
    ax.set_xlim(int(times[0]), int(times[-1]))
    ax.set_ylim(0, max(highest, 1) * 1.05)
    ax.set_xlabel("step" if trace.ops else "time")
    label_bytes(ax.yaxis, "memory", highest)


def plot_memory(
    ax: Axes, trace: Trace, plan: Plan | None = None, budget: int | None = None
) -> None:
    """Live bytes stacked by kind, under a plan's schedule or else as recorded."""
    times, live = _live_by_kind(trace, plan)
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
    _frame(ax, trace, times, max(int(live.sum(axis=0).max()), budget or 0))
    finish(ax, f"{trace.name}: live memory {f'under {plan.strategy}' if plan else 'as recorded'}")


def plot_reserved(ax: Axes, trace: Trace) -> None:
    """What the recorded allocator held from the driver, against what the program used."""
    history = trace.history
    if history is None:
        raise InputError(f"{trace.name} has no allocator history; a memory snapshot has one")
    times, live = _live_by_kind(trace, None)
    changes = np.concatenate([[0], history.events.time, [history.finish]])
    reserved = np.append(history.reserved, history.reserved[-1])
    ax.fill_between(changes, reserved, step="post", color=ORANGE, linewidth=0, label="reserved")
    ax.fill_between(times, live.sum(axis=0), step="post", color=SKY, linewidth=0, label="live")
    for index, time in enumerate(history.events.of(Action.oom).time):
        ax.axvline(time, color=RED, linewidth=1, label=None if index else "out of memory")
    _frame(ax, trace, changes, max(int(reserved.max()), trace.live_bytes))
    ax.set_xlabel("allocator event")
    finish(ax, f"{trace.name}: reserved against live")
