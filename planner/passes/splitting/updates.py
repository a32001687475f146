"""Cutting an optimizer's operators by parameter, so that each update can follow its gradient."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from math import ceil
from typing import Any

from msgspec.structs import replace

from planner._native.recompute import Scheduler
from planner.core.costs import LAUNCH_NS
from planner.core.records import OpRecord
from planner.core.rowwise import position
from planner.core.trace import Trace
from planner.passes.editing import Draft

# Each takes lists of one length, and does the same for each index, apart from the others.
_LISTWISE = re.compile(r"_foreach_\w+|_fused_(adamw?|sgd|adagrad)_|_amp_foreach_\w+")
_LEAST_SHARE = 0.005  # of the peak, for all the tensors of an operator


def first_of_optimizer(trace: Trace) -> int:
    """The first operator after the last backward pass, if updates come there.

    A trace without phases has its optimizer in the updates with which it ends.
    """
    ops = trace.ops
    backward = [at for at, phase in ops.phase.items() if phase == "backward"]
    updates = ops.updates.owners()
    if backward:
        return max(backward) + 1 if (updates > max(backward)).any() else len(ops)
    first, updating = len(ops), set(updates.tolist())
    while first - 1 in updating:
        first -= 1
    return first


def cuttable(draft: Draft) -> dict[int, "_Lists"]:
    """The operators that are worth cutting by parameter, by their rows."""
    found = {}
    for at, op in enumerate(draft.ops):
        if _LISTWISE.fullmatch(op.name) and op.arguments:
            with suppress(LookupError, TypeError):  # a file's arguments are not the operator's own
                lists = _Lists(draft, op)
                if (
                    lists.can_be_cut()
                    and sum(lists.weights()) >= _LEAST_SHARE * draft.trace.live_bytes
                ):
                    found[at] = lists
    return found


def cut_by_parameter(trace: Trace) -> tuple[Trace, list[str]]:
    """Each parameter gets operators of its own, which run as early as its gradient allows.

    Also gives the names of the operators that were cut.
    """
    draft = Draft(trace)
    parts = {at: list(lists.parts()) for at, lists in cuttable(draft).items()}
    if not parts:
        return trace, []
    names = [draft.ops[at].name for at in parts]
    _replace(draft, [parts.get(at, [op]) for at, op in enumerate(draft.ops)])
    trace = draft.finished()
    order = Scheduler(trace, 1).eager_order(first_of_optimizer(trace)).tolist()
    draft = Draft(trace)
    _reorder(draft, order)
    return draft.finished(), names


def _replace(draft: Draft, parts: list[list[OpRecord]]) -> None:
    draft.ops = [op for ops in parts for op in ops]
    new_time = [0, *accumulate(map(len, parts))]
    for name, buffer in draft.buffers.items():
        if buffer.start is not None:
            buffer.start = None if name in draft.producer else new_time[buffer.start]
        if buffer.end is not None:
            buffer.end = new_time[min(buffer.end, len(parts))]


def _reorder(draft: Draft, order: list[int]) -> None:
    """What an operator that moves reads or makes is freed after its last read."""
    place = {op: at for at, op in enumerate(order)}
    place[len(order)] = len(order)
    latest = [-1, *accumulate((place[op] for op in range(len(order))), max)]
    moved = [draft.ops[op] for op in range(len(order)) if place[op] < latest[op]]
    draft.free_after_last_read(
        {draft.storage_id(name) for op in moved for name in op.inputs + op.outputs}
    )
    draft.ops = [draft.ops[op] for op in order]
    for name, buffer in draft.buffers.items():
        if name in draft.producer or buffer.view_of:
            buffer.start = None
        elif buffer.start:
            buffer.start = place[buffer.start]
        if buffer.end is not None:
            buffer.end = latest[min(buffer.end, len(order))] + 1


class _Lists:
    """One call whose arguments are lists."""

    def __init__(self, draft: Draft, op: OpRecord) -> None:
        self._draft, self._op, arguments = draft, op, op.arguments or {}
        self._lists = {
            key: value for key, value in arguments.items() if value and isinstance(value, list)
        }
        self._shared = self._storages(arguments.values())
        self._own = [self._storages(values) for values in zip(*self._lists.values(), strict=False)]
        self._updates = set(map(draft.storage_id, op.updates))
        self._versions: dict[str, str] = {}  # of the computed storages that it writes in place
        self._results: list[str] = []
        self._scratch: list[str] = []
        for buffer in map(draft.buffers.__getitem__, op.outputs):
            if buffer.overwrites:
                self._versions[draft.storage_id(buffer.overwrites)] = buffer.id
            else:
                (self._scratch if buffer.kind == "workspace" else self._results).append(buffer.id)

    def can_be_cut(self) -> bool:
        """Each result, and each new version, must come from one index alone."""
        draft, op, count = self._draft, self._op, len(self._own)
        readers = Counter(
            storage for storages in [*self._own, self._shared] for storage in storages
        )
        return (
            count > 1
            and all(len(values) == count for values in self._lists.values())
            and position((op.arguments or {}).get("scalars")) is None  # a list, in a tensor
            and len(self._results) in (0, count)
            and len(op.outputs) == len(self._results) + len(self._versions) + len(self._scratch)
            and not any(draft.buffers[name].view_of for name in op.outputs)
            and all(
                readers[storage] == 1 and storage not in self._shared for storage in self._versions
            )
            and readers.keys() == set(map(draft.storage_id, op.inputs))
            and op.recomputable
            and not op.random
        )

    def weights(self) -> list[int]:
        return [1 + sum(self._draft.buffers[s].size or 0 for s in own) for own in self._own]

    def parts(self) -> Iterator[OpRecord]:
        draft, op, weights = self._draft, self._op, self.weights()
        total = sum(weights)
        for index, own in enumerate(self._own):
            share = weights[index] / total
            part = replace(
                op, inputs=[], updates=[], saves=[], outputs=self._results[index : index + 1]
            )
            part.cost = ceil(op.cost * share) + (LAUNCH_NS if index else 0)
            part.arguments = {
                key: [self._bound(part, value[index])]
                if key in self._lists
                else self._bound(part, value)
                for key, value in (op.arguments or {}).items()
            }
            part.updates = [name for name in part.inputs if draft.storage_id(name) in self._updates]
            for name in (self._versions[storage] for storage in own if storage in self._versions):
                self._read(part, draft.buffers[name].overwrites or "")
                part.outputs.append(name)
            for name in self._scratch:
                scratch = replace(
                    draft.buffers[name],
                    id=draft.unused_id(f"{name}.part{index}"),
                    start=None,
                    end=None,
                )
                scratch.size, scratch.shape = ceil((scratch.size or 0) * share), None
                part.outputs.append(draft.add(scratch))
            yield part
        for name in self._scratch:
            del draft.buffers[name]

    def _storages(self, values: Iterable[Any]) -> list[str]:
        names = (self._op.inputs[at] for at in map(position, values) if at is not None)
        return list(dict.fromkeys(map(self._draft.storage_id, names)))

    def _bound(self, part: OpRecord, value: Any) -> Any:
        """The argument as the part has it."""
        if (at := position(value)) is None:
            return value
        return {**value, "input": self._read(part, self._unmade(self._op.inputs[at]))}

    def _read(self, part: OpRecord, name: str) -> int:
        if name not in part.inputs:
            part.inputs.append(name)
        return part.inputs.index(name)

    def _unmade(self, name: str) -> str:
        """A view that an operator made would tie a weight to the copy that it was made from."""
        draft, view = self._draft, self._draft.buffers[name]
        if (
            not view.view_of
            or name not in draft.producer
            or draft.storage_id(name) in draft.producer
        ):
            return name
        if (twin := f"{name}.parameter") not in draft.buffers:
            draft.add(
                replace(
                    view, id=twin, view_of=draft.storage_id(name), start=None, end=None, keep=False
                )
            )
        return twin
