"""A view as JSON for the page's scripts. Long columns are compressed, and stored once each."""

import base64
import hashlib
import zlib
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from planner.core.columns import NONE, Column, column
from planner.core.history import Action
from planner.core.text import printable
from planner.core.trace import Trace
from planner.diagnosis.heap_state import Heap
from planner.diagnosis.sources import Origin
from planner.report import series
from planner.report.render.html.view import TraceView
from planner.report.series import Curve, Layout


class Blobs:
    """Each is deflated and in base 64. data.js reads them when they are first needed."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._numbers: dict[bytes, int] = {}

    def _stored(self, data: bytes) -> int:
        key = hashlib.sha256(data).digest()
        if key not in self._numbers:
            self._numbers[key] = len(self.texts)
            self.texts.append(base64.b64encode(zlib.compress(data, 1)).decode())
        return self._numbers[key]

    def numbers(self, values: Column) -> dict[str, Any]:
        """Differences from one value to the next, where they are small, deflate best."""
        steps = np.diff(values, prepend=0)
        if np.abs(values).max(initial=0) < 2**30:
            return {"blob": self._stored(steps.astype("<i4").tobytes()), "type": "steps"}
        return {"blob": self._stored(values.astype("<f8").tobytes()), "type": "floats"}

    def json(self, value: Any) -> dict[str, Any]:
        return {"blob": self._stored(msgspec.json.encode(value)), "type": "json"}


def packed(view: TraceView, blobs: Blobs) -> dict[str, Any]:
    trace, history = view.trace, view.trace.history
    numbers, origin = np.unique(view.sources.origin_of, return_inverse=True)
    forms, form = _forms(trace)
    failures = history.events.of(Action.oom).time.tolist() if history else []
    return {
        "timeName": "operator" if trace.ops else "event" if history else "time",
        "moment": view.moment,
        "budget": view.budget,
        "budgetName": view.budget_name,
        "failures": failures,
        "buffers": {
            "size": blobs.numbers(trace.buffers.size),
            "origin": blobs.numbers(origin),
            "form": blobs.numbers(form),
            "forms": blobs.json(forms),
            "origins": blobs.json([_origin(view.sources.origin(n)) for n in numbers.tolist()]),
            "operators": blobs.json(trace.ops.names),
        },
        "ids": blobs.json(trace.buffers.ids),
        "layouts": [_layout(trace, layout, blobs) for layout in view.layouts],
        "heap": view.heap and _heap(view.heap, blobs),
        "overheads": view.overheads and vars(view.overheads),
    }


def _origin(origin: Origin) -> dict[str, Any]:
    told = {**origin._asdict(), "line": origin.line}
    told["kind"] = None if origin.kind == "unknown" else origin.kind
    return {
        key: printable(value) if isinstance(value, str) else list(map(printable, value))
        for key, value in told.items()
        if value
    }


def _forms(trace: Trace) -> tuple[Sequence[str], Column]:
    """Each buffer's dtype and shape, as an index into a list of texts."""
    buffers, numbers = trace.buffers, {"": 0}
    form = np.zeros(len(buffers), np.int64)
    for row in buffers.shape.keys() | buffers.dtype.keys():
        shape = str(list(buffers.shape[row])) if row in buffers.shape else ""
        text = printable(f"{buffers.dtype.get(row, '')} {shape}".strip())
        form[row] = numbers.setdefault(text, len(numbers))
    return list(numbers), form


def _layout(trace: Trace, layout: Layout, blobs: Blobs) -> dict[str, Any]:
    held, plan = layout.held, layout.plan
    offset = held.offset if plan else _recorded_offsets(trace, held.buffer)
    # The scripts index by time, so each time is given as its rank.
    times, rank = np.unique(np.concatenate([held.start, held.end]), return_inverse=True)
    columns = {
        "times": times if len(times) else np.arange(2),
        "buffer": held.buffer,
        "start": rank[: len(held.start)],
        "end": rank[len(held.start) :],
        "offset": offset,
        "made": layout.made,
        "schedule": plan.schedule if plan else trace.recorded_schedule,
    }
    lines = {"on the host": series.on_host(trace, layout)}
    if plan is None:
        lines["reserved"] = series.reserved(trace)
    return {
        "name": printable(layout.name),
        "peak": plan and plan.peak_bytes,
        "placed": bool((offset != NONE).any()),
        "columns": {name: blobs.numbers(values) for name, values in columns.items()},
        "flights": column(layout.flights).T.tolist(),
        "lines": {name: _curve(curve) for name, curve in lines.items() if curve},
    }


def _curve(curve: Curve) -> dict[str, list[int]]:
    return {"times": curve.times.tolist(), "values": curve.values.tolist()}


def _recorded_offsets(trace: Trace, buffer: Column) -> Column:
    """A snapshot's addresses, less the ranges that no block ever used."""
    if trace.history is None or trace.ops:
        return np.full(len(buffer), NONE)
    address = trace.history.allocations.address[buffer]
    order = np.argsort(address, kind="stable")
    reached = np.maximum.accumulate((address + trace.buffers.size[buffer])[order])
    unused = np.maximum(address[order] - np.append(0, reached)[:-1], 0)
    offset = np.empty_like(address)
    offset[order] = address[order] - np.cumsum(unused)
    return offset


def _heap(heap: Heap, blobs: Blobs) -> dict[str, Any]:
    segments = heap.segments
    columns = {name: getattr(heap, name) for name in Heap._fields if name != "segments"}
    columns |= {"segmentSize": segments.size, "stream": segments.stream}
    return {
        **{name: blobs.numbers(values) for name, values in columns.items()},
        "address": blobs.json([hex(address) for address in segments.address.tolist()]),
    }
