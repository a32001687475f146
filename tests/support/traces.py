"""Small traces written out in tests."""

import msgspec

from planner import Trace
from planner.core.records import BufferRecord, OpRecord, tabulate

KiB, MiB, GiB = 2**10, 2**20, 2**30

TINY = {
    "format": "planner-trace",
    "version": 1,
    "name": "tiny",
    "buffers": [
        {"id": "x", "size": 1024, "kind": "input"},
        {"id": "a", "size": 4096},
        {"id": "b", "size": 4096, "overwrites": "a"},
        {"id": "flat", "view_of": "b"},
        {"id": "y", "size": 512, "keep": True},
    ],
    "ops": [
        {"name": "conv", "inputs": ["x"], "outputs": ["a"], "cost": 1500},
        {"name": "relu_", "inputs": ["a"], "outputs": ["b"], "cost": 100},
        {"name": "view", "inputs": ["b"], "outputs": ["flat"], "cost": 2},
        {"name": "linear", "inputs": ["flat"], "outputs": ["y"], "cost": 700},
    ],
}


def trace_of(buffers, ops=(), **fields):
    """From dictionaries in the trace file's form."""
    tables = tabulate(
        msgspec.convert(buffers, list[BufferRecord]), msgspec.convert(ops, list[OpRecord])
    )
    return Trace(*tables, **fields)


def tiny():
    return trace_of(TINY["buffers"], TINY["ops"], name="tiny")


def spans(*rows, **fields):
    """From (size, start, end) rows."""
    buffers = [
        {"id": f"b{i}", "size": size, "start": start, "end": end}
        for i, (size, start, end) in enumerate(rows)
    ]
    return trace_of(buffers, **fields)


def op(name, inputs="", outputs="", cost=1, **fields):
    """An operator whose inputs and outputs are ids separated by spaces."""
    return dict(name=name, inputs=inputs.split(), outputs=outputs.split(), cost=cost, **fields)
