"""When a plan that leaves the recorded order is chosen, and what the report says of it."""

import csv
from dataclasses import replace

import pytest
from matplotlib.figure import Figure

import planner
from planner.report import figures, series, sweeping
from planner.strategies import registry
from planner.strategies.strategy import Planned
from tests.support import cli
from tests.support.corpus import ROOT
from tests.support.reports import layered, offloading_plan
from tests.support.traces import MiB, op, spans, trace_of


def in_a_poor_order():
    """Both large results are made before either is used, and only one can be made again."""
    buffers = [{"id": name, "size": MiB} for name in "ab"]
    buffers += [{"id": name, "size": 512, "keep": True} for name in "xy"]
    once = {"recomputable": False, "cost": 10}
    ops = [op("make", "", "a") | once, op("make", "", "b") | {"cost": 10}]
    return trace_of(buffers, [*ops, op("use", "a", "x"), op("use", "b", "y")])


def test_joint_is_shown_by_default_but_chosen_only_on_request():
    [report] = planner.evaluate(in_a_poor_order(), budget="75%").traces
    assert (report["joint"].status, report.chosen, report.ok) == ("ok", None, False)
    assert report.notes[0].startswith("joint would fit, with 0.0% overhead")
    [report] = planner.evaluate(in_a_poor_order()).traces
    assert (report.chosen, report.plan.version) == ("pack", 1)
    assert report.notes[0].startswith("joint would save 1023.50 KiB")
    for asked in {"strategies": ["remat", "joint"]}, {"link": "25GB/s"}:
        [report] = planner.evaluate(in_a_poor_order(), budget="75%", **asked).traces
        assert (report.chosen, report.plan.version, report.notes) == ("joint", 2, [])
        assert report.replay.ok


@pytest.fixture
def offloads(monkeypatch):
    """`joint` gives a plan with known transfers, and remembers what it was asked."""
    requests = []

    def run(request, options):
        requests.append(request)
        return Planned(offloading_plan(request.trace))

    known = registry._built_in()
    monkeypatch.setitem(known, "joint", replace(known["joint"], run=run))
    return requests


def test_stalls_count_as_overhead(offloads, tmp_path):
    planner.save(trace := layered(), path := tmp_path / "t.json")
    arguments = ["compare", path, "-s", "joint", "--link", "12GB/s", "--host-budget", "1GiB"]
    [result] = cli.run(*arguments, "--json").json["traces"][0]["results"]
    stall = planner.verify(trace, offloading_plan(trace)).stall_cost
    assert (offloads[0].link, offloads[0].host_budget) == (12 * 10**9, 2**30)
    assert (result["stall_cost"], result["host_bytes"], result["recompute_cost"]) == (stall, MiB, 0)
    assert result["overhead"] == stall / trace.cost > 0
    assert "1.00 MiB on the host" in cli.run(*arguments).stdout
    [row] = csv.DictReader(cli.run(*arguments, "--format", "csv").stdout.splitlines())
    assert float(row["overhead"]) == result["overhead"]
    curves = planner.sweep(trace, budgets="1GiB", link="1GB/s")
    assert (curves.curve("joint"), curves.points[0].chosen) == (
        [(2**30, result["overhead"])],
        "checkpoint",
    )


def test_the_sweep_behind_a_chart_keeps_the_options(offloads, tmp_path):
    planner.save(layered(), path := tmp_path / "t.json")
    options = ["--time-limit", "7", "--separate-streams", "--link", "1GB/s", "--align", "64"]
    assert cli.run("compare", path, "-s", "joint", *options, "--html", tmp_path / "p").status == 0
    assert len({request.budget for request in offloads}) == 1 + sweeping._CHART_STEPS
    kept = {(r.time_limit, r.separate_streams, r.link, r.alignment) for r in offloads}
    assert kept == {(7, True, 10**9, 64)}


def test_the_figures_mark_transfers():
    trace, (arena, memory) = layered(), Figure().subplots(2)
    figures.plot_arena(arena, trace, offloading_plan(trace))
    figures.plot_memory(memory, trace, offloading_plan(trace))
    starts = {line.get_label(): line.get_xdata().tolist() for line in arena.lines}
    assert starts == {"copy to the host": [2], "copy to the device": [14]}
    assert "recomputed" not in arena.get_legend_handles_labels()[1]
    assert memory.lines[0].get_ydata().max() == MiB


def test_a_split_counts_against_the_trace_as_recorded():
    before = {"before_split": {"live_bytes": 40 * MiB, "cost": 128}}
    [report] = planner.evaluate(replace(layered(), source=before), "pack", "50%").traces
    assert (report.budget_bytes, report.unsplit_cost, report.cost) == (20 * MiB, 128, 160)
    assert (report["pack"].overhead, report["pack"].recompute_overhead) == (0.25, 0)


def test_several_traces_end_with_a_summary():
    tape = {"recorder": "planner.Tape", "costs": "measured"}
    sources = {
        "old": tape,
        "new": tape | {"timing": "kernels"},
        "fake": tape | {"costs": "estimated", "cost_model": "h100"},
    }
    traces = [
        replace(
            layered(name=name), source=source, device="cuda:0", recorded_reserved_bytes=20 * MiB
        )
        for name, source in sources.items()
    ]
    report = planner.evaluate([*traces, spans((8, 0, 1))], ["pack", "dtr"], replay="host")
    assert [t.costs for t in report.traces] == [
        "measured-with-launch",
        "measured",
        "estimated",
        None,
    ]
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert {"Costs include launch time in old.", "Costs are estimated for H100 in fake."} < set(
        lines
    )
    dtr = report.traces[0]["dtr"]
    best = f"dtr {dtr.peak_bytes / MiB:.2f} MiB +{dtr.overhead:.1%}"
    assert lines[-4] == f"old 20.0 MiB pack 10.0 MiB 50.0% {best} passed"
    assert lines[-1].endswith(" 8 B pack 8 B 0.0% - passed")
    assert "Summary" not in str(planner.evaluate(traces[0], "pack"))


def test_the_summary_compares_with_the_modelled_allocator_and_says_so():
    """Eight results of 3 MiB and a gradient take two of PyTorch's segments of 20 MiB."""
    on_gpu = replace(layered(size=3 * MiB, name="gpu"), device="cuda:0")
    by_cupy = replace(on_gpu, name="cupy", source={"recorder": "cupy-hook"})
    report = planner.evaluate(
        [on_gpu, by_cupy, layered(name="cpu")], ["pack", "torch"], replay="off"
    )
    modelled = [trace["modelled_reserved_bytes"] for trace in report.to_dict()["traces"]]
    assert modelled == [42 * MiB, None, None]
    assert report.traces[0]["torch"].peak_bytes == 42 * MiB
    text = " ".join(str(report).split())
    assert "With ~ it is modelled" in text
    assert (
        "gpu ~42.0 MiB pack 26.0 MiB 38.1%" in text and "cupy 26.0 MiB pack 26.0 MiB 0.0%" in text
    )


def test_the_figures_count_sources_on_the_host_throughout():
    fixtures = ROOT / "tests/fixtures"
    trace, plan = (
        planner.load(fixtures / "version2.trace.json"),
        planner.load_plan(fixtures / "version3.plan.json"),
    )
    layout = series.layout_of(trace, plan)
    values = series.on_host(trace, layout).values
    assert (values[0], values[-1], values.max()) == (64, 64, planner.verify(trace, plan).host_bytes)
    of_weight = layout.held.buffer == trace.buffers.ids.index("w")
    assert layout.made[of_weight].tolist() == [series.Made.fetched] * 2
    assert layout.held.start[layout.flights.copy[-3:]].tolist() == [0, 8, 8]
    figures.plot_arena(arena := Figure().subplots(), trace, plan)
    assert "recomputed" not in arena.get_legend_handles_labels()[1]
