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
from planner.diagnosis.heap_state import Heap, HeapState
from planner.diagnosis.results import ExplanationData, FailedRequest, Growth, Remedy
from planner.diagnosis.search import Search
from planner.diagnosis.timeline import Timeline
from planner.diagnosis.tuning import caveats, requirements
from planner.formats.files import StrPath
from planner.formats.loading import load
from planner.formats.pytorch.profiler_trace import failed_requests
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


def find_explanation(
    trace: Trace, at: int | str | None, capacity: int | str | None, top: int
) -> ExplanationData:
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}")
    limit = None if capacity is None else parse_bytes(capacity)
    with progress.task(f"Explaining {trace.name}", 4) as advance:
        model = TorchModel(trace)
        timeline = Timeline(model, limit)
        point, time = timeline.find(at)
        advance(1)
        state = HeapState(timeline, time)
        advance(1)
        growth = find_growth(timeline, top)
        advance(1)

        needed = time if point == "oom" and time in model.failures.time else model.fatal_failure
        search = Search(model, limit, needed)
        failed = None
        if point == "oom":
            event = timeline.failures.where(timeline.failures.time == time)
            failed = state.failed_request(event, _room_at(event, state, search, limit))

        final_only = point == "final state"
        found, notes = [], []
        if not final_only:
            failure = (
                None if needed is None else model.failures.where(model.failures.time == needed)
            )
            found = [remedies.other_settings(search), remedies.static_plan(search, failure)]
            found.append(remedies.recomputation(search, found[-1].peak_bytes))
            notes = [*caveats(search, limit), *requirements(model, search.best())]

    peak_reserved = max(int(timeline.history.reserved.max()), state.reserved)
    peak_live = int(model.load.max(initial=0))
    recorded = trace.recorded_reserved_bytes
    if failed:
        finding = _at_failure(failed, state, is_snapshot=model.history is not None)
    else:
        pooled = remedies.with_pools_as_blocks(trace)
        in_pools = 0 if pooled is trace else max(pooled.live_bytes - peak_live, 0)
        finding = _at_peak(peak_live, in_pools, peak_reserved, recorded)
    return ExplanationData(
        path=trace.path,
        name=trace.name,
        device=trace.device,
        point=point,
        time=time,
        modelled=model.history is None,
        reproduced=model.reproduction.exact if model.reproduction and not final_only else None,
        peak_reserved_bytes=peak_reserved,
        recorded_reserved_bytes=recorded,
        capacity_bytes=search.capacity,
        reserved_bytes=state.reserved,
        live_bytes=state.live,
        rounding_bytes=state.rounding,
        pending_bytes=state.pending,
        stranded_bytes=state.stranded,
        releasable_bytes=state.releasable,
        private_pool_bytes=state.kept_by_pools(),
        largest_free_block_bytes=state.largest_free,
        failed_request=failed,
        holders=state.holders(top),
        pinned_segments=state.pinned_segments(top),
        growth=growth,
        baseline_bytes=None if final_only else search.baseline,
        remedies=found,
        verdict=_FINAL_ONLY if final_only else finding + _leak(growth) + _advice(search, found),
        notes=notes,
    )


def heap_at(
    trace: Trace, at: int | str | None, capacity: int | str | None
) -> tuple[str, int, Heap]:
    """The name and the time of the point that `find_explanation` shows, and the heap then."""
    timeline = Timeline(TorchModel(trace), None if capacity is None else parse_bytes(capacity))
    point, time = timeline.find(at)
    return point, time, HeapState(timeline, time).heap()


def _room_at(
    failure: Events, state: HeapState, search: Search, capacity: int | None
) -> tuple[int, int]:
    """The least and the most that the allocator could have held when the request failed."""
    model = search.model
    for profiled in failed_requests(model.trace):
        if profiled.time == failure.time[0]:
            # The driver refused it, and a free cache that is small beside it cannot be why.
            refused = profiled.reserved_bytes + int((1 - _FRAGMENTED_FROM) * profiled.size_bytes)
            known = [capacity, model.trace.source.get("device_bytes"), refused]
            most = min(size for size in known if isinstance(size, int))
            return min(model.trace.recorded_reserved_bytes or 0, most), most
    device, fraction = model.recorded_limits
    room = min(device, fraction) if capacity is None else capacity
    if failure.device_free[0] != NONE and device < fraction:
        room = state.reserved + int(failure.device_free[0])
    elif capacity is None:  # a memory fraction refused it, and no recording states that
        refused = state.reserved + int((1 - _FRAGMENTED_FROM) * failure.size[0])
        return room, max(room, min(search.most_capacity or room, refused))
    return room, room


def _at_failure(failed: FailedRequest, state: HeapState, is_snapshot: bool) -> str:
    size = format_bytes(failed.size_bytes)
    if failed.cause == "live data":
        return (
            f"Live data: {format_bytes(state.live + state.pending)} was in use, so {size} more "
            "would not have fitted even with no fragmentation."
        )
    if failed.cause == "private pool":
        return (
            f"A private pool: {format_bytes(state.kept_by_pools())} was free, but kept for a CUDA "
            f"graph or a MemPool. Beside that and {format_bytes(state.live + state.pending)} in "
            f"use, {size} more would not have fitted even with no fragmentation."
        )
    if failed.cause == "unknown":
        source = "--capacity" if is_snapshot else "a memory snapshot"
        return (
            f"{format_bytes(state.live)} was in use when {size} more was refused. The trace does "
            "not say how much the device had left, so either live data or fragmentation may be "
            f"the cause; {source} would tell."
        )
    return (
        f"Fragmentation: there was room for {size}, but not in one piece. "
        f"{format_bytes(state.stranded)} was stranded, and the largest block that the request "
        f"could use was {format_bytes(failed.largest_usable_block_bytes)}."
    )


def _at_peak(live: int, in_pools: int, modelled: int, recorded: int | None) -> str:
    reserved = recorded if recorded and recorded >= live else modelled
    if not reserved:
        return "The trace holds no memory."
    verb = "reserves" if reserved == recorded else "would reserve"
    spare = 1 - live / reserved
    cause = "Fragmentation and caching" if spare >= _FRAGMENTED_FROM else "Live data"
    pools = f" Private pools keep {format_bytes(in_pools)} of that." * bool(in_pools)
    if spare >= _FRAGMENTED_FROM and 2 * in_pools > reserved - live:
        cause = "Private pools"
    return (
        f"{cause}: the allocator {verb} up to {format_bytes(reserved)} for at most "
        f"{format_bytes(live)} of live data, so {spare:.1%} is overhead.{pools}"
    )


def _leak(growth: Growth | None) -> str:
    if growth is None or not growth.sources or growth.held_bytes_per_iteration <= 0:
        return ""
    source, size = growth.sources[0].source, format_bytes(growth.sources[0].bytes_per_iteration)
    if not growth.certain:
        return (
            f" {source} keeps {size} from each of {growth.iterations:,} repeats, "
            "which is a leak if they are iterations and not layers."
        )
    until = ", until it is freed near the end" if growth.released else ""
    return f" {source} keeps {size} more each iteration{until}."


def _advice(search: Search, found: list[Remedy]) -> str:
    if search.capacity is None or search.current.survived:
        return ""
    if found[0].fits:
        return " Other settings make it fit."
    if found[1].fits:
        settings = "No setting makes it fit" if found[0].fits is False else "Other settings may do"
        return f" {settings}, but a static plan {'does' if found[0].fits is False else 'fits'}."
    if found[2].fits:
        return " Only recomputation makes it fit."
    if any(remedy.fits is None and remedy.peak_bytes for remedy in found):
        return " Whether a remedy makes it fit depends on the capacity, which --capacity gives."
    return " To fit, the program must hold less: try a smaller batch, or checkpointing."
