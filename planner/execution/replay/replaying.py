"""Proving a plan on real memory, independently of the verifier."""

import os
from dataclasses import dataclass
from typing import Literal, get_args

from planner._native import replayer
from planner.core.errors import InputError, InvalidPlanError, quote, suggest
from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.core.units import format_bytes
from planner.core.verify import describe_step
from planner.execution.gpu import why_no_gpu, why_no_kernels
from planner.execution.replay.gpu_replay import run_on_gpu

Backend = Literal["auto", "gpu", "host"]

_MESSAGES = {
    "wrong-bytes": "{buffer} holds the wrong bytes at {when}",
    "no-memory": "{buffer} is needed at {when}, but has no memory",
    "in-flight": "{buffer} is read at {when}, while its copy from the host is in flight",
    "not-on-host": "{buffer} is fetched before {when}, when it is not yet on the host",
    "impossible-transfer": "{buffer} has a transfer that cannot be carried out",
    "out-of-sequence": "{when} is random or runs once, and comes after a later one of those",
    "ran-twice": "{when} has its effect a second time",
    "needs-version-2": "the plan reorders or transfers at {when}, but is of version 1",
    "needs-version-3": "{buffer} lives on the host, but the plan is older than version 3",
    "not-for-host": "{buffer} cannot live on the host, or is named twice",
    "never-fetched": "{buffer} lives on the host, and nothing fills its placement at {when}",
    "two-copies": "{buffer} is fetched before {when}, while another copy is on the device",
    "stale-copy": "{buffer} is fetched before {when}, but the host's copy is stale",
    "lost-update": "an update of {buffer} is lost: the host's copy is stale at the finish",
    "outside-arena": "{buffer} lies outside the arena",
    "not-placeable": "{buffer} is placed, but is a view or is external",
    "placed-twice": "{buffer} is placed twice",
    "unknown-op": "{when} names an operator that the trace lacks",
    "ops-left-out": "some operators never run",
}


@dataclass(frozen=True)
class Replay:
    backend: Literal["gpu", "host"]
    ok: bool
    full_size: bool  # at the plan's own addresses, rather than compacted ones
    reason: str | None = None
    note: str | None = None  # why a GPU that is there was not used

    def __str__(self) -> str:
        where = "the GPU" if self.backend == "gpu" else "the host"
        how = "at full size" if self.full_size else "with compacted addresses"
        note = f" ({self.note})" if self.note else ""
        return f"replay {'passed' if self.ok else 'FAILED'} on {where} {how}{note}"


def pick_backend(backend: str) -> Literal["gpu", "host"]:
    if backend not in get_args(Backend):
        raise InputError(
            f"cannot replay on {quote(backend)}; {suggest(backend, get_args(Backend))}"
        )
    if backend == "host":
        return "host"
    reason = why_no_kernels()
    if reason and backend == "gpu":
        raise InputError(f"cannot replay on the GPU: {reason}. Replay on the host instead")
    return "host" if reason else "gpu"


def try_replay(
    trace: Trace, plan: Plan, backend: Backend = "auto", full_size: bool | None = None
) -> Replay:
    """Like `replay`, but a failure is an outcome and not an error."""
    picked = pick_backend(backend)
    note = why_no_kernels() if backend == "auto" and not why_no_gpu() else None
    plan = plan.bound_to(trace)
    run = run_on_gpu if picked == "gpu" else replayer.run_on_host
    failure, whole = None, full_size or (full_size is None and picked == "gpu")
    if whole:
        try:
            if picked == "host" and plan.peak_bytes + _copied_bytes(trace, plan) > _host_memory():
                raise MemoryError
            failure = run(trace, plan, False)
        except MemoryError:
            if full_size:
                size = format_bytes(plan.peak_bytes)
                raise InputError(f"the {picked} has no room for an arena of {size}") from None
            whole = False
    # At full size a one-byte overlap goes unseen once in 256 times; compacted, it is a whole word.
    failure = failure or run(trace, plan, True)
    if failure is None:
        return Replay(picked, True, whole, note=note)
    cause, buffer, step = failure
    reason = _MESSAGES[cause].format(
        buffer=quote(trace.buffers.ids[buffer]) if buffer >= 0 else None,
        when=describe_step(trace, plan, step),
    )
    return Replay(picked, False, whole, reason, note)


def replay(
    trace: Trace, plan: Plan, backend: Backend = "auto", *, full_size: bool | None = None
) -> Replay:
    """Run the plan on memory, checking every read. Raises InvalidPlanError if a value is lost.

    By default the GPU works at full size where the arena fits, and the host compacts addresses.
    """
    outcome = try_replay(trace, plan, backend, full_size)
    if not outcome.ok:
        raise InvalidPlanError(f"{outcome}: {outcome.reason}")
    return outcome


def _copied_bytes(trace: Trace, plan: Plan) -> int:
    return sum(trace.buffers.size[list(set(plan.transfer_table[::4].tolist()))].tolist())


def _host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
