"""Was it live data or fragmentation, what holds the memory, and what would help?"""

from planner.allocators.torch_model import TorchModel
from planner.core import progress
from planner.core.columns import NONE
from planner.core.errors import InputError
from planner.core.history import Events
from planner.core.trace import Trace
from planner.core.units import format_bytes, parse_bytes
from planner.diagnosis import remedies
from planner.diagnosis.growth import find_growth
from planner.diagnosis.heap_state import HeapState
from planner.diagnosis.results import Explanation, FailedRequest, Growth, Remedy
from planner.diagnosis.search import Search
from planner.diagnosis.timeline import Timeline
from planner.diagnosis.tuning import caveats, requirements
from planner.formats.files import StrPath
from planner.formats.loading import load
from planner.formats.pytorch.snapshot import NoLifetimesError

_FRAGMENTED_FROM = 0.1  # the share of the peak reserved that is never live
_FINAL_ONLY = "Without a usable history, neither the peak nor what would lower it can be known."


def load_any_state(path: StrPath, device: str | None = None) -> Trace:
    """As `load`, but a snapshot without a usable history gives its final state."""
    try:
        return load(path, device)
    except InputError as error:
        refusal = error.__context__  # `load` restates it with the file's name
        if not isinstance(refusal, NoLifetimesError) or refusal.final_state is None:
            raise
        object.__setattr__(refusal.final_state, "path", str(path))
        return refusal.final_state


def explain(
    trace: Trace | StrPath,
    at: int | str | None = None,
    *,
    capacity: int | str | None = None,
    top: int = 8,
) -> Explanation:
    """The allocator's memory at a point: `oom`, `peak`, `reserved`, `start`, `end` or a time.

    The default is the last failed request, or else the peak of live bytes. Lists have `top` rows.
    """
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}")
    limit = None if capacity is None else parse_bytes(capacity)
    trace = trace if isinstance(trace, Trace) else load_any_state(trace)
    with progress.task(f"Explaining {trace.name}", 4) as advance:
        model = TorchModel(trace)
        timeline = Timeline(model, limit)
        point, time = timeline.find(at)
        advance(1)
        state = HeapState(timeline, time)
        advance(1)
        growth = find_growth(timeline, top)
        advance(1)

        failures = timeline.failures
        needed = None
        if model.history:
            needed = time if point == "oom" else model.fatal_failure
        search = Search(model, limit, needed)
        failed = None
        if point == "oom":
            event = failures.where(failures.time == time)
            failed = state.failed_request(event, _room_at(event, state, model, limit))

        final_only = model.history is not None and model.history.finish == 1
        found, notes = [], []
        if not final_only:
            failure = None if needed is None else failures.where(failures.time == needed)
            found = [remedies.other_settings(search), remedies.static_plan(search, failure)]
            found.append(remedies.recomputation(search, found[-1].peak_bytes))
            notes = [*caveats(search, limit), *requirements(model, search.best())]

    peak_reserved = max(int(timeline.history.reserved.max()), state.reserved)
    peak_live = int(model.load.max(initial=0))
    finding = _at_failure(failed, state) if failed else _at_peak(peak_live, peak_reserved)
    return Explanation(
        path=trace.path,
        name=trace.name,
        device=trace.device,
        point="final state" if final_only else point,
        time=time,
        modelled=model.history is None,
        reproduced=model.reproduction.exact if model.reproduction and not final_only else None,
        peak_reserved_bytes=peak_reserved,
        capacity_bytes=search.capacity,
        reserved_bytes=state.reserved,
        live_bytes=state.live,
        rounding_bytes=state.rounding,
        pending_bytes=state.pending,
        stranded_bytes=state.stranded,
        releasable_bytes=state.releasable,
        largest_free_block_bytes=state.largest_free,
        failed_request=failed,
        holders=state.holders(top),
        pinned_segments=state.pinned_segments(top),
        growth=growth,
        baseline_bytes=None if final_only else search.current.peak_reserved,
        remedies=found,
        verdict=_FINAL_ONLY if final_only else finding + _leak(growth) + _advice(search, found),
        notes=notes,
    )


def _room_at(failure: Events, state: HeapState, model: TorchModel, capacity: int | None) -> int:
    """The most that the allocator could have held when the request failed."""
    device, fraction = model.recorded_limits
    if failure.device_free[0] != NONE and device < fraction:
        return state.reserved + int(failure.device_free[0])
    return min(device, fraction) if capacity is None else capacity


def _at_failure(failed: FailedRequest, state: HeapState) -> str:
    size = format_bytes(failed.size_bytes)
    if failed.cause == "live data":
        return (
            f"Live data: {format_bytes(state.live + state.pending)} was in use, so {size} more "
            "would not have fitted even with no fragmentation."
        )
    return (
        f"Fragmentation: there was room for {size}, but not in one piece. "
        f"{format_bytes(state.stranded)} was stranded, and the largest block that the request "
        f"could use was {format_bytes(failed.largest_usable_block_bytes)}."
    )


def _at_peak(live: int, reserved: int) -> str:
    if not reserved:
        return "The trace holds no memory."
    spare = 1 - live / reserved
    cause = "Fragmentation and caching" if spare >= _FRAGMENTED_FROM else "Live data"
    return (
        f"{cause}: the allocator reserves up to {format_bytes(reserved)} for at most "
        f"{format_bytes(live)} of live data, so {spare:.1%} is overhead."
    )


def _leak(growth: Growth | None) -> str:
    if growth is None or not growth.sources or growth.held_bytes_per_iteration <= 0:
        return ""
    worst = growth.sources[0]
    return f" {worst.source} keeps {format_bytes(worst.bytes_per_iteration)} more each iteration."


def _advice(search: Search, found: list[Remedy]) -> str:
    if search.capacity is None or search.current.survived:
        return ""
    if found[0].fits:
        return " Other settings make it fit."
    if found[1].fits:
        return " No setting makes it fit, but a static plan does."
    if found[2].fits:
        return " Only recomputation makes it fit."
    return " To fit, the program must hold less: try a smaller batch, or checkpointing."
