"""The memory events of a PyTorch profiler trace."""

from collections import defaultdict
from itertools import accumulate
from typing import Annotated

import msgspec

from planner.core.errors import InputError
from planner.core.records import BufferRecord, tabulate
from planner.core.trace import Trace
from planner.core.units import MAX_BYTES, format_bytes
from planner.formats.devices import HOST, choose_device, default_alignment
from planner.formats.files import InputFile
from planner.formats.pytorch import kineto
from planner.formats.reader import Reader

_HOW_TO_RECORD = (
    "record with torch.profiler.profile(profile_memory=True) in a current PyTorch, "
    "and save with export_chrome_trace"
)
# c10::DeviceType. PyTorch calls AMD's GPUs (6) cuda too.
_DEVICE_TYPES = {1: "cuda", 6: "cuda", 12: "xpu", 13: "mps", 19: "mtia", 20: "privateuseone"}

Bytes = Annotated[int, msgspec.Meta(ge=-MAX_BYTES, le=MAX_BYTES)]


class _Change(msgspec.Struct, gc=False):
    size: Bytes = msgspec.field(name="Bytes")  # negative for a free
    device_type: int = msgspec.field(name="Device Type")
    device_id: int = msgspec.field(name="Device Id", default=0)
    address: int | None = msgspec.field(name="Addr", default=None)
    allocated: Bytes | None = msgspec.field(name="Total Allocated", default=None)
    reserved: Bytes = msgspec.field(name="Total Reserved", default=0)

    @property
    def device(self) -> str:
        if self.device_type == 0:
            return HOST
        kind = _DEVICE_TYPES.get(self.device_type, f"type{self.device_type}")
        return f"{kind}:{max(self.device_id, 0)}"


def _earlier_bytes(changes: list[_Change]) -> int:
    first = changes[0]
    return 0 if first.allocated is None else max(first.allocated - first.size, 0)


def _totals(changes: list[_Change]) -> list[int]:
    """The bytes in use before the first event, and after each."""
    return list(accumulate((change.size for change in changes), initial=_earlier_bytes(changes)))


def _buffers(changes: list[_Change]) -> tuple[list[BufferRecord], list[str]]:
    """Time 0 is the state before the first event, and event n happens at n + 1."""
    finish, lump = len(changes) + 1, _earlier_bytes(changes)
    buffers: list[BufferRecord] = []
    earlier: list[BufferRecord] = []
    live: dict[int | None, BufferRecord] = {}
    seen = set()
    unpaired = 0
    for time, change in enumerate(changes, start=1):
        holder = live.pop(change.address, None)
        if holder:
            holder.end, holder.keep = time, False
            unpaired += holder.size != -change.size
        if change.size > 0:
            buffer = BufferRecord(f"b{len(buffers)}", change.size, start=time, end=finish)
            buffer.keep, live[change.address] = True, buffer
            buffers.append(buffer)
        elif change.address not in seen:
            earlier.append(BufferRecord(f"earlier{len(earlier)}", -change.size, start=0, end=time))
            lump += change.size
        elif not holder:
            unpaired += 1
        seen.add(change.address)
    if lump > 0:
        earlier.append(BufferRecord("earlier", lump, start=0, end=finish, keep=True))

    notes = []
    if earlier:
        held = format_bytes(sum(buffer.size or 0 for buffer in earlier))
        notes.append(
            f"partial: the recording starts mid-run with {held} in use; "
            "what is never freed of that counts as one buffer"
        )
    totals = zip(changes, _totals(changes)[1:], strict=True)
    astray = sum(change.allocated not in (None, total) for change, total in totals)
    if unpaired or astray:
        notes.append(
            f"events seem to be missing, so the figures may be wrong: {unpaired} do not pair up, "
            f"and {astray} disagree with the recorded total"
        )
    return earlier + buffers, notes


def _device_name(profile: kineto.Profile, device: str) -> str:
    listed = profile.device_properties if isinstance(profile.device_properties, list) else []
    for entry in listed:
        if isinstance(entry, dict) and device == f"cuda:{entry.get('id')}":
            return str(entry.get("name", device))
    return device


def _read(file: InputFile, wanted: str | None) -> Trace:
    if not kineto.is_profile(file):
        raise InputError(
            "a memory timeline has no addresses, so it gives a curve and no lifetimes; "
            + _HOW_TO_RECORD
        )
    profile, repairs = kineto.read_profile_with_notes(file)
    events = kineto.typed_events(profile, "name", ("[memory]",), _Change)
    by_device = defaultdict(list)
    # The file is in order of thread. On equal times, only its own order keeps the totals right.
    for _, change in sorted(events, key=lambda pair: pair[0].ts):
        if change.size:
            by_device[change.device].append(change)
    if not by_device:
        raise InputError(f"this profiler trace has no memory events; {_HOW_TO_RECORD}")

    peaks = {name: max(_totals(changes)) for name, changes in sorted(by_device.items())}
    device, notes = choose_device(peaks, wanted)
    changes = by_device[device]
    if any(change.address is None for change in changes):
        raise InputError(
            "its memory events have no addresses, so frees cannot be matched to allocations "
            f"(their sum on {device} peaks at {format_bytes(peaks[device])}); {_HOW_TO_RECORD}"
        )
    buffers, caveats = _buffers(changes)
    if any(event.name == "[OutOfMemory]" for event in profile.trace_events):
        caveats.append("the run was out of memory; the failed request is not in the trace")
    return Trace(
        *tabulate(buffers),
        name=file.name,
        alignment=default_alignment(device),
        device=device,
        source={
            "recorder": "torch.profiler",
            "device": _device_name(profile, device),
            "partial": buffers[0].start == 0,
        },
        recorded_reserved_bytes=max(0, *(change.reserved for change in changes)) or None,
        notes=(*repairs, *notes, *caveats),
    )


def _recognises(file: InputFile) -> bool:
    is_timeline = "".join(file.head_text.split()).startswith("[[")
    return is_timeline or kineto.is_profile(file)


READER = Reader("PyTorch profiler traces", _recognises, _read)
