"""Which copy of each storage a plan's steps make, take over and end. Copies are its placements."""

from collections import defaultdict
from typing import NamedTuple

from planner.core.columns import NONE
from planner.core.errors import NotApplicableError
from planner.core.plan import Plan
from planner.training.eager.lowering.step_trace import StepTrace


class PlanStep(NamedTuple):
    action: int | None  # None for an operator that stands for no kernel
    is_repeat: bool
    makes: dict[int, int]  # by storage
    takes_over: dict[int, int]  # a new copy, and the ending one whose bytes it gets
    ends: list[int]


def follow(step_trace: StepTrace, plan: Plan) -> list[PlanStep]:
    rows, starts, ends, offsets = (
        values.tolist() for values in (plan.buffer, plan.start, plan.end, plan.offset)
    )
    overwrites = step_trace.trace.buffers.overwrites.tolist()
    copy_at = {pair: copy for copy, pair in enumerate(zip(starts, rows, strict=True))}
    newest: dict[int, int] = {}
    ending: dict[int, list[int]] = defaultdict(list)
    steps, first_runs = [], 0
    for at, op in enumerate(plan.schedule.tolist()):
        if any(ends[newest[row]] <= at for row in step_trace.reads[op].values()):
            raise NotApplicableError("the plan reads an older copy of a buffer after a newer one")
        makes = {number: copy_at[at, row] for number, row in step_trace.makes[op].items()}
        takes_over = {}
        for copy in makes.values():
            old = newest[overwrites[rows[copy]]] if overwrites[rows[copy]] != NONE else None
            if old is not None and ends[old] == at + 1 and offsets[old] == offsets[copy]:
                takes_over[copy] = old
            newest[rows[copy]] = copy
            ending[ends[copy] - 1].append(copy)
        steps.append(
            PlanStep(step_trace.action_of[op], op < first_runs, makes, takes_over, ending[at])
        )
        first_runs = max(first_runs, op + 1)
    return steps
