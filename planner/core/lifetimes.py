"""From a schedule to the blocks that a packer places, and from their offsets to a plan."""

from dataclasses import dataclass, replace

import numpy as np

from planner._native import lifetimes
from planner.core.columns import NONE, Column, constant
from planner.core.plan import Plan
from planner.core.schedule import Schedule, ScheduleLike
from planner.core.trace import Trace


@dataclass(frozen=True, eq=False)
class Blocks:
    """A packing problem. An in-place chain of buffers is one block."""

    start: Column
    end: Column
    size: Column  # rounded up to the alignment
    offset: Column  # fixed, or -1
    alignment: Column  # 1, unless the block needs more than rounded sizes give it

    def __len__(self) -> int:
        return len(self.size)

    @property
    def constrained(self) -> bool:
        return bool((self.offset != NONE).any() or (self.alignment != 1).any())

    def top(self, offsets: Column) -> int:
        return int((offsets + self.size).max(initial=0))

    def select(self, rows: Column) -> "Blocks":
        return Blocks(*(values[rows] for values in vars(self).values()))


class Lifetimes:
    """The copies that a schedule makes of each buffer, each freed after its last read.

    With `as_recorded`, they are freed when the recorded program freed them instead.
    """

    def __init__(
        self,
        trace: Trace,
        alignment: int,
        schedule: ScheduleLike | None = None,
        as_recorded: bool = False,
    ) -> None:
        self.trace, self.alignment = trace, alignment
        self._whole = Schedule.of(trace.recorded_schedule if schedule is None else schedule)
        self.schedule = self._whole.steps
        copies, blocks = lifetimes.copies_and_blocks(
            trace, self.schedule, alignment, as_recorded, *self._whole.tables(trace.buffers.ids)
        )
        self.buffer, self.start, self.end, self.block = copies
        self.blocks = self._without_repeated_columns(Blocks(*blocks))

    def _without_repeated_columns(self, blocks: Blocks) -> Blocks:
        """They would be held while the packer runs, which is when a process peaks."""
        rows = len(blocks)
        if rows == len(self.buffer):  # nothing is written in place, so each copy is a block
            blocks = replace(blocks, start=self.start, end=self.end)
        if not blocks.constrained:
            blocks = replace(blocks, offset=constant(NONE, rows), alignment=constant(1, rows))
        return blocks

    def per_block(self, per_buffer: Column) -> Column:
        """For each block, the highest value among its buffers."""
        highest = np.full(len(self.blocks), np.iinfo(np.int64).min)
        np.maximum.at(highest, self.block, per_buffer[self.buffer])
        return highest

    def plan(self, block_offsets: Column) -> Plan:
        return self.plan_copies(block_offsets[self.block])

    def plan_copies(self, offsets: Column) -> Plan:
        arena = int((offsets + self.blocks.size[self.block]).max(initial=0))
        transfers = self._whole.transfers
        return Plan(
            trace=self.trace.digest,
            peak_bytes=arena + self.trace.external_bytes(self.alignment),
            alignment=self.alignment,
            schedule=self.schedule,
            ids=self.trace.buffers.ids,
            buffer=self.buffer,
            start=self.start,
            end=self.end,
            offset=offsets,
            version=self._whole.version,
            transfers=transfers,
            link_bytes_per_second=self._whole.link_bytes_per_second if transfers else None,
            on_host=tuple(self._whole.on_host),
            device=self.trace.device,
        )
