"""The memory of a steady run, from the blocks of its first step and PyTorch's allocator."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from planner.allocators.settings import Settings
from planner.allocators.torch_model import TorchModel, limits_for
from planner.core.columns import Column, column
from planner.core.tables import Buffers
from planner.core.trace import Trace
from planner.core.units import round_up
from planner.diagnosis.fit.setups import Setup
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


@dataclass(frozen=True)
class Sizing:
    peak_bytes: int
    at_peak: dict[str, int]  # by part; they sum to the peak
    largest: dict[str, int]  # the most that each part ever holds
    reserved_bytes: int  # the least in which the allocator gets through
    expandable_reserved_bytes: int
    sample_ns: float


def _run_of(blocks: list[Storage], setup: Setup) -> tuple[Trace, Column]:
    """Several steps, and each block's part. What the first leaves behind stays, but a KV cache."""
    length = 2 + max(max(block.born or 0, block.freed or 0) for block in blocks)
    rows = []
    for step in range(_STEPS):
        for block in blocks:
            part = _PART_OF_KIND.get(block.kind, "activations")
            end = length - 1 if block.freed is None else block.freed
            if setup.inference and block.freed is None and block.born is not None:
                part = "kv_cache"
            elif block.freed is None:
                if step:
                    continue
                end = _STEPS * length - 1
            start = -1 if block.born is None else block.born
            times = (step * length + time + 1 for time in (start, max(end, start + 1)))
            rows.append((round_up(block.size, ALIGNMENT), *times, PARTS.index(part)))
    size, starts, ends, parts = np.array(rows).T
    buffers = Buffers.of(list(map(str, range(len(rows)))), size=size, start=starts, end=ends)
    return Trace(buffers, alignment=ALIGNMENT), column(parts)


def _least_reserved(trace: Trace, settings: Settings, room: int) -> int:
    """A tighter limit empties the cache at other moments, so the card's own is tried as well."""
    model = TorchModel(trace)
    model.own_settings = settings
    search = Search(model, None, None)
    least = search.smallest_capacity(settings)
    while least <= room and not (run := model.run(settings, limits_for(settings, room))).survived:
        least = room = max(run.least_refused, room + 1)
    return least


def size_up(blocks: list[Storage], costs: Counter[str], setup: Setup, room: int) -> Sizing:
    trace, parts = _run_of(blocks, setup)
    buffers = trace.buffers
    change = np.zeros((len(PARTS), int(buffers.end.max()) + 1), np.int64)
    np.add.at(change, (parts, buffers.start), buffers.size)
    np.subtract.at(change, (parts, buffers.end), buffers.size)
    held = change.cumsum(axis=1)
    at_peak = held[:, held.sum(axis=0).argmax()].tolist()
    passes = setup.accumulate * (costs.total() - costs["optimizer"])
    return Sizing(
        sum(at_peak),
        dict(zip(PARTS, at_peak, strict=True)),
        dict(zip(PARTS, held.max(axis=1).tolist(), strict=True)),
        _least_reserved(trace, Settings(), room),
        _least_reserved(trace, Settings(expandable_segments=True), room),
        (passes + costs["optimizer"]) / (setup.batch * setup.accumulate),
    )
