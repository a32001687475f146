"""The one form that every input takes."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from planner._native import lifetimes
from planner.core import checks
from planner.core.columns import NONE, Column, column, constant
from planner.core.history import History
from planner.core.tables import Buffers, Ops

_DIGEST_SCHEME = "sha256-v1"


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """Buffers and, where they are known, the operators between them. Valid once constructed."""

    buffers: Buffers
    ops: Ops = field(default_factory=lambda: Ops.of([]))
    name: str = "trace"
    alignment: int = 1
    device: str | None = None
    source: Mapping[str, Any] = field(default_factory=dict)
    meta: Any = None
    recorded_reserved_bytes: int | None = None
    history: History | None = None
    path: str | None = None  # the file it was loaded from
    notes: tuple[str, ...] = ()  # what its reader wants the user to know

    def __post_init__(self) -> None:
        checks.check_alignment(self.alignment)
        checks.check_columns(self.buffers, self.ops)
        checks.check_relations(self.buffers, self.ops, self.storage, self.producer)

    def __repr__(self) -> str:
        return f"<Trace {self.name!r}: {len(self.buffers)} buffers, {len(self.ops)} operators>"

    @cached_property
    def storage(self) -> Column:
        """For each buffer, the one that owns its bytes: itself, unless it is a view."""
        parent = self.buffers.view_of
        storage = np.where(parent == NONE, np.arange(len(parent)), parent)
        for _ in range(len(parent).bit_length()):
            if (parent[storage] == NONE).all():
                break
            storage = storage[storage]
        return column(storage)

    @cached_property
    def producer(self) -> Column:
        """For each buffer, the operator that outputs it, or -1."""
        if not self.ops:
            return constant(NONE, len(self.buffers))
        producer = np.full(len(self.buffers), NONE)
        producer[self.ops.outputs.values] = self.ops.outputs.owners()
        return column(producer)

    @cached_property
    def recorded_schedule(self) -> Column:
        return column(np.arange(len(self.ops)))

    @cached_property
    def cost(self) -> int:
        """Nanoseconds for one run of every operator."""
        return int(self.ops.cost.sum())

    @cached_property
    def live_bytes(self) -> int:
        """The peak as recorded, unrounded."""
        return lifetimes.peak(self, self.recorded_schedule, 1, True) + self.external_bytes(1)

    def lower_bound_bytes(self, alignment: int | None = None) -> int:
        """No plan without recomputation is smaller."""
        unit = alignment or self.alignment
        return lifetimes.peak(self, self.recorded_schedule, unit, False) + self.external_bytes(unit)

    def external_bytes(self, alignment: int) -> int:
        sizes = self.buffers.size[self.buffers.external != 0]
        return int((-(-sizes // alignment)).sum()) * alignment

    @cached_property
    def digest(self) -> str:
        """Identifies everything that planning depends on. Saved plans rely on this scheme."""
        b, ops = self.buffers, self.ops
        columns = [b.size, b.start, b.end, b.view_of, b.overwrites, b.offset, b.alignment]
        # The first release read a random operator as one that runs once, and its plans still hold.
        repeats_freely = ops.recomputable * (1 - ops.random)
        columns += [b.external, b.keep, ops.cost, repeats_freely, ops.repeat_skips_updates]
        for lists in (ops.inputs, ops.outputs, ops.updates):
            columns += [lists.offsets, lists.values]
        digest = hashlib.sha256(msgspec.json.encode([b.ids, len(ops)]))
        for values in columns:
            digest.update(np.ascontiguousarray(values, dtype="<i8").data)
        return f"{_DIGEST_SCHEME}:{digest.hexdigest()}"
