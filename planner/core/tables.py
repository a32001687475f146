"""The two tables of a trace. docs/formats.md gives each column's meaning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from planner.core.columns import NONE, UNSET, Column, Lists, column, constant

KINDS = (
    "unknown",
    "input",
    "parameter",
    "activation",
    "gradient",
    "parameter-gradient",
    "optimizer-state",
    "workspace",
)

# What each column holds where a file leaves the field out.
BUFFER_DEFAULTS = {
    "size": 0,
    "start": UNSET,
    "end": UNSET,
    "view_of": NONE,
    "view_offset": 0,
    "view_size": UNSET,
    "overwrites": NONE,
    "offset": NONE,
    "alignment": 1,
    "kind": 0,
    "external": 0,
    "keep": 0,
    "requires_grad": 0,
    "stream": 0,
    "pool": 0,
}
OP_DEFAULTS = {
    "cost": 0,
    "recomputable": 1,
    "repeat_skips_updates": 0,
    "elementwise": 0,
    "random": 0,
}
OP_LISTS = ("inputs", "outputs", "updates", "saves")

PHASES = ("forward", "backward", "optimizer")
# Fields that are not numbers, and that planning ignores. Each maps the rows that have it to it.
BUFFER_DETAILS = ("shape", "strides", "dtype", "meta")
OP_DETAILS = ("module", "line", "phase", "overload", "arguments", "meta")


def _filled(
    defaults: dict[str, int], details: Sequence[str], given: dict[str, Any], rows: int
) -> dict[str, Any]:
    filled: dict[str, Any] = {name: given.pop(name, None) or {} for name in details}
    filled |= {name: constant(value, rows) for name, value in defaults.items()}
    for name, values in given.items():
        filled[name] = column(values)
        if filled[name].shape != (rows,):
            raise ValueError(f"column {name} has shape {filled[name].shape}, not ({rows},)")
    return filled


@dataclass(frozen=True, eq=False, repr=False)
class Buffers:
    """One row for each buffer. References are row numbers, and flags are 0 or 1."""

    ids: Sequence[str]
    size: Column  # 0 for a view
    start: Column
    end: Column
    view_of: Column
    view_offset: Column
    view_size: Column
    overwrites: Column
    offset: Column
    alignment: Column
    kind: Column  # an index into KINDS
    external: Column
    keep: Column
    requires_grad: Column
    stream: Column
    pool: Column
    shape: Mapping[int, tuple[int, ...]]
    strides: Mapping[int, tuple[int, ...]]  # in elements; left out where they are contiguous
    dtype: Mapping[int, str]
    meta: Mapping[int, Any]

    @classmethod
    def of(cls, ids: Sequence[str], meta: Any = None, **columns: Any) -> "Buffers":
        columns["meta"] = meta
        return cls(ids=tuple(ids), **_filled(BUFFER_DEFAULTS, BUFFER_DETAILS, columns, len(ids)))

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True, eq=False, repr=False)
class Ops:
    """One row for each operator, in recorded order. The lists hold buffer rows."""

    names: Sequence[str]
    inputs: Lists
    outputs: Lists
    updates: Lists
    saves: Lists
    cost: Column
    recomputable: Column
    repeat_skips_updates: Column
    elementwise: Column
    random: Column
    module: Mapping[int, str]
    line: Mapping[int, str]
    phase: Mapping[int, str]
    overload: Mapping[int, str]
    arguments: Mapping[int, dict[str, Any]]
    meta: Mapping[int, Any]

    @classmethod
    def of(cls, names: Sequence[str], meta: Any = None, **columns: Any) -> "Ops":
        columns["meta"] = meta
        empty = Lists.from_lengths(constant(0, len(names)), [])
        lists: dict[str, Any] = {name: columns.pop(name, empty) for name in OP_LISTS}
        if any(len(rows) != len(names) for rows in lists.values()):
            raise ValueError("every operator needs its own list")
        return cls(
            names=tuple(names),
            **lists,
            **_filled(OP_DEFAULTS, OP_DETAILS, columns, len(names)),
        )

    def __len__(self) -> int:
        return len(self.names)
