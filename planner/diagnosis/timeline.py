"""A run with addresses: the recorded one, or else the model's."""

import re
from functools import cached_property

import numpy as np

from planner.allocators.occupancy import occupied_sizes
from planner.allocators.torch_model import TorchModel, limits_for
from planner.allocators.workload import NOTHING, Detail
from planner.core.columns import NONE, Column, constant
from planner.core.errors import InputError, quote, suggest
from planner.core.history import Action, Allocations, Events, History, Segments
from planner.diagnosis.sources import sources_of

_POINTS = ("peak", "reserved", "oom", "start", "end")


class Timeline:
    """Its rows are the workload's requests, and `buffer` has the trace's row for each."""

    def __init__(self, model: TorchModel, capacity: int | None) -> None:
        self.model, self.requests = model, model.workload.requests
        self.history = model.history or _modelled_history(model, capacity)
        self.failures = self.history.events.of(Action.oom)
        self.sources, self.buffer = sources_of(model.trace), model.workload.buffer
        starts = self.requests.start
        self.first = int(starts.min()) if len(starts) and not model.history else 0
        self.last = self.history.finish - 1

    @cached_property
    def step_times(self) -> Column:
        """The time of each step of the workload's order."""
        order, requests = self.model.workload.order, self.requests
        return np.concatenate([requests.start, requests.end[::-1]])[order]  # ~r counts from the end

    def find(self, at: int | str | None) -> tuple[str, int]:
        """The name and the time of a point. The default is the last failure, or else the peak."""
        point, time = self._find(at)
        return "final state" if self.model.history and not self.last else point, time

    def _find(self, at: int | str | None) -> tuple[str, int]:
        word = str(at if at is not None else "oom" if len(self.failures.time) else "peak")
        word = word.strip().lower()
        if re.fullmatch(r"-?[0-9]{1,19}", word):
            if not self.first <= int(word) <= self.last:
                raise InputError(f"time {word} is outside the trace: {self.first} to {self.last}")
            return "oom" if int(word) in self.failures.time.tolist() else "time", int(word)
        if found := re.fullmatch(r"oom(?::([0-9]{1,9}))?", word):
            count = len(self.failures.time)
            if not 1 <= int(found[1] or count) <= count:
                raise InputError(f"there is no {word}: the run has {count} failed requests")
            return "oom", int(self.failures.time[int(found[1] or count) - 1])
        if word not in _POINTS:
            hint = suggest(word, _POINTS)
            raise InputError(f"{quote(at)} is neither a time nor a named point; {hint}")
        if word == "peak" and len(self.model.load):
            return word, int(self.step_times[self.model.load.argmax()])
        if word == "reserved":
            time = int(
                np.append(self.first, self.history.events.time)[self.history.reserved.argmax()]
            )
            # In a recording, the request that a segment was made for is the next entry.
            return word, min(time + 1, self.last) if self.model.history and time else time
        return word, self.last if word == "end" else self.first

    def blocks_at(self, time: int, segments: Segments) -> tuple[Column, Column]:
        """The requests that hold a block, by address, and the sizes of their blocks."""
        requests, made, model = self.requests, self.history.allocations, self.model
        held = (requests.start <= time) & (time < requests.end) & (requests.size > 0)
        rows = np.flatnonzero(held & (made.block_size != NONE))
        rows = rows[np.argsort(made.address[rows], kind="stable")]
        if model.history is None:
            return rows, made.block_size[rows]
        buffers = model.trace.buffers
        size = occupied_sizes(buffers, model.history, model.own_settings, segments, rows)
        if model.reproduction and model.reproduction.exact:
            predicted = model.reproduction.outcome.block_size[rows]
            size = np.where(
                (made.block_size[rows] == 0) & (buffers.start[rows] > 0), predicted, size
            )
        return rows, size


def _modelled_history(model: TorchModel, capacity: int | None) -> History:
    """What the default allocator would do, up to the first request that the capacity refuses."""
    settings, requests = model.own_settings, model.workload.requests
    outcome = model.run(settings, limits_for(settings, capacity), detail=Detail.everything)
    ends = requests.end[requests.end <= 2**62]
    finish = int(max(ends.max(initial=-(2**62)), requests.start.max(initial=-(2**62)) + 1))
    events, block_size = Events(*outcome.events), outcome.block_size
    if not outcome.survived:
        failure = int((events.action == Action.oom).argmax())
        events, finish = events.where(slice(failure + 1)), outcome.failure_time + 1
        # The failed request is the first to hold the segment that was made for it.
        overflow = outcome.address == Events(*outcome.events).address[failure + 1]
        [request] = np.flatnonzero(overflow & (requests.start == outcome.failure_time))
        order = model.workload.order
        unserved = order[(order == request).argmax() :]
        block_size = block_size.copy()
        block_size[unserved[unserved >= 0]] = NONE
    elif len(model.failures.time):
        merged = Events(*map(np.concatenate, zip(events, model.failures, strict=True)))
        events = merged.where(np.argsort(merged.time, kind="stable"))
    allocations = Allocations(
        outcome.address, block_size, constant(NONE, len(block_size)), requests.end
    )
    return History(
        finish=finish if len(block_size) else 1,
        allocations=allocations,
        initial_segments=Segments(*[NOTHING] * len(Segments._fields)),
        events=events,
    )
