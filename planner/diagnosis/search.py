"""Searching the allocator's settings, and for the smallest capacity at which a run survives."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from planner.allocators.settings import UNLIMITED, Settings
from planner.allocators.torch_model import TorchModel, limits_for
from planner.allocators.workload import Detail, Limits, Outcome, Ties
from planner.core.parallel import run_all

# Shares of the peak that must be saved: by any setting, and by one that older releases refuse.
_WORTHWHILE, _RECENT_SETTING = 0.002, 0.02

_DIVISIONS = ("1", "2", "4", "8", "16", "[32:1,>:4]", "[32:1,>:8]")
_SPLITS_MB = (None, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096)
_ROUNDINGS_MB = (20, 64, 256, 1024)
_SEGMENTS_MB = (20, 12, 32, 64, 128)
_THRESHOLDS = (0.9, 0.8, 0.6)
_PASSES = 2


class _Probe(NamedTuple):
    """A run in one capacity. It goes the same way from `lowest_alike` to below `next_higher`."""

    survived: bool
    lowest_alike: int
    next_higher: int


class Search:
    """Every run has the same limits, and must serve the request that failed at time `failure`."""

    def __init__(
        self, model: TorchModel, capacity: int | None, failure: int | None, jobs: int | None = None
    ) -> None:
        self.model, self._given_capacity, self.failure, self._jobs = model, capacity, failure, jobs
        self.own = model.own_settings
        limit = min(model.recorded_limits) if capacity is None else capacity
        self.capacity = None if limit == UNLIMITED else limit
        self.steps = len(model.workload.order) + 1
        if model.reproduction and capacity is None and failure is None:
            self.current = model.reproduction.outcome
        else:
            self.current = self._run(self.own, self._limits(self.own), Detail.totals)
        self.outcomes, self._runs_left = {self.own: self.current}, 0
        # A recording may only bound the capacity. A result must then hold at both bounds.
        self.most_capacity, self._with_most = self.capacity, {self.own: self.current}
        if capacity is None and self.capacity is not None:
            self.most_capacity = min(model.most_limits)
        # Starting afresh also compacts the earlier blocks, which is no merit of any setting.
        self._to_beat = [self.current]
        if model.starts_warm:
            self._to_beat.append(model.run(self.own, self._limits(self.own), failure=failure))

    def _limits(self, settings: Settings) -> Limits:
        if self._given_capacity is not None or self.capacity is None:
            return limits_for(settings, self._given_capacity)
        if settings.garbage_collection_threshold:
            return Limits(allowed=self.capacity)
        return self.model.recorded_limits

    def _run(self, settings: Settings, limits: Limits, detail: Detail) -> Outcome:
        keep_start = settings == self.own
        return self.model.run(
            settings, limits, failure=self.failure, keep_start=keep_start, detail=detail
        )

    def explore(self, max_runs: int) -> None:
        """Changes one setting at a time, from the plain and from the expandable allocator."""
        self._runs_left = max_runs
        plain = Settings(
            per_process_memory_fraction=self.own.per_process_memory_fraction,
            throw_on_cudamalloc_oom=self.own.throw_on_cudamalloc_oom,
        )
        starts = [plain]
        if not self.model.ignores_expandable:
            starts.insert(0, replace(plain, expandable_segments=True))
        self._try(starts)
        for best in starts:
            for axis in [_splits, _roundings, _divisions, _segments] * _PASSES:
                choices = self._try([best, *axis(best, self.current.peak_reserved)])
                best = min(choices, key=self._rank, default=best)
        if not any(outcome.survived for outcome in self.outcomes.values()):
            self._try(replace(plain, garbage_collection_threshold=share) for share in _THRESHOLDS)

    def _try(self, candidates: Iterable[Settings]) -> list[Settings]:
        """Returns those that have an outcome."""
        wanted = list(dict.fromkeys(candidates))
        new = [settings for settings in wanted if settings not in self.outcomes][: self._runs_left]
        self._runs_left -= len(new)
        runs = [(settings, self._limits(settings), Detail.totals) for settings in new]
        outcomes = run_all(self._run, runs, description="Trying settings", jobs=self._jobs)
        self.outcomes.update(zip(new, outcomes, strict=True))
        return [settings for settings in wanted if settings in self.outcomes]

    def _at_both_bounds(self, settings: Settings) -> list[Outcome]:
        if self.most_capacity == self.capacity:
            return [self.outcomes[settings]]
        if settings not in self._with_most:
            collects = settings.garbage_collection_threshold
            most = self.model.most_limits
            limits = Limits(allowed=min(most)) if collects else most
            self._with_most[settings] = self._run(settings, limits, Detail.totals)
        return [self.outcomes[settings], self._with_most[settings]]

    def peak(self, settings: Settings) -> int:
        """A tight limit empties the cache, and what that alone saves is no merit of a setting."""
        return max(outcome.peak_reserved for outcome in self._at_both_bounds(settings))

    def survives(self, settings: Settings) -> bool | None:
        """None where that depends on a capacity that is not known."""
        verdicts = {outcome.survived for outcome in self._at_both_bounds(settings)}
        return verdicts.pop() if self.capacity is not None and len(verdicts) == 1 else None

    def has_room_for(self, size: int) -> bool | None:
        if self.capacity is None or self.most_capacity is None:
            return None
        return None if self.capacity < size <= self.most_capacity else size <= self.capacity

    def _rank(self, settings: Settings) -> tuple[int, float]:
        failures = sum(not outcome.survived for outcome in self._at_both_bounds(settings))
        return failures, self.peak(settings) * handicap(settings)

    def ranked(self) -> list[Settings]:
        return sorted(self.outcomes, key=self._rank)

    def best(self) -> Settings:
        """The recording's own settings, unless others are worth the change."""
        for settings in self.ranked():
            outcome = self.outcomes[settings]
            may_survive = any(each.survived for each in self._at_both_bounds(settings))
            rescues = may_survive and not any(each.survived for each in self._to_beat)
            margin = max(handicap(settings) - 1, _WORTHWHILE)
            saves = self.saving(settings) > margin * self.current.peak_reserved
            if rescues or (saves and outcome.survived >= self.current.survived):
                return settings
        return self.own

    @property
    def baseline(self) -> int:
        """What a remedy has to beat. The model's own excess over the real run is no saving."""
        recorded = self.model.trace.recorded_reserved_bytes
        if recorded and self.failure is None:
            return min(self.current.peak_reserved, recorded)
        return self.current.peak_reserved

    def saving(self, settings: Settings) -> int:
        baseline = min(self.baseline, *(outcome.peak_reserved for outcome in self._to_beat))
        return max(baseline - self.peak(settings), 0)

    def with_other_ties(self, settings: Settings) -> Outcome:
        """As if the driver handed out its addresses in the opposite order."""
        ties: Ties = "creation" if self.model.ties == "address" else "address"
        return self.model.run(settings, self._limits(settings), failure=self.failure, ties=ties)

    def survives_in(self, settings: Settings, capacity: int) -> bool:
        return self._probe(settings, capacity).survived

    def smallest_capacity(self, settings: Settings, runs: int = 0) -> int:
        """A capacity at which the run survives, and just below which it does not.

        Survival is not monotonic, since a tighter limit empties the cache at other moments. After
        bisecting, it spends `runs` on the next capacities below, each one that can differ.
        """
        requests = self.model.workload.requests
        delayed = requests.size[requests.free_requested < requests.end].sum()  # a retry frees them
        floor = max(int(self.model.load.max(initial=0) - delayed), 0)
        low, high = floor, max(self.outcomes[settings].peak_reserved, floor)
        while not (probe := self._probe(settings, high)).survived:
            high = max(probe.next_higher, high + high // 8)
        high = probe.lowest_alike
        while low < high:
            probe = self._probe(settings, (low + high) // 2)
            low, high = (low, probe.lowest_alike) if probe.survived else (probe.next_higher, high)
        if settings.garbage_collection_threshold:
            return high  # every capacity differs
        tried = bisected = high
        while tried > floor and (runs > 0 or high == tried < bisected):
            probe = self._probe(settings, tried - 1)
            tried = probe.lowest_alike
            high = tried if probe.survived else high
            runs -= 1
        return high

    def _probe(self, settings: Settings, capacity: int) -> _Probe:
        limits = limits_for(settings, capacity)
        outcome = self._run(settings, limits, Detail.until_failure)
        share = Fraction(settings.per_process_memory_fraction)
        lowest = min(math.ceil(outcome.most_admitted / share), capacity)
        if outcome.survived and settings.garbage_collection_threshold:
            lowest = capacity  # when it collects depends on the exact value
        higher = max(math.ceil(outcome.least_refused / share), capacity + 1)
        return _Probe(outcome.survived, lowest, higher)


def handicap(settings: Settings) -> float:
    """A factor on the peak, by which simple settings win near-ties."""
    recent = settings.large_segment_size_mb != Settings.large_segment_size_mb
    return 1 + _WORTHWHILE * settings.changes + _RECENT_SETTING * recent


def _varied(settings: Settings, key: str, values: Iterable[Any]) -> Iterator[Settings]:
    return (replace(settings, **{key: value}) for value in values)


def _splits(settings: Settings, peak: int) -> Iterator[Settings]:
    least = settings.large_segment_size_mb
    for size in _SPLITS_MB:
        if size is None:
            yield replace(settings, max_split_size_mb=None, max_non_split_rounding_mb=least)
        elif least < size <= peak >> 20:
            yield replace(settings, max_split_size_mb=size)


def _roundings(settings: Settings, peak: int) -> Iterator[Settings]:
    sizes = [mb for mb in _ROUNDINGS_MB if mb >= settings.large_segment_size_mb]
    return _varied(
        settings, "max_non_split_rounding_mb", sizes if settings.max_split_size_mb else []
    )


def _divisions(settings: Settings, peak: int) -> Iterator[Settings]:
    key = "roundup_power2_divisions"
    parsed = (Settings.parse(f"{key}:{text}").roundup_power2_divisions for text in _DIVISIONS)
    return _varied(settings, key, parsed)


def _segments(settings: Settings, peak: int) -> Iterator[Settings]:
    own_rounding = settings.max_non_split_rounding_mb != settings.large_segment_size_mb
    for size in _SEGMENTS_MB:
        rounding = max(size, settings.max_non_split_rounding_mb if own_rounding else 0)
        if size < (settings.max_split_size_mb or UNLIMITED):
            yield replace(settings, large_segment_size_mb=size, max_non_split_rounding_mb=rounding)
