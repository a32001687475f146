"""Whether the model of PyTorch's allocator gives a recording back."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from planner.allocators.occupancy import seed_of
from planner.allocators.settings import Settings
from planner.allocators.workload import Detail, Kind, Limits, Outcome, Seed, Ties, Workload
from planner.core.columns import Column, column
from planner.core.history import Action, Events, History
from planner.core.tables import Buffers
from planner.core.units import format_bytes

# Bounds on the search for the order in which the starting segments were created.
_MAX_RUNS = 2000
_MAX_STEPS = 10_000_000


@dataclass(frozen=True, eq=False)
class Reproduction:
    """How the model fares against the recording, under the recording's own settings."""

    ties: Ties
    seed: Seed
    outcome: Outcome
    recorded_peak: int
    addresses: int
    addresses_matched: int

    @property
    def exact(self) -> bool:
        same_peak = self.outcome.peak_reserved == self.recorded_peak
        return same_peak and self.addresses_matched == self.addresses

    def __str__(self) -> str:
        if self.exact:
            return f"the model reproduces the recorded peak and all {self.addresses:,} addresses"
        error = self.outcome.peak_reserved - self.recorded_peak
        peak = "gives the recorded peak"
        if error:
            peak = f"is {format_bytes(abs(error))} {'above' if error > 0 else 'below'}"
            peak += " the recorded peak"
        matched = f"{self.addresses_matched:,} of {self.addresses:,} addresses"
        return f"the model {peak} and matches only {matched}"


class Replayer:
    """The recorded releases are inputs, since neither empty_cache nor the device's size is stated.

    So are the addresses that the driver chose. The model decides when to ask the driver, for how
    much, and where each block goes.
    """

    def __init__(
        self, buffers: Buffers, history: History, settings: Settings, workload: Workload
    ) -> None:
        self._history, self._settings = history, settings
        self._seed = seed_of(buffers, history, settings, workload)
        self._start = buffers.start
        self._made = (buffers.start > 0) & (buffers.size > 0)
        releases = history.events.of(Action.segment_free, Action.segment_unmap)
        selective = bool(settings.max_split_size_mb or settings.garbage_collection_threshold)
        # Where the recording cannot tell which releases a request forced, any may have been.
        forced = (releases.forced != 0) | (not _tells_forced_releases(history.events))
        named = forced & (releases.action == Action.segment_free) & selective
        kinds = np.where(named, Kind.release_segment, Kind.empty_pool)
        retried = column(np.isin(buffers.start, _retry_times(history.events)))
        requests = workload.requests._replace(retried=retried)
        self._workload = replace(workload.obeying(releases, kinds), requests=requests)

    def reproduce(self, ties: Ties | None) -> Reproduction:
        """A snapshot does not say which tie order its PyTorch had, so by default both are tried."""
        if ties == "creation":
            return self._by_creation()
        by_address = self._replay("address", self._seed)
        if by_address.exact or ties == "address":
            return by_address
        return max(by_address, self._by_creation(), key=_closeness)

    def _replay(self, ties: Ties, seed: Seed) -> Reproduction:
        workload = replace(self._workload, seed=seed)
        outcome = workload.run_torch(self._settings, ties, Limits(), Detail.everything)
        made, peak = int(self._made.sum()), int(self._history.reserved.max())
        return Reproduction(ties, seed, outcome, peak, made, made - len(self._misses(outcome)))

    def _misses(self, outcome: Outcome) -> Column:
        return np.flatnonzero(self._made & (outcome.address != self._history.allocations.address))

    def _by_creation(self) -> Reproduction:
        """The starting segments' ages are not recorded. Each tie between two of them tells one."""
        seed = self._seed
        oldest_first = list(reversed(range(len(seed.segment_address))))  # as Linux hands them out
        elders: dict[int, set[int]] = defaultdict(set)
        best = None
        for _ in range(min(_MAX_RUNS, 1 + _MAX_STEPS // (len(self._workload.order) + 1))):
            order = column(np.argsort(oldest_first))
            result = self._replay("creation", seed._replace(segment_order=order))
            best = max(best or result, result, key=_closeness)
            if (tie := self._first_lost_tie(result.outcome)) is None:
                break
            older, younger = tie
            moved = _with_elders(older, elders)
            if younger in moved or order[older] < order[younger]:
                break
            elders[younger].add(older)
            at = order[younger]
            oldest_first[at:] = sorted(oldest_first[at:], key=lambda row: row not in moved)
        assert best is not None
        return best

    def _first_lost_tie(self, outcome: Outcome) -> tuple[int, int] | None:
        """At the first miss, the starting segments that PyTorch and the model chose."""
        misses, seed = self._misses(outcome), self._seed
        if not len(misses) or not len(seed.segment_address):
            return None
        first = misses[self._start[misses].argmin()]
        chosen = column([self._history.allocations.address[first], outcome.address[first]])
        rows = seed.segment_address.searchsorted(chosen, side="right") - 1
        inside = (rows >= 0) & (chosen < (seed.segment_address + seed.segment_size)[rows])
        return (int(rows[0]), int(rows[1])) if inside.all() else None


def _tells_forced_releases(events: Events) -> bool:
    """Without frames, or once saved as JSON, it shows only those that led up to a failure."""
    return len(_retry_times(events)) > 0


def _retry_times(events: Events) -> Column:
    """The times of the requests that forced a release, which do not search the cache again."""
    ends_run = np.append(np.diff(events.time) != 1, True)[: len(events.time)]
    ends_run |= events.action == Action.oom
    forced_in_run = np.diff(np.cumsum(events.forced)[ends_run], prepend=0) > 0
    last = events.where(ends_run)
    return column(last.time[forced_in_run & (last.action != Action.oom)] + 1)


def _closeness(result: Reproduction) -> tuple[int, int]:
    return -abs(result.outcome.peak_reserved - result.recorded_peak), result.addresses_matched


def _with_elders(segment: int, elders: dict[int, set[int]]) -> set[int]:
    found, pending = {segment}, [segment]
    while pending:
        news = elders[pending.pop()] - found
        found |= news
        pending += news
    return found
