"""The memory of a steady run, from the blocks of its first step and PyTorch's allocator."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planner.allocators.settings import Settings
from planner.allocators.torch_model import TorchModel, limits_for
from planner.allocators.workload import Detail, Outcome
from planner.core.columns import Column, column
from planner.core.errors import InputError
from planner.core.tables import Buffers
from planner.core.trace import Trace
from planner.core.units import MAX_BYTES, format_bytes
from planner.diagnosis.fit.setups import Machine, Setup
from planner.diagnosis.search import Search
from planner.recording.pytorch.call_log import Storage
from planner.recording.pytorch.restating import ALIGNMENT

PARTS = ("weights", "gradients", "optimizer_state", "activations", "kv_cache", "workspaces")
_PART_OF_KIND = {
    "parameter": "weights",
    "parameter-gradient": "gradients",
    "optimizer-state": "optimizer_state",
    "workspace": "workspaces",
}
_STEPS = 3  # the second still meets holes that the first has left
_MOST_BYTES = MAX_BYTES // 2**4

PLAIN, EXPANDABLE = Settings(), Settings(expandable_segments=True)


class Run(NamedTuple):
    """The blocks of several steps. Sizes are as they were asked for, before any rounding."""

    size: Column
    start: Column
    end: Column
    part: Column
    pinned: Column  # the sizes of the copies on the host

    def has_lifetimes_of(self, other: "Run") -> bool:
        same = np.array_equal(self.start, other.start) and np.array_equal(self.end, other.end)
        return same and len(self.pinned) == len(other.pinned)

    @property
    def host_bytes(self) -> int:
        """PyTorch rounds each pinned block up to a power of two."""
        return sum(1 << (size - 1).bit_length() for size in self.pinned.tolist())

    def held(self) -> Column:
        """The bytes of each part at each time."""
        change = np.zeros((len(PARTS), int(self.end.max()) + 1), np.int64)
        np.add.at(change, (self.part, self.start), self._rounded)
        np.subtract.at(change, (self.part, self.end), self._rounded)
        return change.cumsum(axis=1)

    def allocator(self, settings: Settings) -> TorchModel:
        ids = list(map(str, range(len(self.size))))
        buffers = Buffers.of(ids, size=self._rounded, start=self.start, end=self.end)
        model = TorchModel(Trace(buffers, alignment=ALIGNMENT))
        model.own_settings = settings
        return model

    def fits(self, machine: Machine, settings: Settings = PLAIN) -> bool:
        if self.size.sum(dtype=float) > _MOST_BYTES or not machine.has_host_room(self.host_bytes):
            return False
        is_possible = self.held().sum(axis=0).max() <= machine.room
        return bool(is_possible) and _within(self.allocator(settings), machine.room).survived

    @property
    def _rounded(self) -> Column:
        return -(-self.size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Sizing:
    peak_bytes: int
    at_peak: dict[str, int]  # by part, and the allocator's rounding; they sum to the peak
    largest: dict[str, int]  # the most that each part ever holds
    reserved_bytes: int  # the least in which the allocator gets through
    host_bytes: int
    sample_ns: float
    update_ns: float


def run_of(blocks: list[Storage], pinned: list[int], setup: Setup) -> Run:
    """What the first step leaves behind stays, but a KV cache."""
    if _STEPS * sum(block.size for block in blocks) > _MOST_BYTES:
        raise InputError(f"this run would take over {format_bytes(_MOST_BYTES // _STEPS)}")
    length = 2 + max(max(block.born or 0, block.freed or 0) for block in blocks)
    rows = []
    for block in blocks:
        part, stays = _PART_OF_KIND.get(block.kind, "activations"), block.freed is None
        if setup.inference and stays and block.born is not None:
            part, stays = "kv_cache", False
        start = 0 if block.born is None else block.born + 1
        end = (_STEPS if stays else 1) * length if block.freed is None else block.freed + 1
        rows.append((block.size, start, max(end, start + 1), PARTS.index(part), stays))
    first = np.array(rows)
    again = first[first[:, -1] == 0]
    later = [again + step * length * np.array([0, 1, 1, 0, 0]) for step in range(1, _STEPS)]
    size, starts, ends, parts, _ = map(column, np.concatenate([first, *later]).T)
    return Run(size, starts, ends, parts, column(pinned))


def _within(model: TorchModel, room: int) -> Outcome:
    settings = model.own_settings
    return model.run(settings, limits_for(settings, room), detail=Detail.until_failure)


def least_reserved(run: Run, settings: Settings, room: int) -> int:
    """A tighter limit empties the cache at other moments, so the card's own has the last word."""
    model = run.allocator(settings)
    least, on_card = Search(model, None, None).smallest_capacity(settings), _within(model, room)
    if on_card.survived:
        return min(least, on_card.peak_reserved)
    while least <= room and not (outcome := _within(model, room)).survived:
        least = room = max(outcome.least_refused, room + 1)
    return least


def size_up(run: Run, costs: Counter[str], setup: Setup, machine: Machine) -> Sizing:
    held = run.held()
    model = run.allocator(PLAIN)
    # A block keeps a remainder that is too small to split off, and counts as allocated with it.
    blocks = model.run(PLAIN, limits_for(PLAIN, None), detail=Detail.everything).block_size
    allocated = run._replace(size=blocks).held().sum(axis=0)
    at_peak = dict(zip(PARTS, held[:, allocated.argmax()].tolist(), strict=True))
    reserved = least_reserved(run, PLAIN, machine.room)
    peak = min(int(allocated.max()), reserved)
    at_peak["rounding"] = peak - sum(at_peak.values())
    # `transformers` copies each checkpoint out and back on the stream that computes.
    waiting = 2e9 * int(run.pinned.sum()) / machine.link_bytes_per_second
    passes = setup.accumulate * (costs.total() - costs["optimizer"] + waiting)
    return Sizing(
        peak,
        at_peak,
        dict(zip(PARTS, held.max(axis=1).tolist(), strict=True)),
        reserved,
        run.host_bytes,
        (passes + costs["optimizer"]) / (setup.batch * setup.accumulate),
        costs["optimizer"],
    )
