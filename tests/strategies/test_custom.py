import sys

import pytest

import planner
from planner.strategies import registry
from tests.support import cli
from tests.support.corpus import ROOT
from tests.support.traces import tiny
from tests.support.training import residual_training


def result_of(function, trace=None, budget=None, **how):
    planner.strategy("mine", **how)(function)
    return planner.evaluate(trace or tiny(), ["mine", "naive"], budget).traces[0]


def test_the_example_is_verified_replayed_and_ranked():
    example = f"{ROOT}/docs/examples/longest_first.py:place"
    run = cli.run(
        "compare", ROOT / "traces/alexnet-train.json", "-s", "naive", "-s", example, "--json"
    )
    [report] = run.json["traces"]
    assert (run.status, report["chosen"], report["replay"]["ok"]) == (0, example, True)


@pytest.mark.parametrize(
    "offsets",
    [{"x": 0, "a": 1024, "b": 1024, "y": 5120}, [0, 1024, 1024, 0, 5120], [0, 1024, 5120]],
)
def test_offsets_by_id_by_buffer_or_by_block(offsets):
    report = result_of(lambda trace: offsets)
    assert (report["mine"].status, report["mine"].peak_bytes) == ("ok", 5632)


def test_a_schedule_is_packed_and_told_the_budget():
    trace, told = residual_training(20), []

    def schedule(trace, budget):
        told.append(budget)
        return planner.solve(trace, "dtr", budget).schedule.tolist()

    report = result_of(schedule, trace, "60%", returns="schedule")
    assert told == [report.budget_bytes]
    assert (report.chosen, report["mine"].role) == ("mine", "recompute")


@pytest.mark.parametrize(
    ("function", "returns", "reason"),
    [
        (
            lambda trace: 1 / 0,
            "offsets",
            "raised ZeroDivisionError: division by zero at test_custom",
        ),
        (lambda trace: sys.exit(3), "offsets", "raised SystemExit"),
        (lambda trace: ([][0] for _ in "x"), "offsets", "raised IndexError"),
        (lambda: [], "offsets", "raised TypeError"),
        (lambda trace: None, "offsets", "returned None, not offsets or a schedule"),
        (lambda trace: [0.5, 1, 2], "offsets", "not offsets or a schedule"),
        (lambda trace: [-1, 0, 0], "offsets", "negative or too large"),
        (lambda trace: [0, 0, 0], "offsets", "'a' overlaps 'x'"),
        (lambda trace: {"x": 0}, "offsets", "no offset for 'a'"),
        (lambda trace: trace.buffers.size.fill(0), "offsets", "read-only"),
        (lambda trace: [1, 0, 2, 3], "schedule", "recorded order"),
        (lambda trace: [0, 1, 2, 3, 9], "schedule", "recorded order"),
        (lambda trace: planner.solve(residual_training(1)), "offsets", "another trace"),
    ],
)
def test_a_wrong_or_crashing_one_is_invalid_and_never_chosen(function, returns, reason):
    report = result_of(function, returns=returns)
    assert (report["mine"].status, report.chosen, report.ok) == ("invalid", "naive", False)
    assert reason in report["mine"].reason


def test_a_plan_of_a_looser_alignment_does_not_win():
    planner.strategy("mine")(lambda trace: planner.solve(trace))
    [report] = planner.evaluate(tiny(), ["mine", "pack"], alignment=4096).traces
    assert (report["mine"].status, report.chosen) == ("invalid", "pack")


def test_a_function_cannot_change_the_trace_for_others():
    def vandal(trace):
        object.__setattr__(trace.buffers, "size", trace.buffers.size.clip(max=1))
        return [0, 1, 2]

    report = result_of(vandal)
    assert (report["mine"].status, report.lower_bound_bytes) == ("invalid", 5632)


def test_a_function_may_write_in_the_blocks_that_it_is_given():
    def scribbler(trace, blocks):
        blocks.start[:] = blocks.end[:] = 0
        blocks.offset[:] = [0, 1024, 5120]
        return blocks.offset

    report = result_of(scribbler)
    assert (report["mine"].status, report["mine"].peak_bytes) == ("ok", 5632)


def test_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "their_package.py").write_text("def apart(trace): return [0, 10**4, 10**5]")
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[planner.strategies]\napart = their_package:apart\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert planner.solve(tiny(), "apart").peak_bytes == 10**5 + 512
    assert "apart" in registry.strategies()


def test_a_file_that_prints_does_not_spoil_the_report(tmp_path):
    (tmp_path / "s.py").write_text("print(1)\ndef run(trace):\n print(2)\n return [0, 1, 2, 3]")
    planner.save(tiny(), tmp_path / "t.json")
    run = cli.run("compare", tmp_path / "t.json", "-s", f"{tmp_path}/s.py:run", "--json")
    assert run.json["traces"][0]["results"][0]["status"] == "ok"
    assert "did you mean 'run'?" in cli.run("compare", "t", "-s", f"{tmp_path}/s.py:rnu").stderr


def test_a_function_needs_no_registering():
    def apart(trace):
        return [0, 10**4, 10**5]

    assert planner.solve(tiny(), apart).strategy == "apart"
    assert planner.evaluate(tiny(), [apart, "naive"]).traces[0]["apart"].status == "ok"


def test_our_names_cannot_be_taken():
    with pytest.raises(planner.InputError, match="'pack' is taken"):
        planner.strategy("pack")
