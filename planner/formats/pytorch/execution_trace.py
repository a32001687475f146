"""PyTorch execution traces, restated so that each buffer is written once."""

from dataclasses import replace

from planner.core import aten
from planner.core.builder import TraceBuilder
from planner.core.columns import column
from planner.core.errors import InputError
from planner.core.records import OpRecord
from planner.core.trace import Trace
from planner.formats.devices import choose_device, default_alignment
from planner.formats.files import InputFile
from planner.formats.pytorch.execution_calls import Call, Storage, follow_calls
from planner.formats.pytorch.execution_costs import find_costs
from planner.formats.pytorch.execution_nodes import read_nodes
from planner.formats.reader import Reader

_MOST_DEVICES = 64


class _Restatement:
    """The calls that touch one device."""

    def __init__(self, calls: list[Call], device: str) -> None:
        self._device = device
        self._builder = builder = TraceBuilder()
        self._first_use: dict[Storage, int] = {}
        self._last_use: dict[Storage, int] = {}
        self.calls = [call for call in calls if self._restate(call)]
        for storage, first_use in self._first_use.items():
            version = builder.current[storage]
            if version.maker:
                version.whole.keep = storage.lasting and not storage.freed
            else:
                version.whole.start = first_use if storage.born else None
                version.whole.end = self._last_use[storage] + 1 if storage.freed else None
        self.trace = Trace(*builder.tables())

    def _restate(self, call: Call) -> bool:
        inputs, outputs = (
            [operand for operand in operands if operand.storage.device == self._device]
            for operands in (call.inputs, call.outputs)
        )
        created = list(dict.fromkeys(s for s in call.results() if s.device == self._device))
        written = [storage for storage in call.written if storage.device == self._device]
        is_idle = not created and not written and set(inputs).issuperset(outputs)
        if is_idle and (outputs or not inputs):
            return False

        for storage in (*(operand.storage for operand in inputs), *created):
            self._first_use.setdefault(storage, len(self._builder.ops))
            self._last_use[storage] = len(self._builder.ops)
            version = self._builder.current.get(storage)
            maker = version.maker if version and storage not in call.written else None
            if maker and "empty" in maker.name and not _is_view(call):
                maker.recomputable = False  # something that the trace does not show has filled it

        name = call.node.name.removeprefix("aten::")
        # A repeat could not count on another device's tensor, unless that is a mere number.
        foreign = (o.tensor for o in call.inputs if o.storage.device != self._device)
        op = OpRecord(
            name,
            recomputable=not call.opaque and all(tensor.elements <= 1 for tensor in foreign),
            random=call.random,
            elementwise=aten.is_elementwise(name),
            phase=call.phase,
        )
        scratch = call.temporary_bytes(self._device)
        self._builder.add_op(op, inputs, written, created, outputs, scratch)
        op.repeat_skips_updates = bool(op.updates) and all(call.written.values())
        return True


def _is_view(call: Call) -> bool:
    return bool(call.outputs) and not call.created and not call.written


def _read(file: InputFile, wanted: str | None) -> Trace:
    try:
        recording = read_nodes(file.utf8())
    except InputError as error:
        if "cut off" not in str(error):
            raise
        raise InputError(f"{error}; the observer's unregister_callback() completes it") from None
    calls = follow_calls(recording.roots)
    devices = sorted({o.storage.device for call in calls for o in call.inputs + call.outputs})
    if len(devices) > _MOST_DEVICES:
        raise InputError(f"its tensors name {len(devices)} devices; the limit is {_MOST_DEVICES}")
    restated = {name: r for name in devices if (r := _Restatement(calls, name)).calls}
    if not restated:
        raise InputError(
            "this execution trace has no operators on tensors; run the step between "
            "ExecutionTraceObserver's start() and stop()"
        )
    peaks = {name: restatement.trace.live_bytes for name, restatement in restated.items()}
    device, notes = choose_device(peaks, wanted)
    chosen = restated[device]

    costs = find_costs(file, recording, chosen.calls, device)
    notes += recording.notes
    notes += [costs.note, "no frees are recorded, so each result ends at its last use"]
    if kernels := sum(call.node.is_kernel for call in chosen.calls):
        notes.append(
            f"{kernels} compiled kernels run once, and what they allocate unseen is held "
            "throughout, so the peak may be overstated"
        )
    source = {"recorder": "torch-execution-trace", "schema": recording.schema, "costs": "estimated"}
    if costs.profile:
        source |= {"costs": "measured", "profile": costs.profile}
    nanoseconds = [min(costs.nanoseconds[call], 2**62) for call in chosen.calls]
    return Trace(
        chosen.trace.buffers,
        replace(chosen.trace.ops, cost=column(nanoseconds)),
        name=file.name,
        alignment=default_alignment(device),
        device=device,
        source=source,
        notes=tuple(notes),
    )


def _recognises(file: InputFile) -> bool:
    keys = set(file.json_keys)
    return "nodes" in keys and not keys.isdisjoint(("schema", "ctrl_deps", "rf_id"))


READER = Reader("PyTorch execution traces", _recognises, _read)
