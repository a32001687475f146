import pytest
from matplotlib.figure import Figure

import planner
from planner.report import figures
from planner.report.sweeping import sweep
from tests.support import cli, corpus
from tests.support.problems import deep_step
from tests.support.traces import TINY, tiny, trace_of
from tests.support.training import residual_training


@pytest.fixture
def ax():
    return Figure().add_subplot()


def legend(ax):
    return [text.get_text().strip() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize(
    ("form", "magic"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")]
)
def test_the_command_writes_each_figure_whatever_the_name(tmp_path, form, magic):
    ops = [{**op, "name": r"$\notmath$ 层"} for op in TINY["ops"]]
    planner.save(trace_of(TINY["buffers"], ops, name=r"$\frac$"), tmp_path / "t.json")
    arguments = ["-s", "pack", "-s", "dtr", "--plot", tmp_path / "out", "--plot-format", form]
    run = cli.run("compare", tmp_path / "t.json", *arguments)
    assert (run.status, run.stderr) == (0, "")
    written = {path.stem.rpartition("-")[2]: path.read_bytes() for path in tmp_path.glob("out/*")}
    assert written.keys() == {"strategies", "memory", "arena", "graph", "overhead"}
    assert all(data.startswith(magic) for data in written.values())


def test_an_empty_trace_draws(tmp_path):
    planner.save(trace_of([]), tmp_path / "t.json")
    assert cli.run("compare", tmp_path / "t.json", "--plot", tmp_path).status == 0
    assert len(list(tmp_path.glob("*.png"))) == 3


def test_bars_are_the_peaks_in_binary_units(ax):
    [report] = planner.evaluate(residual_training(10), ["first-fit", "pack"]).traces
    figures.plot_strategies(ax, report)
    assert [bar.get_width() for bar in ax.patches] == [r.peak_bytes for r in report.results]
    assert ax.get_xlabel() == "peak memory (KiB)"
    assert ax.xaxis.get_major_formatter()(2048) == "2"


def test_the_map_marks_exactly_the_recomputed_copies(ax):
    trace = residual_training(20)
    plan = planner.solve(trace, "dtr", "60%")
    figures.plot_arena(ax, trace, plan)
    everything, marked = (len(shapes.get_paths()) for shapes in ax.collections)
    assert (everything, marked) == (len(plan.buffer), len(plan.schedule) - len(trace.ops))


@pytest.mark.parametrize("trace", [tiny(), deep_step(20_000)], ids=["whole", "thinned"])
def test_the_stack_reaches_the_live_peak(ax, trace):
    figures.plot_memory(ax, trace, budget=1)
    assert ax.collections[-1].get_paths()[0].vertices[:, 1].max() == trace.live_bytes
    assert "budget" in legend(ax)


@pytest.mark.parametrize("name", corpus.files("snapshots")[:3])
def test_reserved_against_live(ax, name):
    trace = corpus.load(name)
    figures.plot_reserved(ax, trace)
    heights = [area.get_paths()[0].vertices[:, 1].max() for area in ax.collections]
    assert heights == [trace.recorded_reserved_bytes, trace.live_bytes]


def test_overhead_has_a_curve_for_each_strategy_and_the_bound(ax):
    figures.plot_overhead(ax, sweep(residual_training(10), ["dtr"], ["90%", "70%"], bound=True))
    assert legend(ax) == ["dtr", "lower bound"]
    curve, bound = (line.get_ydata() for line in ax.lines)
    assert all(cost >= least > 0 for cost, least in zip(curve, bound, strict=True))


def test_operators_that_share_a_block_share_a_colour(ax):
    figures.plot_graph(ax, tiny(), planner.solve(tiny()))
    conv, relu, _, linear = (text.get_bbox_patch().get_facecolor() for text in ax.texts[:4])
    assert conv == relu != linear


def test_explain_draws_the_heap(tmp_path):
    path = corpus.ROOT / "traces/snapshots/out-of-memory.pickle.gz"
    assert cli.run("explain", path, "--plot", tmp_path, "--plot-format", "svg").status == 0
    written = {path.stem.rpartition("-")[2]: path.read_text() for path in tmp_path.iterdir()}
    assert written.keys() == {"memory", "heap", "reserved"}
    assert "pins a mostly free segment" in written["heap"]
