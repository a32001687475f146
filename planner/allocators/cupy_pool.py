"""The `cupy` strategy: what CuPy's memory pool would reserve."""

from planner.allocators.settings import UNLIMITED
from planner.allocators.workload import Detail, Kind, Limits, Outcome, history_of, workload_of
from planner.core.columns import constant
from planner.core.history import Action
from planner.core.trace import Trace
from planner.strategies.options import Options
from planner.strategies.strategy import Request, Simulated, Strategy


def simulate(trace: Trace, capacity: int | None, detail: Detail = Detail.totals) -> Outcome:
    """A recorded call to empty_cache becomes one to free_all_blocks."""
    workload = workload_of(trace)
    if history := history_of(trace):
        calls = history.events.of(Action.segment_free, Action.segment_unmap)
        calls = calls.where(calls.forced == 0)
        workload = workload.obeying(calls, constant(Kind.empty_pool, len(calls.time)))
    limits = Limits(UNLIMITED if capacity is None else capacity)
    return workload.run_cupy(limits, detail)


def _run(request: Request, options: Options) -> Simulated:
    trace = request.trace
    outcome = simulate(trace, request.capacity)
    note = None
    if history_of(trace) and (earlier := int((trace.buffers.start == 0).sum())):
        note = (
            f"the recording starts mid-run, so this assumes that the {earlier:,} earlier blocks "
            "were allocated first, in an empty pool"
        )
    failure = outcome.failure(request.capacity)
    return Simulated(outcome.peak_reserved, trace.live_bytes, failure, note=note)


CUPY = Strategy("cupy", "allocator", "CuPy's memory pool; --capacity is its limit.", _run)
