"""Operator costs for an execution trace: from a profile of the same run, or else estimated."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

import msgspec

from planner.core import aten
from planner.core.costs import imported_operator_ns
from planner.core.errors import InputError
from planner.formats.devices import HOST
from planner.formats.files import InputFile, naming_file
from planner.formats.pytorch import kineto
from planner.formats.pytorch.execution_calls import Call
from planner.formats.pytorch.execution_nodes import Node, Recording

_FILES_LOOKED_AT = 64
_LEAST_JOINED = 0.95  # the two recorders start and stop a few operators apart


class Costs(NamedTuple):
    nanoseconds: dict[Call, int]
    profile: str | None  # the name of the file that they were measured in
    note: str


class _Ids(msgspec.Struct, gc=False):
    record: int | None = msgspec.field(name="Record function id", default=None)
    external: int | None = msgspec.field(name="External id", default=None)
    correlation: int | None = None


def find_costs(file: InputFile, recording: Recording, calls: list[Call], device: str) -> Costs:
    estimates = {call: _estimate(call) for call in calls}
    cause = "no profiler trace of the same run lies beside it"
    for companion, is_namesake in _companions(file, recording):
        try:
            with naming_file(companion.path.name):
                profile = kineto.read_profile(companion)
                pids = (event.pid for event in profile.trace_events)
                if not is_namesake and recording.pid not in pids:
                    continue
                measured = _measure(profile, recording, calls, device)
        except InputError as error:
            cause = str(error)
            continue
        note = f"costs are measured, from {companion.path.name}"
        if missing := len(calls) - len(measured):
            note += f", except for {missing} operators that it lacks"
        return Costs(estimates | measured, companion.path.name, note)
    return Costs(estimates, None, f"costs are estimated from shapes ({cause})")


def _estimate(call: Call) -> int:
    if not call.created and not call.written:
        return 0
    moved = sum(o.tensor.elements * o.tensor.element_bytes for o in call.inputs + call.outputs)
    return imported_operator_ns(sum(map(_flops, call.node.walk())), moved)


def _flops(node: Node) -> int:
    inputs, outputs = ([t.shape for t in tensors] for tensors in (node.inputs, node.outputs))
    transposed = node.value("transposed") is True
    return aten.flops(node.name.removeprefix("aten::"), inputs, outputs, transposed)


def _companions(file: InputFile, recording: Recording) -> Iterator[tuple[InputFile, bool]]:
    """Profiles in its folder that are named after it, or that seem to be of the same process."""
    try:
        beside = [p for p in file.path.parent.iterdir() if p.name.endswith((".json", ".json.gz"))]
    except OSError:
        return

    def nearest_name_first(path: Path) -> tuple[float, str]:
        return -SequenceMatcher(None, path.name, file.path.name).ratio(), path.name

    for path in sorted(beside, key=nearest_name_first)[:_FILES_LOOKED_AT]:
        try:
            if not path.is_file() or not kineto.is_profile(other := InputFile(path)):
                continue
        except (InputError, OSError):
            continue
        is_namesake = re.match(rf"{re.escape(file.name)}[._-]\D", path.name) is not None
        if is_namesake or ("pid", recording.pid) in other.json_fields():
            yield other, is_namesake


def _measure(
    profile: kineto.Profile, recording: Recording, calls: list[Call], device: str
) -> dict[Call, int]:
    events = list(kineto.typed_events(profile, "cat", ("cpu_op", "Operator"), _Ids))
    joined = _join_by_id(events, calls) or _join_by_order(events, recording, calls)
    if not joined:
        raise InputError("its operators do not match these by id, nor by order in just one way")
    if device == HOST:
        microseconds = {call: event.dur for call, event in joined.items()}
    else:
        microseconds = _kernel_time(profile, joined)
    return {call: max(round(time * 1000), 0) for call, time in microseconds.items()}


def _join_by_id(
    events: list[tuple[kineto.Event, _Ids]], calls: list[Call]
) -> dict[Call, kineto.Event]:
    """Older profiles have only an external id, which is sometimes the same number."""
    for scheme in ("record", "external"):
        event_of = {getattr(ids, scheme): event for event, ids in events}
        joined = {c: event_of[c.node.record_id] for c in calls if c.node.record_id in event_of}
        agree = all(call.node.name == event.name for call, event in joined.items())
        if agree and len(joined) >= _LEAST_JOINED * len(calls):
            return joined
    return {}


def _join_by_order(
    events: list[tuple[kineto.Event, _Ids]], recording: Recording, calls: list[Call]
) -> dict[Call, kineto.Event]:
    """Finds the trace's whole sequence of operators in the profile's, if it is there only once."""
    nodes = [node for root in recording.roots for node in root.walk()]
    nodes = sorted((n for n in nodes if n.name.startswith("aten::")), key=lambda node: node.id)
    listed = [event for event, _ in events if str(event.name).startswith("aten::")]
    listed.sort(key=lambda event: event.ts)
    wanted, whole = ("\n".join(["", *(x.name for x in xs), ""]) for xs in (nodes, listed))
    at = whole.find(wanted)
    if at < 0 or whole.find(wanted, at + 1) >= 0:
        return {}
    event_of = dict(zip(nodes, listed[whole.count("\n", 0, at) :], strict=False))
    joined = {call: event_of[call.node] for call in calls if call.node in event_of}
    return joined if len(joined) >= _LEAST_JOINED * len(calls) else {}


def _kernel_time(profile: kineto.Profile, joined: dict[Call, kineto.Event]) -> dict[Call, float]:
    """An operator's time on a GPU is that of the kernels launched while it ran on its thread."""
    on_gpu = ("kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset")
    durations: dict[int | None, float] = defaultdict(float)
    for kernel, ids in kineto.typed_events(profile, "cat", on_gpu, _Ids):
        durations[ids.correlation] += kernel.dur
    threads: dict[str, list[Call]] = defaultdict(list)
    for call in sorted(joined, key=lambda call: joined[call].ts):
        threads[str(joined[call].tid)].append(call)

    times = dict.fromkeys(joined, 0.0)
    launches = ("cuda_runtime", "cuda_driver", "Runtime")
    for launch, ids in kineto.typed_events(profile, "cat", launches, _Ids):
        thread = threads[str(launch.tid)]
        at = bisect_right(thread, launch.ts, key=lambda call: joined[call].ts) - 1
        if at >= 0 and launch.ts <= joined[thread[at]].ts + joined[thread[at]].dur:
            times[thread[at]] += durations.pop(ids.correlation, 0)
    if not any(times.values()):
        raise InputError("it has no GPU kernels for these operators")
    return times
