"""Memory that grows from one iteration to the next."""

import numpy as np

from planner.core.columns import Column
from planner.diagnosis.results import Grower, Growth
from planner.diagnosis.timeline import Timeline

_MIN_ITERATIONS = 3
_MIN_SPAN = 0.55  # of all allocations, between a marker's first use and its last
_MAX_UNEVENNESS = 3  # between an iteration's length and the median
_MIN_LIKENESS = 0.8  # of an iteration's allocations, those whose site the one before has too
_MAX_MARKERS_TRIED = 100
_MAX_SAMPLES = 64


def _repeats(timeline: Timeline) -> tuple[Column, bool] | None:
    """The times of the rarest allocation that recurs evenly, and whether they are iterations."""
    order, start = timeline.model.workload.order, timeline.requests.start
    births = order[order >= 0]
    if timeline.model.history:
        births = births[start[births] > 0]
    births = births[start[births] <= timeline.last]
    site = timeline.sources.site[timeline.buffer[births]] + 1  # 0 is no site
    count = np.bincount(site, minlength=1)
    first, last = np.full(len(count), len(site)), np.zeros(len(count), np.int64)
    np.minimum.at(first, site, np.arange(len(site)))
    np.maximum.at(last, site, np.arange(len(site)))
    markers = np.flatnonzero((count >= _MIN_ITERATIONS) & (last - first >= _MIN_SPAN * len(site)))
    markers = markers[markers != 0]
    for marker in markers[np.lexsort((first[markers], count[markers]))][:_MAX_MARKERS_TRIED]:
        uses = np.flatnonzero(site == marker)
        if _divides_into_like_parts(site, uses):
            within = (last >= uses[1]) & (first <= uses[-1]) & (count > 0)
            outside = (count > 0) & ((last < uses[0]) | (first > uses[-1]))
            sites = np.flatnonzero(within) - 1, np.flatnonzero(outside) - 1
            one_repeat = timeline.buffer[births[uses[-2] : uses[-1]]]
            certain = timeline.sources.spans_whole_steps(one_repeat)
            # Other work that follows the last repeat is a model's head, after its layers.
            has_head = ((count > 0) & (first > uses[-1])).any()
            if timeline.sources.is_inner_loop(*sites) or (has_head and not certain):
                return None
            return start[births[uses]], certain
    return None


def _divides_into_like_parts(site: Column, cuts: Column) -> bool:
    lengths = np.diff(cuts)
    typical = np.sort(lengths)[len(lengths) // 2]
    if lengths.min() < typical / _MAX_UNEVENNESS or lengths.max() > typical * _MAX_UNEVENNESS:
        return False
    last, before = site[cuts[-2] : cuts[-1]], site[cuts[-3] : cuts[-2]]
    return bool(np.isin(last, before).mean() >= _MIN_LIKENESS)


def find_growth(timeline: Timeline, count: int) -> Growth | None:
    if (repeats := _repeats(timeline)) is None:
        return None
    starts, certain = repeats
    iterations = len(starts)
    # The first one builds optimizer state and workspaces, and the second fills the cache. A short
    # recording needs the first to show who keeps growing, but no rate counts it.
    warming = int(iterations <= _MIN_ITERATIONS + 1)
    starts = starts[1 - warming :]
    stride = -(-len(starts) // _MAX_SAMPLES)
    times = starts[::stride] - 1
    steps = timeline.step_times.searchsorted(times, side="right")
    peaks = np.maximum.reduceat(timeline.model.load, steps)[warming:]
    # A segment that was made for an iteration's first block is the entry before that block's.
    reserved = timeline.history.reserved_at(np.append(times - 1, timeline.last)[warming + 1 :])
    if warming:  # the last one may be cut short, so it can only show a rise
        peaks[-1], reserved[-1] = peaks[-2:].max(), reserved[-2:].max()
    else:
        peaks, reserved = peaks[:-1], reserved[:-1]

    def rate(values: Column) -> int:
        return int(values[-1] - values[0]) // (max(len(values) - 1, 1) * stride)

    sources, held = _held_by_source(timeline, times)
    change = np.diff(held, axis=1)
    rises, falls = (change > 0).sum(axis=1), (change < 0).sum(axis=1)
    steady = (rises >= 2) & (2 * rises >= len(times) - 1) & (4 * falls < rises)
    gain = held[:, -1] - held[:, 0]
    growing = np.flatnonzero(steady & (gain > 0))
    released = _is_released(timeline, times)
    if released and not certain:  # as a forward pass saves activations, layer by layer
        growing = growing[:0]
    return Growth(
        certain=certain,
        released=released,
        iterations=iterations,
        held_bytes_per_iteration=rate(held.sum(axis=0)[warming:]),
        peak_bytes_per_iteration=rate(peaks),
        reserved_bytes_per_iteration=rate(reserved),
        sources=[
            Grower(
                source=timeline.sources.name(int(sources[row])),
                bytes_per_iteration=rate(held[row, warming:]),
                first_bytes=int(held[row, 0]),
                last_bytes=int(held[row, -1]),
            )
            for row in growing[np.argsort(-gain[growing], kind="stable")[:count]]
        ],
    )


def _is_released(timeline: Timeline, times: Column) -> bool:
    """Whether most of what accumulates between these times is gone by the end of the recording."""
    requests, buffers = timeline.requests, timeline.model.trace.buffers
    gained = (
        (times[0] < requests.start) & (requests.start <= times[-2]) & (requests.end > times[-1])
    )
    stays = buffers.keep[timeline.buffer] != 0
    if timeline.model.history:
        stays = requests.end > timeline.last
    return bool(2 * requests.size[gained & stays].sum() < requests.size[gained].sum())


def _held_by_source(timeline: Timeline, times: Column) -> tuple[Column, Column]:
    """The sources that hold anything at these times, and a row of live bytes for each."""
    requests = timeline.requests
    born, freed = times.searchsorted(requests.start), times.searchsorted(requests.end)
    rows = np.flatnonzero(born < freed)
    sources, source = np.unique(
        timeline.sources.source_of[timeline.buffer[rows]], return_inverse=True
    )
    change = np.zeros((len(sources), len(times) + 1), np.int64)
    np.add.at(change, (source, born[rows]), requests.size[rows])
    np.subtract.at(change, (source, freed[rows]), requests.size[rows])
    return sources, change.cumsum(axis=1)[:, :-1]
