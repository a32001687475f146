"""The check that every plan passes, and the only source of a plan's figures."""

from dataclasses import dataclass

from planner._native import verifier
from planner.core.errors import InvalidPlanError, quote
from planner.core.plan import Plan
from planner.core.trace import Trace

_MESSAGES = {
    "external-left-out": "peak_bytes leaves out the external buffers",
    "takes-no-placement": "{buffer} is placed at {when}, but is a view or is external",
    "empty-lifetime": "{buffer}, placed at {when}, has an empty lifetime",
    "below-arena": "{buffer}, placed at {when}, lies below the arena",
    "past-arena": "{buffer}, placed at {when}, ends past the arena",
    "unaligned": "{buffer}, placed at {when}, is not aligned",
    "left-fixed-offset": "{buffer}, placed at {when}, is not at its fixed offset",
    "not-placed-once": "{buffer} needs exactly one placement",
    "not-placed-per-run": "{buffer} needs one placement for each run of its operator",
    "not-held": "{buffer} must be held at {when}, but is not",
    "not-kept": "{buffer} must be in memory at the finish, but is not",
    "schedule-without-ops": "the plan has a schedule, but the trace has no operators",
    "unknown-op": "{when} names an operator that the trace lacks",
    "out-of-order": "{when} runs before an earlier operator has run",
    "sequence-broken": "{when} is random or runs once, and changes places with another such",
    "crosses-update": "{when} changes places with an update or a reader of {buffer}",
    "transfers-in-version-1": "the plan has transfers, which need version 2",
    "not-transferable": "{buffer} is transferred, but is neither computed nor in on_host",
    "on-host-before-version-3": "the plan has sources on the host, which need version 3",
    "not-for-host": "{buffer} cannot live on the host: only a source can that is held for the "
    "whole step, is not external and has no fixed offset",
    "on-host-twice": "on_host names {buffer} twice",
    "placed-unfetched": "{buffer} lives on the host, but is placed at {when} without a fetch",
    "two-copies": "{buffer} lives on the host, but has two copies on the device at {when}",
    "updated-in-flight": "{when} updates {buffer} while it is being sent to the host",
    "update-lost": "the update of {buffer} at {when} is lost: that copy is never sent back",
    "transfer-outside": "{buffer} is transferred outside the schedule, or ends before it starts",
    "sent-twice": "{buffer} is sent to the host twice",
    "sent-unheld": "{buffer} is sent to the host before {when}, but is not held until that ends",
    "fetched-unsent": "{buffer} is fetched before {when}, when it is not yet on the host",
    "fetched-unplaced": "{buffer} is fetched before {when}, but no placement starts there",
    "freed-in-flight": "{buffer} is freed while its fetch, issued before {when}, is in flight",
    "ops-left-out": "the schedule leaves out operators",
    "repeats-run-once": "{when} repeats an operator that may run only once",
    "cost-overflow": "the plan's time overflows at {when}",
    "read-missing": "{when} reads {buffer}, which is not in memory",
    "read-changed": "{when} recomputes from {buffer}, which has been updated since",
    "overlap": "{buffer} overlaps {other} at {when}",
}


@dataclass(frozen=True)
class Figures:
    """What a valid plan needs."""

    peak_bytes: int
    live_bytes: int
    recompute_cost: int
    recomputed_ops: int
    stall_cost: int = 0  # nanoseconds that steps wait for transfers
    host_bytes: int = 0  # the most that is on the host at once


def verify(trace: Trace, plan: Plan) -> Figures:
    """Check the plan and measure it. Raises InvalidPlanError with the first broken rule."""
    plan = plan.bound_to(trace)
    fault, figures = verifier.check(trace, plan)
    if fault is None:
        return Figures(plan.peak_bytes, *figures)
    rule, buffer, step, other = fault
    ids = trace.buffers.ids
    raise InvalidPlanError(
        _MESSAGES[rule].format(
            buffer=quote(ids[buffer]) if buffer >= 0 else None,
            other=quote(ids[other]) if other >= 0 else None,
            when=describe_step(trace, plan, step),
        )
    )


def describe_step(trace: Trace, plan: Plan, step: int) -> str:
    if not trace.ops:
        return f"time {step}"
    if 0 <= step < len(plan.schedule) and 0 <= plan.schedule[step] < len(trace.ops):
        op = plan.schedule[step]
        return f"step {step} (operator {op}, {quote(trace.ops.names[op])})"
    return f"step {step}"
