"""PyTorch execution traces, restated so that each buffer is written once."""

from dataclasses import dataclass, field, replace

from planner.core.columns import column
from planner.core.errors import InputError
from planner.core.records import BufferRecord, OpRecord, tabulate
from planner.core.trace import Trace
from planner.formats.devices import choose_device, default_alignment
from planner.formats.files import InputFile
from planner.formats.pytorch import execution_effects
from planner.formats.pytorch.execution_calls import Call, Operand, Storage, follow_calls
from planner.formats.pytorch.execution_costs import find_costs
from planner.formats.pytorch.execution_nodes import Tensor, read_nodes
from planner.formats.reader import Reader

_MOST_DEVICES = 64


@dataclass
class _Version:
    """What a storage holds between two writes, and the names of its parts."""

    whole: BufferRecord
    maker: OpRecord | None = None
    names: dict[Tensor, str] = field(default_factory=dict)


class _Restatement:
    """The calls that touch one device."""

    def __init__(self, calls: list[Call], device: str) -> None:
        self._device = device
        self._buffers: list[BufferRecord] = []
        self._ops: list[OpRecord] = []
        self._current: dict[Storage, _Version] = {}
        self._last_use: dict[Storage, int] = {}
        self.calls = [call for call in calls if self._restate(call)]
        for storage, version in self._current.items():
            if version.maker:
                version.whole.keep = storage.lasting and not storage.freed
            elif storage.freed:
                version.whole.end = self._last_use[storage] + 1
        self.trace = Trace(*tabulate(self._buffers, self._ops))

    def _restate(self, call: Call) -> bool:
        inputs, outputs = (
            [operand for operand in operands if operand.storage.device == self._device]
            for operands in (call.inputs, call.outputs)
        )
        created = dict.fromkeys(s for s in call.results() if s.device == self._device)
        written = [storage for storage in call.written if storage.device == self._device]
        read = set(inputs)
        if not created and not written and read.issuperset(outputs) and (outputs or not inputs):
            return False

        op = OpRecord(call.node.name.removeprefix("aten::"))
        op.inputs = [self._read(operand, call) for operand in inputs]
        # A repeat could not count on another device's tensor, unless that is a mere number.
        foreign = (o.tensor for o in call.inputs if o.storage.device != self._device)
        op.recomputable = not call.runs_once and all(tensor.elements <= 1 for tensor in foreign)
        op.elementwise = execution_effects.is_elementwise(call.node)
        for storage in written:
            self._write(op, storage, inputs)
        op.repeat_skips_updates = bool(op.updates) and all(call.written.values())
        for storage in created:
            op.outputs.append(self._new_version(storage, op).id)
        for operand in dict.fromkeys(outputs):
            if operand.storage in created and self._claim(operand):
                continue
            if operand.storage not in call.written and operand not in read:
                op.outputs.append(self._new_view(operand))
        if scratch := call.temporary_bytes(self._device):
            op.outputs.append(self._new_buffer(size=scratch, kind="workspace").id)
        op.inputs = list(dict.fromkeys(op.inputs))
        self._last_use.update((operand.storage, len(self._ops)) for operand in inputs)
        self._ops.append(op)
        return True

    def _read(self, operand: Operand, call: Call) -> str:
        storage = operand.storage
        if storage not in self._current:
            source = self._new_version(storage, None)
            source.start = len(self._ops) if storage.born else None
        version = self._current[storage]
        maker = version.maker
        if maker and "empty" in maker.name and storage not in call.written and not _is_view(call):
            maker.recomputable = False  # something that the trace does not show has filled it
        return version.names.get(operand.tensor) or self._claim(operand) or self._new_view(operand)

    def _write(self, op: OpRecord, storage: Storage, inputs: list[Operand]) -> None:
        old = self._current[storage]
        if old.maker is None:
            names = (old.names[operand.tensor] for operand in inputs if operand.storage is storage)
            op.updates += dict.fromkeys(names)
            return
        new = self._new_version(storage, op)
        new.overwrites = old.whole.id
        op.inputs.append(old.whole.id)
        op.outputs.append(new.id)

    def _new_buffer(self, size: int | None = None, kind: str = "unknown") -> BufferRecord:
        self._buffers.append(BufferRecord(f"t{len(self._buffers)}", size, kind))
        return self._buffers[-1]

    def _new_version(self, storage: Storage, maker: OpRecord | None) -> BufferRecord:
        self._current[storage] = _Version(self._new_buffer(storage.size, storage.kind), maker)
        return self._current[storage].whole

    def _claim(self, operand: Operand) -> str | None:
        """The first tensor that spans a version goes by that version's name."""
        version, tensor = self._current[operand.storage], operand.tensor
        if version.names or tensor.offset or tensor.end != operand.storage.size:
            return None
        version.names[tensor] = version.whole.id
        return version.whole.id

    def _new_view(self, operand: Operand) -> str:
        version, tensor, view = self._current[operand.storage], operand.tensor, self._new_buffer()
        view.view_of = version.whole.id
        end = min(tensor.end, operand.storage.size)
        start = min(tensor.offset * tensor.element_bytes, end)
        if end - start < operand.storage.size:
            view.view_offset, view.view_size = start, end - start
        version.names[tensor] = view.id
        return view.id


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
