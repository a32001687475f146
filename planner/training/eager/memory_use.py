"""A step's memory by kind, before and after planning."""

from collections.abc import Mapping
from dataclasses import dataclass

from planner.core.tables import KINDS
from planner.core.units import format_bytes

GAPS = "arena-gaps"


@dataclass(frozen=True, repr=False)
class MemoryUse:
    """Bytes at the peak. `after` has the arena at its fullest, and all else at its own peak."""

    before: Mapping[str, int]
    after: Mapping[str, int]
    arena_bytes: int
    recomputed_ops: int

    @property
    def before_bytes(self) -> int:
        return sum(self.before.values())

    @property
    def after_bytes(self) -> int:
        return sum(self.after.values())

    def __repr__(self) -> str:
        rows = [
            (kind, self.before.get(kind, 0), self.after.get(kind, 0))
            for kind in (*KINDS, GAPS)
            if kind in self.before or kind in self.after
        ]
        rows.append(("total", self.before_bytes, self.after_bytes))
        lines = [f"{'kind':<20}{'before':>12}{'after':>12}"]
        lines += [f"{kind:<20}{format_bytes(a):>12}{format_bytes(b):>12}" for kind, a, b in rows]
        arena = format_bytes(self.arena_bytes)
        return "\n".join([*lines, f"arena {arena}, {self.recomputed_ops} operators recomputed"])
