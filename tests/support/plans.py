"""Plans for tests: arbitrary schedules, and damage done to valid plans."""

import importlib.util
import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st

from planner._native import classic
from planner.core.lifetimes import Lifetimes
from planner.formats import plan_file, trace_file
from tests.support import corpus


def lay_out(trace, schedule=None, alignment=None):
    """First-fit over any schedule, unverified."""
    lifetimes = Lifetimes(trace, alignment or trace.alignment, schedule)
    return lifetimes.plan(classic.first_fit(lifetimes.blocks))


def edited(plan, column, row, value):
    values = getattr(plan, column).copy()
    values[row] = value
    return replace(plan, **{column: values})


def without_row(plan, row):
    names = ("buffer", "start", "end", "offset")
    return replace(plan, **{name: np.delete(getattr(plan, name), row) for name in names})


@st.composite
def schedules(draw, trace):
    """The recorded order with earlier operators repeated, whether that is allowed or not."""
    schedule = []
    for op in range(len(trace.ops)):
        schedule.append(op)
        if draw(st.integers(0, 3)) == 3:
            schedule += draw(st.lists(st.integers(0, op), max_size=3))
    return schedule


@st.composite
def nudged(draw, plan):
    """The plan with one small change, which may or may not break it."""
    assume(len(plan.buffer))
    row = draw(st.integers(0, len(plan.buffer) - 1))
    other = draw(st.integers(0, len(plan.buffer) - 1))
    step = draw(st.sampled_from([-1, 1]))
    changes = [
        lambda: edited(plan, "offset", row, plan.offset[other]),
        lambda: edited(plan, "offset", row, plan.offset[row] + step * plan.alignment),
        lambda: edited(plan, "offset", row, plan.offset[row] + step),
        lambda: edited(plan, "start", row, plan.start[row] + step),
        lambda: edited(plan, "end", row, plan.end[row] + step),
        lambda: edited(plan, "buffer", row, draw(st.integers(0, len(plan.ids) - 1))),
        lambda: without_row(plan, row),
        lambda: replace(plan, peak_bytes=max(plan.peak_bytes + step, 0)),
    ]
    if len(plan.schedule):
        at = draw(st.integers(0, len(plan.schedule) - 1))
        changes.append(lambda: edited(plan, "schedule", at, plan.schedule[at] + step))
    return draw(st.sampled_from(changes))()


@st.composite
def overlapping_by_a_byte(draw, trace, plan):
    """One placement moved onto the last byte of another that is live with it."""
    size = trace.buffers.size[plan.buffer]
    rows = np.flatnonzero(size > 1).tolist()
    pairs = [
        (moved, other)
        for moved in rows
        for other in rows
        if moved != other and plan.start[moved] <= plan.start[other] < plan.end[moved]
    ]
    assume(pairs)
    moved, other = draw(st.permutations(draw(st.sampled_from(pairs))))
    damaged = edited(plan, "offset", moved, plan.offset[other] + size[other] - 1)
    return replace(damaged, peak_bytes=plan.peak_bytes + int(size[moved]))


@cache
def _second_opinion():
    path = corpus.FOLDER.parent / "tools/check_plan.py"
    if not path.exists():
        pytest.skip("check_plan.py is not beside the corpus")
    spec = importlib.util.spec_from_file_location("check_plan", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def second_opinion(trace, plan):
    """The figures by an independent statement of the rules, or None for an invalid plan."""
    checker = _second_opinion()
    try:
        return checker.check(
            json.loads(trace_file.encode(trace)), json.loads(plan_file.encode(plan))
        )
    except checker.BadPlan:
        return None
