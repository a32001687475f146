"""Small traces and reports for the commands that show them."""

from dataclasses import replace

import planner
from planner.core.columns import column
from planner.core.schedule import Schedule, Transfer
from tests.support.plans import lay_out
from tests.support.traces import MiB, op, trace_of


def layered(layers=8, size=MiB, module="layers.{}.mlp", line="net.py:7", name="layered"):
    """A forward pass that keeps each layer's result for a backward pass."""
    form = {"shape": [512, size // 1024], "dtype": "bfloat16", "kind": "activation"}
    buffers = [{"id": "a0", "size": MiB, "kind": "input"}]
    buffers += [{"id": f"a{n + 1}", "size": size, **form} for n in range(layers)]
    buffers += [{"id": f"g{n}", "size": MiB, "kind": "gradient"} for n in range(layers)]
    places = [
        {"module": module.replace("{}", str(n)), "line": line, "cost": 10} for n in range(layers)
    ]
    ops = [op("layer", f"a{n}", f"a{n + 1}") | places[n] for n in range(layers)]
    ops += [op("back", f"a{n + 1}", f"g{n}") | places[n] for n in reversed(range(layers))]
    return trace_of(buffers, ops, name=name)


def offloading_plan(trace):
    """For `layered`: the first result waits on the host, over a link too slow to hide it."""
    transfers = Transfer("a1", "host", 2, 3), Transfer("a1", "device", 14, 15)
    plan = lay_out(trace, Schedule(column(range(16)), transfers, 10**15 // 30))
    return replace(plan, strategy="joint")


def report_with_offloading():
    [report] = planner.evaluate(trace := layered(), "joint", replay="off").traces
    return replace(report, results=[replace(report["joint"], plan=offloading_plan(trace))])
