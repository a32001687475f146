"""A rehearsed step as a trace with one operator for each action.

Views are left out, since any can be rebuilt on any copy. A storage that the plan does not manage
is a source, which the action that makes it updates.
"""

from bisect import bisect_left
from collections import Counter
from dataclasses import replace

import numpy as np

from planner.core.columns import column
from planner.core.records import BufferRecord, OpRecord, tabulate
from planner.core.trace import Trace
from planner.core.units import round_up
from planner.execution.pytorch.rehearsal import Action, Rehearsal
from planner.recording.pytorch.call_log import Storage
from planner.recording.pytorch.finishing import describe_source
from planner.recording.pytorch.restating import ALIGNMENT

_SCALAR_BYTES = 16  # never planned: a loss or a count is often kept on some calls only
_SMALL_SHARE = 0.002
_HOST_ALIGNMENT = 64  # PyTorch's own
_DISPATCH_NS = 20_000  # what Python adds to every repeat, however small its kernel
_HIDDEN_STATE = {"_cudnn_rnn", "_cudnn_rnn_backward", "miopen_rnn", "mkldnn_rnn_layer_backward"}


class Dataflow:
    def __init__(self, rehearsal: Rehearsal, name: str) -> None:
        self.actions = rehearsal.actions
        self.device = rehearsal.log.busiest_device()
        self._alignment = _HOST_ALIGNMENT if self.device.type == "cpu" else ALIGNMENT
        self.reads: list[dict[Storage, int]] = []  # for each action, its planned storages' rows
        self.makes: list[dict[Storage, int]] = []
        self.storages = [s for s in rehearsal.log.storages if s.device == self.device]
        self._times = [action.time for action in self.actions]
        # Weights are often mapped from a file, and nothing writes to them that way.
        self._unstable = {s for s in rehearsal.shared if s.kind != "parameter"}
        self.small = self._small_size()
        self.planned = {s for s in rehearsal.plannable(self.device) if s.size > self.small}
        self._buffers: list[BufferRecord] = []
        self._row: dict[Storage, int] = {}
        self._last_read = {
            operand.storage: action for action in self.actions for operand in action.call.inputs
        }
        for storage in rehearsal.log.storages:
            if storage not in self.planned:
                self._add_source(storage)
        ops = [self._restate(action) for action in self.actions]
        source = describe_source(self.device, estimated=False) | {"recorder": "planner.optimize"}
        self.trace = Trace(
            *tabulate(self._buffers, ops),
            name=name,
            alignment=self._alignment,
            device=str(self.device),
            source=source,
        )
        self.is_planned = np.zeros(len(self._buffers), bool)
        self.is_planned[[row for rows in self.makes for row in rows.values()]] = True

    def arena_trace(self) -> Trace:
        """The same rows, with no size for what can never be in the arena."""
        buffers = self.trace.buffers
        return replace(
            self.trace, buffers=replace(buffers, size=column(buffers.size * self.is_planned))
        )

    def lifetime(self, storage: Storage) -> tuple[int, int]:
        """In the plain step, counted in actions."""
        count = len(self.actions)
        start = min(bisect_left(self._times, storage.born or 0), count - 1)
        end = count if storage.freed is None else bisect_left(self._times, storage.freed)
        return start, max(end, start + 1)

    def _small_size(self) -> int:
        """Planning a tensor takes time. All those up to this size are too few bytes to repay it."""
        change = np.zeros(len(self.actions) + 1, np.int64)
        totals: Counter[int] = Counter()
        for storage in self.storages:
            change[list(self.lifetime(storage))] += storage.size, -storage.size
            if storage.born is not None or storage.freed is not None:
                totals[storage.size] += self.rounded(storage.size)
        allowance, small = _SMALL_SHARE * change.cumsum().max(), _SCALAR_BYTES
        for size in sorted(totals):
            allowance -= totals[size]
            if allowance >= 0:
                small = max(small, size)
        return small

    def rounded(self, size: int) -> int:
        return round_up(size, self._alignment)

    def _add(self, size: int, kind: str) -> BufferRecord:
        self._buffers.append(BufferRecord(f"t{len(self._buffers)}", self.rounded(size), kind))
        return self._buffers[-1]

    def _add_source(self, storage: Storage) -> None:
        self._row[storage] = len(self._buffers)
        buffer = self._add(storage.size if storage.device == self.device else 0, storage.kind)
        start, end = self.lifetime(storage)
        # Held throughout, a small one never stands in the way of a repeat.
        if storage.size <= self.small or (storage.born is None and storage.freed is None):
            buffer.external = True
        else:
            buffer.start, buffer.end = start, end

    def _id(self, storage: Storage) -> str:
        return self._buffers[self._row[storage]].id

    def _restate(self, action: Action) -> OpRecord:
        call = action.call
        read = list(dict.fromkeys(o.storage for o in call.inputs))
        written = list(dict.fromkeys(o.storage for o in call.written))
        updated = [s for s in (*written, *call.created) if s not in self.planned]
        op = OpRecord(
            call.operator.name,
            inputs=list(dict.fromkeys(map(self._id, (*read, *updated)))),
            cost=(action.trial.cost or 0) + _DISPATCH_NS,
            # Random operators are repeated from their generator's earlier state.
            recomputable=self._unstable.isdisjoint(read)
            and not action.opaque
            and call.operator.name not in _HIDDEN_STATE,
            updates=list(dict.fromkeys(map(self._id, updated))),
            repeat_skips_updates=bool(updated)
            and all(
                call.operator.is_batch_norm if s in written else s.size <= self.small
                for s in updated
            ),
        )
        self.reads.append({s: self._row[s] for s in read if s in self.planned})
        self.makes.append({})
        for storage in (s for s in (*written, *call.created) if s in self.planned):
            old = storage if storage in written else self._spent_input(action)
            buffer = self._add(storage.size, storage.kind)
            buffer.overwrites = self._id(old) if old else None
            if old is storage:
                self._buffers[self._row[storage]].end = None
            buffer.end = self.lifetime(storage)[1]
            self._row[storage] = self.makes[-1][storage] = len(self._buffers) - 1
            op.outputs.append(buffer.id)
        if action.trial.workspace and self.runs_here(action):
            op.outputs.append(self._add(action.trial.workspace, "workspace").id)
        return op

    def runs_here(self, action: Action) -> bool:
        operands = action.call.outputs or action.call.inputs
        return bool(operands) and operands[0].storage.device == self.device

    def _spent_input(self, action: Action) -> Storage | None:
        """One that an element-wise operator may write its output over."""
        call = action.call
        if not (call.operator.is_elementwise and action.trial.direct and len(call.outputs) == 1):
            return None
        [output] = call.outputs
        for storage in dict.fromkeys(operand.storage for operand in call.inputs):
            windows = {operand for operand in call.inputs if operand.storage is storage}
            if (
                storage in self.planned
                and storage.size == output.storage.size
                and self._last_read[storage] is action
                and windows == {output._replace(storage=storage)}
            ):
                return storage
        return None
