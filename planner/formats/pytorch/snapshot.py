"""PyTorch's CUDA memory snapshots, read by a parser of our own that cannot run code."""

import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from planner._native.snapshot import Snapshot
from planner.core.columns import Lists, column
from planner.core.errors import InputError, quote
from planner.core.history import Action, Allocations, Events, Frame, History, Segments
from planner.core.tables import Buffers
from planner.core.trace import Trace
from planner.core.units import format_bytes
from planner.formats import typed_json
from planner.formats.files import InputFile
from planner.formats.reader import Reader

if TYPE_CHECKING:
    from planner._native.snapshot import Recording

# What parsing a gzipped file may hold in memory. The parser has its own limit for plain bytes.
MEMORY_ALLOWANCE = 128 * 2**20
MEMORY_PER_STORED_BYTE = 600

_PROTOCOLS = tuple(pickle.PROTO + bytes([number]) for number in range(2, 6))
_FIELDS = ("segments", "device_traces", "allocator_settings", "external_annotations")
_CHUNK_BYTES = 2**18
_TOLERATED_CONTRADICTION = 0.1  # of the peak; other threads may allocate while a snapshot is taken
_HOW_TO_RECORD = (
    "To record a usable one, call torch.cuda.memory._record_memory_history(max_entries=1_000_000) "
    "before the first allocation, and _dump_snapshot(path) while it is still recording"
)
_SKIPPED = "as happens when skip_actions leaves entries out"


class NoLifetimesError(InputError):
    """The snapshot's history is unusable, though its final state may still be shown."""

    final_state: Trace | None = None


class _Device:
    """One device's part of a snapshot."""

    def __init__(self, snapshot: Snapshot, index: int, use_history: bool = True) -> None:
        self.name = f"cuda:{index}"
        self.rebuilt: Recording = snapshot.rebuild(index, use_history)
        buffers = self.rebuilt["buffers"]
        size, start, end = buffers["size"], buffers["start"], buffers["end"]
        self.entries = self.rebuilt["finish"] - 1
        self.earlier_blocks = int((start == 0).sum())
        self.earlier_bytes = int(size[: self.earlier_blocks].sum())
        self.has_activity = bool(((start > 0) | (end <= self.entries)).any())
        self.allocates = bool((start > 0).any())
        self.actions = Events(*self.rebuilt["events"]).action
        self.grows = bool(np.isin(self.actions, (Action.segment_alloc, Action.segment_map)).any())
        self.partial = bool(self.earlier_blocks or len(self.rebuilt["initial_segments"][0]))
        change = np.zeros(self.entries + 2, np.int64)
        np.add.at(change, start, size)
        np.subtract.at(change, end, size)
        self.peak = int(np.cumsum(change, out=change).max())

    @property
    def missing_history(self) -> str | None:
        if self.entries == 0:
            return "the snapshot has no allocation history, only a final state"
        if self.entries == 1 and self.earlier_blocks:
            return "the snapshot's history holds only one event, as max_entries=1 leaves it"
        if not self.has_activity:
            return "the snapshot's history holds no allocation and no free"
        if not self.allocates and (self.grows or self.rebuilt["other_contradictions"]):
            return f"the snapshot's history holds frees but not their allocations, {_SKIPPED}"
        return None

    @property
    def contradiction(self) -> str | None:
        if blocks := self.rebuilt["unfreed_blocks"]:
            detail = f"it never frees {blocks:,} of the blocks that are gone"
            detail += f" ({format_bytes(self.rebuilt['unfreed_bytes'])})"
        elif others := self.rebuilt["other_contradictions"]:
            detail = f"they disagree about {others:,} of the blocks and segments"
        else:
            return None
        return (
            f"the history is inconsistent with the final state: {detail}, "
            f"{_SKIPPED} or the recorder stops early"
        )

    @property
    def fault(self) -> str | None:
        serious = self.rebuilt["unfreed_bytes"] > _TOLERATED_CONTRADICTION * self.peak
        return self.missing_history or (self.contradiction if serious else None)

    def __str__(self) -> str:
        failed = Action.oom in self.actions
        return f"{self.name} ({format_bytes(self.peak)}{', ran out of memory' if failed else ''})"

    def _starts_idle(self) -> bool:
        return self.partial and not self.earlier_blocks

    def notes(self) -> Iterator[str]:
        if self.partial:
            yield (
                f"partial trace: the recording starts mid-run, with {self.earlier_blocks:,} "
                f"blocks ({format_bytes(self.earlier_bytes)}) already alive, which were recovered"
            )
        if not self.allocates:
            yield "it holds no allocation; if skip_actions left them out, the peak is too high"
        elif not self.grows and self._starts_idle():
            yield (
                "no segment is made in it, though it starts with no block in use; if skip_actions "
                "left those entries out, the reserved bytes are too high"
            )
        if self.contradiction:
            yield self.contradiction


def _settings(stated: Mapping[str, str]) -> str:
    """The last string that PyTorch was given, corrected by the values that it says are in force."""
    text = stated.get("PYTORCH_CUDA_ALLOC_CONF") or stated.get("PYTORCH_ALLOC_CONF", "")
    in_force = {}
    if (split := stated.get("max_split_size", "")).isdecimal() and len(split) < 19:
        in_force["max_split_size_mb"] = str(int(split) >> 20)
    if (threshold := stated.get("garbage_collection_threshold", "0")) != "0":
        in_force["garbage_collection_threshold"] = threshold
    if stated.get("expandable_segments") == "1":
        in_force["expandable_segments"] = "True"
    table = {1 << n: stated.get(f"roundup_power2_divisions.{1 << n}") for n in range(16)}
    counts = set(table.values())
    if counts - {None, "0"} or (None not in counts and "roundup_power2_divisions" in text):
        ranges = ",".join(f"{mib}:{count or 0}" for mib, count in table.items())
        uniform = len(counts) == 1 and counts != {"0"}
        in_force["roundup_power2_divisions"] = str(table[1]) if uniform else f"[{ranges}]"
    # Of two items with one key, the later counts.
    items = (f"{key}:{value}" for key, value in in_force.items())
    return ",".join(filter(None, [text, *(item for item in items if item not in text.split(","))]))


def _trace(file: InputFile, snapshot: Snapshot, device: _Device, notes: Iterable[str]) -> Trace:
    rebuilt = device.rebuilt
    history = History(
        finish=rebuilt["finish"],
        allocations=Allocations(*map(column, rebuilt["blocks"])),
        initial_segments=Segments(*map(column, rebuilt["initial_segments"])),
        events=Events(*map(column, rebuilt["events"])),
        settings=_settings(snapshot.settings),
        pool_ids=list(zip(*(half.tolist() for half in snapshot.pool_ids), strict=True)),
        frames=[Frame(*frame) for frame in snapshot.frames],
        stacks=Lists(*snapshot.stacks),
    )
    ids = [f"b{row}" for row in range(len(history.allocations.address))]
    return Trace(
        Buffers.of(ids, None, **rebuilt["buffers"]),
        name=file.name,
        alignment=512,
        device=device.name,
        source={"recorder": "torch-memory-snapshot", "partial": device.partial},
        recorded_reserved_bytes=int(history.reserved.max()) or None,
        history=history,
        notes=tuple(notes),
    )


def _chunks(file: InputFile) -> Iterator[bytes]:
    if _is_pickle(file):
        with file.open() as stream:
            yield from iter(lambda: stream.read(_CHUNK_BYTES), b"")
    else:
        yield pickle.dumps(typed_json.parse(file.utf8()))


def _choose(devices: dict[int, _Device], wanted: str | None) -> int:
    if wanted is None:
        return max(devices, key=lambda n: (not devices[n].missing_history, devices[n].peak))
    for index, device in devices.items():
        if device.name == wanted:
            return index
    names = ", ".join(device.name for device in devices.values())
    raise InputError(f"it has no device {quote(wanted)}, only {names}")


def _read(file: InputFile, wanted: str | None) -> Trace:
    limit = MEMORY_ALLOWANCE + MEMORY_PER_STORED_BYTE * file.stored_bytes
    try:
        snapshot = Snapshot(_chunks(file), limit)
    except ValueError as error:
        raise InputError(str(error)) from None
    devices = {index: _Device(snapshot, index) for index in snapshot.devices}
    devices = {n: device for n, device in devices.items() if device.entries or device.partial}
    if not devices:
        raise NoLifetimesError(f"the snapshot has no history and holds no memory. {_HOW_TO_RECORD}")

    index = _choose(devices, wanted)
    device = devices.pop(index)
    notes = []
    if devices and wanted is None:
        notes.append(f"using {device}; --device picks {', '.join(map(str, devices.values()))}")
    if device.fault:
        refusal = NoLifetimesError(f"{device.fault}. {_HOW_TO_RECORD}")
        final = _Device(snapshot, index, use_history=False)
        refusal.final_state = _trace(file, snapshot, final, [*notes, str(refusal)])
        raise refusal
    return _trace(file, snapshot, device, [*notes, *device.notes()])


def _is_pickle(file: InputFile) -> bool:
    return file.head.startswith(_PROTOCOLS)


def _recognises(file: InputFile) -> bool:
    return _is_pickle(file) or next(iter(file.json_keys), None) in _FIELDS


READER = Reader("PyTorch memory snapshots", _recognises, _read)
