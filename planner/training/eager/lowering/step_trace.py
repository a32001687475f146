"""A recording as the trace that is planned.

Views are left out, since any can be rebuilt on any copy. A storage that the plan does not manage
is a source, which the action that makes it updates.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np
import torch

from planner.core.builder import TraceBuilder
from planner.core.columns import column
from planner.core.records import OpRecord
from planner.core.trace import Trace
from planner.core.units import round_up
from planner.recording.pytorch.finishing import describe_source
from planner.recording.pytorch.restating import ALIGNMENT
from planner.training.eager.capture.recording import Action, Recording
from planner.training.eager.lowering.deadlines import recompute_deadlines

_SCALAR_BYTES = 16  # never planned: a loss or a count is often kept on some calls only
_SMALL_SHARE = 0.002
_HOST_ALIGNMENT = 64  # PyTorch's own
_DISPATCH_NS = 20_000  # what Python adds to every repeat, however small its kernel
_HIDDEN_STATE = {"_cudnn_rnn", "_cudnn_rnn_backward", "miopen_rnn", "mkldnn_rnn_layer_backward"}


@dataclass(eq=False)
class _Whole:
    """To the builder, a storage and the one window on it."""

    size: int
    kind: str
    shape = strides = dtype = None

    @property
    def storage(self) -> "_Whole":
        return self

    @property
    def span(self) -> tuple[int, int]:
        return 0, self.size


class StepTrace:
    """Besides one operator for each action, the trace has two kinds that stand for no kernel.

    While the step holds a tensor, another branch might read it. So a plan may drop it after its
    last read only if it could be recomputed, or else with `offloading`. Any other is read by a
    `free`, just before the step lets go of it. `expose` updates a weight whose address the step
    has taken.

    With `holds_small`, the smallest tensors are held to the end of a call, so that whatever was
    computed from them can be recomputed.
    """

    def __init__(
        self,
        recording: Recording,
        name: str,
        library_bytes: int,
        holds_small: bool,
        offloading: bool,
    ) -> None:
        self.recording, self.library_bytes = recording, library_bytes
        self._holds_small = holds_small
        self.actions, self.storages = recording.actions, recording.storages
        self.device: torch.device = recording.device
        self._alignment = _HOST_ALIGNMENT if self.device.type == "cpu" else ALIGNMENT
        self.here = [n for n, storage in enumerate(self.storages) if storage.device == self.device]
        self.small = self._small_size()
        self.planned = {n for action in self.actions for n in action.created if self._can_plan(n)}
        self.repeatable = list(map(self._can_repeat, range(len(self.actions))))
        self.dropped_early, self.offloaded = self._dropped_early(offloading)
        self.action_of: list[int | None] = []  # for each operator
        self.reads: list[dict[int, int]] = []  # for each operator, its planned storages' rows
        self.makes: list[dict[int, int]] = []

        self._builder = TraceBuilder()
        self._wholes = [
            _Whole(self.rounded(s.size) * (s.device == self.device), s.kind) for s in self.storages
        ]
        self._rows: dict[int, int] = {}
        self._add_sources()
        self._add_operators()
        source = describe_source(self.device, estimated=False) | {"recorder": "planner.optimize"}
        self.trace = Trace(
            *self._builder.tables(),
            name=name,
            alignment=self._alignment,
            device=str(self.device),
            source=source,
        )

    def arena_trace(self) -> Trace:
        """The same rows, with no size for what can never be in the arena."""
        size = np.zeros_like(self.trace.buffers.size)
        overwrites = self.trace.buffers.overwrites
        for index, makes in zip(self.action_of, self.makes, strict=True):
            for number, row in makes.items():
                if overwrites[row] >= 0:
                    size[row] = size[overwrites[row]]
                elif index is not None and self.actions[index].probe.out_variant:
                    size[row] = self._wholes[number].size
        return replace(self.trace, buffers=replace(self.trace.buffers, size=column(size)))

    def lifetime(self, number: int) -> tuple[int, int]:
        """In the plain step, counted in actions."""
        storage, count = self.storages[number], len(self.actions)
        start = min(storage.born or 0, count - 1)
        return start, max(count if storage.freed is None else storage.freed, start + 1)

    def held_until(self, source: int) -> int:
        is_kept = self._holds_small and self.storages[source].size <= self.small
        return len(self.actions) if is_kept else self.lifetime(source)[1]

    def rounded(self, size: int) -> int:
        return round_up(size, self._alignment)

    def workspace(self, action: Action) -> int:
        operands = action.outputs or action.inputs
        runs_here = operands and self.storages[operands[0].storage].device == self.device
        return self.rounded(action.probe.workspace) if runs_here else 0

    def most_discarded(self) -> int:
        """The bytes that one repeat may need in place of the sources that its first run wrote."""
        ops = self.trace.ops
        skipping = np.flatnonzero(ops.repeat_skips_updates).tolist()
        return max(
            (int(self.trace.buffers.size[ops.updates[op]].sum()) for op in skipping), default=0
        )

    def summed_into(self, index: int) -> int | None:
        """The gradient that autograd would add another to in place, if nothing were watching."""
        action = self.actions[index]
        if action.holders is None or not action.probe.out_variant or len(action.inputs) != 2:
            return None
        (first, second), [total] = action.inputs, action.outputs
        spent = self.storages[first.storage]
        is_spent = spent.kind == "gradient" and spent.freed == index + 1
        alike = first[1:] == total[1:] and spent.size == self.storages[total.storage].size
        is_own = first.storage != second.storage and {first.storage, total.storage} <= self.planned
        return first.storage if is_spent and alike and is_own else None

    def _can_plan(self, number: int) -> bool:
        """What the step makes and drops again, and only ever touches through operators."""
        storage = self.storages[number]
        is_temporary = storage.freed is not None and storage.device == self.device
        return is_temporary and not storage.immovable and storage.size > self.small

    def _can_repeat(self, index: int) -> bool:
        action, exposures = self.actions[index], self.recording.exposures
        return not (
            action.opaque
            or action.operator.name in _HIDDEN_STATE
            or any(
                self.storages[use.storage].unstable or (index + 1, use.storage) in exposures
                for use in action.inputs
            )
        )

    def _dropped_early(self, offloading: bool) -> tuple[set[int], set[int]]:
        """The storages that need no `free`, and those of them that must be offloaded for it."""
        # One that no operator reads was probably made for another thread or for compiled code.
        last_read = {use.storage: at for at, a in enumerate(self.actions) for use in a.inputs}
        idle = {
            n for n in self.planned & last_read.keys() if last_read[n] + 1 < self.lifetime(n)[1]
        }
        deadlines = recompute_deadlines(
            self.recording, self.planned, self.repeatable, self.held_until
        )
        lost = {number for number in idle if deadlines[number] < self.lifetime(number)[1]}
        return (idle, lost) if offloading else (idle - lost, set())

    def _small_size(self) -> int:
        """Planning a tensor takes time. All those up to this size are too few bytes to repay it."""
        change = np.zeros(len(self.actions) + 1, np.int64)
        totals: Counter[int] = Counter()
        for number in self.here:
            storage = self.storages[number]
            change[list(self.lifetime(number))] += storage.size, -storage.size
            if storage.born is not None or storage.freed is not None:
                totals[storage.size] += self.rounded(storage.size)
        allowance, small = _SMALL_SHARE * change.cumsum().max(), _SCALAR_BYTES
        for size in sorted(totals):
            allowance -= totals[size]
            if allowance >= 0:
                small = max(small, size)
        return small

    def _add_sources(self) -> None:
        for number, whole in enumerate(self._wholes):
            if number not in self.planned:
                self._builder.add_source(whole)
        if self.library_bytes:
            self._builder.add_source(_Whole(self.library_bytes, "workspace")).external = True

    def _add_operators(self) -> None:
        freed, exposed = defaultdict(list), defaultdict(list)
        for number in sorted(self.planned - self.dropped_early):
            freed[self.lifetime(number)[1]].append(number)
        for time, number in sorted(self.recording.exposures):
            # One action early, since repeats wait until the step asks for the next action.
            exposed[max(time - 1, 0)].append(number)
        first_op, last_op = [], []
        for index, action in enumerate(self.actions):
            if exposed[index]:
                self._add(OpRecord("expose"), None, exposed[index], exposed[index])
            first_op.append(len(self.action_of))
            self._add_action(index)
            used = {use.storage for use in (*action.inputs, *action.outputs)}
            if idle := [number for number in freed[index + 1] if number not in used]:
                self._add(OpRecord("free"), None, idle, [])
            last_op.append(len(self.action_of) - 1)

        for number, storage in enumerate(self.storages):
            buffer = self._builder.current[self._wholes[number]].whole
            start, end = self.lifetime(number)
            if number in self.planned:
                buffer.end = last_op[end - 1] + 1
            # Held throughout, a small one never stands in the way of a repeat.
            elif storage.size <= self.small or (storage.born is None and storage.freed is None):
                buffer.external = True
            else:
                buffer.start = 0 if storage.born is None else first_op[start]
                buffer.end = last_op[end - 1] + 1

    def _add_action(self, index: int) -> None:
        action = self.actions[index]
        read = [use.storage for use in action.inputs]
        sources_made = [number for number in action.created if number not in self.planned]
        updated = [n for n in action.written if n not in self.planned] + sources_made
        op = OpRecord(
            action.operator.name,
            cost=(action.probe.cost or 0) + _DISPATCH_NS,
            recomputable=self.repeatable[index],
            repeat_skips_updates=bool(updated)
            and all(
                self.storages[number].size <= self.small
                if number in sources_made
                else action.operator.is_batch_norm
                for number in updated
            ),
            random=action.random,
            module=action.module,
            line=action.line,
            phase=action.phase,
        )
        spent = self.summed_into(index)
        written = list(dict.fromkeys([*action.written, *sources_made]))
        self._add(op, index, read + written, written)
        if spent is not None:
            buffers = self._builder.buffers
            buffers[self._rows[action.created[0]]].overwrites = buffers[self._rows[spent]].id

    def _add(self, op: OpRecord, index: int | None, read: list[int], written: list[int]) -> None:
        action = None if index is None else self.actions[index]
        created = [n for n in action.created if n in self.planned] if action else []
        self.action_of.append(index)
        self.reads.append({n: self._rows[n] for n in read if n in self.planned})
        made = [*(n for n in written if n in self.planned), *created]
        self.makes.append({n: len(self._builder.buffers) + at for at, n in enumerate(made)})
        self._rows.update(self.makes[-1])
        reads, writes, creates = ([self._wholes[n] for n in ns] for ns in (read, written, created))
        workspace = self.workspace(action) if action else 0
        self._builder.add_op(op, reads, writes, creates, workspace=workspace)
