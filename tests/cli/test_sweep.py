import csv
import io

import pytest

import planner
from planner.report.sweeping import sweep
from tests.support.cli import run
from tests.support.traces import spans
from tests.support.training import residual_training

QUICK = "remat:effort=0.02"


@pytest.fixture
def path(tmp_path):
    planner.save(residual_training(30), tmp_path / "step.json")
    return tmp_path / "step.json"


@pytest.mark.parametrize("budget_on", ["arena", "live"])
def test_remats_curve_never_rises_as_the_budget_grows(budget_on):
    # So little effort that neighbouring budgets, planned alone, would cross.
    trace, strategy = residual_training(60), "remat:effort=0.001"
    budgets = [trace.live_bytes // 4 - 100 * step for step in range(30)]
    curves = sweep(trace, strategy, budgets, budget_on=budget_on)
    sizes, overheads = zip(*curves.curve(strategy), strict=True)
    assert list(sizes) == budgets
    assert list(overheads) == sorted(overheads)
    for point in curves.points:
        figures = planner.verify(trace, point.plan)
        assert figures.recompute_cost == point[strategy].recompute_cost
        counted = figures.live_bytes if budget_on == "live" else figures.peak_bytes
        assert counted <= point.budget_bytes


def test_json_has_a_point_for_each_step(path):
    document = run("sweep", path, "-s", QUICK, "-s", "dtr", "--steps", 4, "--bound", "--json").json
    budgets = [point["budget_bytes"] for point in document["points"]]
    assert len(budgets) == 4
    assert budgets[0] == document["lower_bound_bytes"] > 3 * budgets[-1]
    for point in document["points"][1:3]:
        ours, theirs = point["results"]
        assert 0 < point["bound_cost"] <= ours["recompute_cost"] <= theirs["recompute_cost"]


def test_csv_has_a_row_for_each_budget_and_strategy(path):
    arguments = ["--budget", "60%", "--budget", "1MiB", "--format", "csv", "--jobs", 1]
    rows = list(csv.DictReader(io.StringIO(run("sweep", path, *arguments).stdout)))
    assert [row["strategy"] for row in rows] == ["checkpoint", "dtr", "dtr-online", "remat"] * 2
    assert {(row["budget_bytes"], row["recompute_cost"]) for row in rows[:4]} == {("1048576", "0")}
    assert all(float(row["recompute_overhead"]) > 0 for row in rows[4:])


def test_the_table_says_why_a_budget_was_missed(path):
    done = run("sweep", path, "-s", QUICK, "--budget", "150%", "--budget", "1%", "--bound")
    rows = [line.split()[2:] for line in done.stdout.splitlines()[4:6]]
    assert (done.status, rows) == (0, [["150%", "0.0%", "0.0%"], ["1%", "-", "-"]])
    assert "proved impossible" in " ".join(done.stdout.split())


def test_the_status_is_1_when_no_budget_is_met(path):
    assert run("sweep", path, "-s", "checkpoint", "--budget", "1%").status == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-s", "remt"], "did you mean 'remat'?"),
        (["--budget", "half"], "'half' is not a size"),
        (["--steps", "1"], "--steps"),
    ],
)
def test_a_slip_is_named(path, arguments, message):
    done = run("sweep", path, *arguments)
    assert done.status == 2
    assert message in done.stderr


def test_a_trace_without_operators_is_refused():
    with pytest.raises(planner.InputError, match="has no operators"):
        sweep(spans((1, 0, 1)))
