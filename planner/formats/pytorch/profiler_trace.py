"""The memory events of a PyTorch profiler trace."""

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate
from typing import Annotated, Any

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

EARLIER = "earlier"  # the id of the buffer that stands for all that is older than the recording
BACKWARD = "backward pass: "

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_BYTES)]
Bytes = Annotated[int, msgspec.Meta(ge=-MAX_BYTES, le=MAX_BYTES)]


class FailedRequest(msgspec.Struct):
    """An item of a trace's `source["failed_requests"]`."""

    time: Count
    size_bytes: Count
    reserved_bytes: Count


def failed_requests(trace: Trace) -> list[FailedRequest]:
    try:
        stated = [] if trace.ops else trace.source.get("failed_requests", [])
        return sorted(msgspec.convert(stated, list[FailedRequest]), key=lambda each: each.time)
    except msgspec.ValidationError:  # `source` is free-form
        return []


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


class _Operators:
    """The outermost operator that was running on each thread at each time."""

    def __init__(self, profile: kineto.Profile) -> None:
        self._spans: dict[str, list[tuple[float, float, Any]]] = defaultdict(list)
        timed = (
            event
            for event in profile.trace_events
            if event.cat in ("cpu_op", "Operator")
            and isinstance(event.ts, int | float)
            and isinstance(event.dur, int | float)
            and not str(event.name).startswith(("ProfilerStep#", "Optimizer."))
        )
        for event in sorted(timed, key=lambda event: (event.ts, -event.dur)):
            spans = self._spans[str(event.tid)]
            if not spans or event.ts >= spans[-1][1]:
                name = str(event.name).replace("autograd::engine::evaluate_function: ", BACKWARD)
                spans.append((event.ts, event.ts + event.dur, {"operator": name}))

    def meta_for(self, event: kineto.Event) -> Any:
        spans = self._spans[str(event.tid)]
        after = bisect_right(spans, event.ts, key=lambda span: span[0])
        return spans[after - 1][2] if after and event.ts <= spans[after - 1][1] else None


def _earlier_bytes(changes: list[_Change]) -> int:
    first = changes[0]
    return 0 if first.allocated is None else max(first.allocated - first.size, 0)


def _totals(changes: list[_Change]) -> list[int]:
    """The bytes in use before the first event, and after each."""
    return list(accumulate((change.size for change in changes), initial=_earlier_bytes(changes)))


def _buffers(changes: list[_Change], metas: list[Any]) -> tuple[list[BufferRecord], list[str]]:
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
            buffer.keep, buffer.meta, live[change.address] = True, metas[time - 1], buffer
            buffers.append(buffer)
        elif change.address not in seen:
            earlier.append(BufferRecord(f"earlier{len(earlier)}", -change.size, start=0, end=time))
            lump += change.size
        elif not holder:
            unpaired += 1
        seen.add(change.address)
    if lump > 0:
        earlier.append(BufferRecord(EARLIER, lump, start=0, end=finish, keep=True))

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


def _properties(profile: kineto.Profile, device: str) -> dict[str, Any]:
    listed = profile.device_properties if isinstance(profile.device_properties, list) else []
    entries = (entry for entry in listed if isinstance(entry, dict))
    return next((entry for entry in entries if device == f"cuda:{entry.get('id')}"), {})


def _read(file: InputFile, wanted: str | None) -> Trace:
    if not kineto.is_profile(file):
        raise InputError(
            "a memory timeline has no addresses, so it gives a curve and no lifetimes; "
            + _HOW_TO_RECORD
        )
    profile, remarks = kineto.read_profile_with_notes(file)
    events = list(kineto.typed_events(profile, "name", ("[memory]",), _Change))
    try:
        events += list(kineto.typed_events(profile, "name", ("[OutOfMemory]",), _Change))
    except InputError:
        remarks.append("the run was out of memory, and the trace does not say at which request")
    operators = _Operators(profile)
    by_device: dict[str, list[_Change]] = defaultdict(list)
    metas, failures = defaultdict(list), defaultdict(list)
    # The file is in order of thread. On equal times, only its own order keeps the totals right.
    for event, change in sorted(events, key=lambda pair: pair[0].ts):
        if "OutOfMemory" in event.name:
            time = len(by_device.get(change.device, ()))
            failure = FailedRequest(time, abs(change.size), max(change.reserved, 0))
            failures[change.device].append(failure)
        elif change.size:
            by_device[change.device].append(change)
            metas[change.device].append(operators.meta_for(event))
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
    buffers, caveats = _buffers(changes, metas[device])
    properties = _properties(profile, device)
    source = {
        "recorder": "torch.profiler",
        "device": str(properties.get("name", device)),
        "partial": buffers[0].start == 0,
    }
    if isinstance(total := properties.get("totalGlobalMem"), int):
        source["device_bytes"] = total
    if failures[device]:
        source["failed_requests"] = msgspec.to_builtins(failures[device])
    caveats += [
        f"{name} ran out of memory at a request for {format_bytes(failed[-1].size_bytes)}, "
        "which is not a buffer; planner explain shows it"
        for name, failed in failures.items()
        if failed
    ]
    return Trace(
        *tabulate(buffers),
        name=file.name,
        alignment=default_alignment(device),
        device=device,
        source=source,
        recorded_reserved_bytes=max(0, *(change.reserved for change in changes)) or None,
        notes=(*remarks, *notes, *caveats),
    )


def _recognises(file: InputFile) -> bool:
    is_timeline = "".join(file.head_text.split()).startswith("[[")
    return is_timeline or kineto.is_profile(file)


READER = Reader("PyTorch profiler traces", _recognises, _read)
