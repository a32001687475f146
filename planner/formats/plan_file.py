"""The plan format, and plans as minimalloc's CSV."""

import csv
import io
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from planner.core.columns import NONE, column
from planner.core.errors import InputError
from planner.core.plan import Plan
from planner.core.schedule import Transfer
from planner.core.text import csv_cell
from planner.core.trace import Trace
from planner.formats import typed_json
from planner.formats.files import InputFile, StrPath, naming_file

FORMAT, VERSION = "planner-plan", 3
_CSV_COLUMNS = ("id", "lower", "upper", "size", "offset")

Integer = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]


class PlacementRecord(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    buffer: str
    start: Integer
    end: Integer
    offset: Integer
    meta: Any = None


class TransferRecord(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    buffer: str
    to: Literal["host", "device"]
    start: Integer
    end: Integer
    meta: Any = None


class PlanDocument(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format: str
    version: int
    trace: str | None = None
    strategy: str = ""
    device: str | None = None
    peak_bytes: Annotated[int, msgspec.Meta(ge=0, le=2**62)]
    alignment: Annotated[int, msgspec.Meta(ge=1, le=2**30)]
    meta: Any = None
    schedule: list[Integer]
    placements: list[PlacementRecord]
    link_bytes_per_second: Annotated[int, msgspec.Meta(ge=1, le=2**62)] | None = None
    on_host: list[str] = []
    transfers: list[TransferRecord] = []


def load_plan(path: StrPath) -> Plan:
    """Read a saved plan. `verify` says whether it is valid."""
    with naming_file(path):
        data = InputFile(path).utf8()
        if data.startswith(",".join(_CSV_COLUMNS).encode()):
            raise InputError("a CSV plan has no schedule, so it cannot be read back; use JSON")
        document = typed_json.decode(data, PlanDocument, FORMAT, VERSION)
        if document.transfers and document.link_bytes_per_second is None:
            raise InputError('top level: "transfers" needs "link_bytes_per_second"')
    rows, transfers = document.placements, document.transfers
    return Plan(
        trace=document.trace,
        strategy=document.strategy,
        peak_bytes=document.peak_bytes,
        alignment=document.alignment,
        schedule=column(document.schedule),
        ids=[row.buffer for row in rows],
        buffer=np.arange(len(rows)),
        start=column([row.start for row in rows]),
        end=column([row.end for row in rows]),
        offset=column([row.offset for row in rows]),
        version=document.version,
        transfers=tuple(Transfer(row.buffer, row.to, row.start, row.end) for row in transfers),
        link_bytes_per_second=document.link_bytes_per_second,
        on_host=tuple(document.on_host),
        device=document.device,
        meta=document.meta,
        placement_meta={i: row.meta for i, row in enumerate(rows) if row.meta is not None},
        transfer_meta={i: row.meta for i, row in enumerate(transfers) if row.meta is not None},
    )


def encode(plan: Plan) -> bytes:
    placements = [PlacementRecord(*row) for row in plan.rows()]
    for row, meta in plan.placement_meta.items():
        placements[row].meta = meta
    transfers = [
        TransferRecord(*row, plan.transfer_meta.get(i)) for i, row in enumerate(plan.transfers)
    ]
    document = PlanDocument(
        format=FORMAT,
        version=min(plan.version, plan.unplaced.version),
        trace=plan.trace,
        strategy=plan.strategy,
        device=plan.device,
        peak_bytes=plan.peak_bytes,
        alignment=plan.alignment,
        meta=plan.meta,
        schedule=plan.schedule.tolist(),
        placements=placements,
        link_bytes_per_second=plan.link_bytes_per_second if transfers else None,
        on_host=list(plan.on_host),
        transfers=transfers,
    )
    return typed_json.encode(document, tables=("placements", "transfers"))


def encode_csv(trace: Trace, plan: Plan) -> bytes:
    """One row for each placement, as minimalloc writes a solution.

    A recomputed copy is named `id@step`. A buffer that is written over in place ends a step early,
    because the format has no way to let two rows share bytes.
    """
    plan.require_recorded_order("a CSV file, which has no schedule,")
    plan = plan.bound_to(trace)
    buffers = trace.buffers
    rows = list(zip(plan.buffer.tolist(), plan.rows(), strict=True))
    taken_over = {
        (int(trace.storage[buffers.overwrites[row]]), start + 1, offset)
        for row, (_, start, _, offset) in rows
        if buffers.overwrites[row] != NONE
    }
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(_CSV_COLUMNS)
    sizes, seen = buffers.size.tolist(), set()
    for row, (name, start, end, offset) in rows:
        upper = end - ((row, end, offset) in taken_over)
        label = csv_cell(f"{name}@{start}" if row in seen else name)
        writer.writerow([label, start, upper, sizes[row], offset])
        seen.add(row)
    return stream.getvalue().encode()
