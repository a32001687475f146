"""Snapshots in PyTorch's layout, made without a GPU."""

import pickle
import random

import planner
from planner.allocators.settings import Settings
from planner.allocators.torch_model import TorchModel
from planner.allocators.workload import Detail, Limits
from planner.core.history import Action, Events
from planner.core.tables import Buffers
from tests.support.traces import MiB

BASE = 0x7F00_0000_0000


def frames(*places):
    """From (file, line, function), innermost first."""
    return [{"filename": file, "line": line, "name": name} for file, line, name in places]


def entry(action, offset, size, **fields):
    return {"action": action, "addr": BASE + offset, "size": size, "stream": 0, **fields}


def freed(offset, size, **fields):
    return [entry(f"free_{half}", offset, size, **fields) for half in ("requested", "completed")]


def segment(offset, size, blocks=(), **fields):
    """From (offset, size[, fields]) of the blocks in use. The gaps become inactive blocks."""
    rows, at = [], offset
    for start, length, *more in [*blocks, (offset + size, 0)]:
        if start > at:
            rows.append({"address": BASE + at, "size": start - at, "state": "inactive"})
        if length:
            used = {"address": BASE + start, "size": length, "requested_size": length}
            rows.append({**used, "state": "active_allocated", **(more[0] if more else {})})
        at = start + length
    kind = "small" if size == 2 * MiB else "large"
    whole = {"device": 0, "address": BASE + offset, "total_size": size, "stream": 0}
    return {**whole, "segment_type": kind, "blocks": rows, **fields}


def snapshot(entries, segments=(), **fields):
    return {"segments": list(segments), "device_traces": [list(entries)], **fields}


def written(folder, contents, protocol=4):
    path = folder / "snapshot.pickle"
    path.write_bytes(pickle.dumps(contents, protocol))
    return path


def loaded(folder, *parts, **fields):
    return planner.load(written(folder, snapshot(*parts, **fields)))


def training_run(allocations, seed=0):
    """A trace of iterations of 500 blocks, a third of which last until a backward pass."""
    draw = random.Random(seed)
    sizes = [draw.choice([512, 40_000, MiB, 3 * MiB, 12 * MiB, 50 * MiB]) for _ in range(500)]
    size, start, end = [], [], []
    for number in range(allocations):
        iteration, step = divmod(number, 500)
        size.append(sizes[step] * (8 + iteration % 5) // 8)
        start.append(number)
        end.append(number + draw.randint(1, 4) if step % 3 else 500 * iteration + 500)
    ids = list(map(str, start))
    return planner.Trace(Buffers.of(ids, size=size, start=start, end=end))


def as_modelled(trace, settings="", ties="address", stack_of=lambda row: []):
    """The snapshot that PyTorch would write if it behaved as the model does.

    It tests what comes after the model, never the model's rules. Everything is freed at the end.
    """
    model = TorchModel(trace, ties)
    outcome = model.run(Settings.parse(settings), Limits(), detail=Detail.everything)
    events = Events(*outcome.events)
    by_time = {
        time: (Action(action).name, address, size)
        for time, action, address, size in zip(*(part.tolist() for part in events[:4]), strict=True)
    }
    assert len(by_time) == len(events.time), "buffers must start at different times"
    address, size, start = (a.tolist() for a in (outcome.address, *model.workload.requests[:2]))
    entries = []

    def log(action, address, size, row):
        common = {"stream": 0, "time_us": 1_700_000_000_000_000 + len(entries)}
        entries.append(
            {"action": action, "addr": address, "size": size, **common, "frames": stack_of(row)}
        )

    for code in model.workload.order.tolist():
        row = max(code, ~code)
        if code >= 0 and start[row] in by_time:
            log(*by_time[start[row]], row)
        for action in ["alloc"] if code >= 0 else ["free_requested", "free_completed"]:
            log(action, address[row], size[row], row)
    segments = [
        segment(address - BASE, size, is_expandable=action == "segment_map")
        for action, address, size in by_time.values()
    ]
    return snapshot(entries, segments, allocator_settings={"PYTORCH_CUDA_ALLOC_CONF": settings})
