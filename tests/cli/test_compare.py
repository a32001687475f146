import csv
import json
import re
from pathlib import Path

import pytest

import planner
from tests.support import cli, corpus
from tests.support.traces import TINY, spans, tiny, trace_of
from tests.support.training import residual_training

HOSTILE_NAME = "=../[bold]x|<b>$y$\x1b[2J"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    planner.save(tiny(), "tiny.json")
    planner.save(residual_training(20), "train.json")


def test_the_report_has_every_promised_field():
    run = cli.run("compare", "tiny.json", "-s", "pack", "--json", "--replay", "host")
    [report] = run.json["traces"]
    [result] = report["results"]
    promised = {"path": "tiny.json", "name": "tiny", "device": None, "buffers": 5, "ops": 4}
    promised |= {"cost": 2302, "live_bytes": 5632, "lower_bound_bytes": 5632, "chosen": "pack"}
    promised |= {"recorded_reserved_bytes": None, "budget_bytes": None}
    assert promised.items() <= report.items()
    assert {"backend": "host", "ok": True}.items() <= report["replay"].items()
    promised = {"strategy": "pack", "status": "ok", "peak_bytes": 5632, "live_bytes": 5632}
    promised |= {"recompute_cost": 0, "recompute_overhead": 0.0, "recomputed_ops": 0}
    assert promised.items() <= result.items()
    assert (run.status, run.stderr, result["reason"]) == (0, "", None)


def test_the_table_fits_80_columns(monkeypatch):
    monkeypatch.setattr("planner.cli.console.out._width", 80)
    run = cli.run("compare", "train.json")
    assert max(map(len, run.stdout.splitlines())) <= 80
    assert re.search(r"dtr +[\d.]+ KiB +0\.\d{3} +[\d.]+% +[\d.]+ m?s +aimed at", run.stdout)
    assert re.search(r"Chosen: pack, [\d.]+ KiB; replay passed on the", run.stdout)


def test_with_a_budget_the_cheapest_that_fits_is_chosen():
    [report] = cli.run("compare", "train.json", "--budget", "60%", "--json").json["traces"]
    fitting = {r["strategy"]: r for r in report["results"] if r["status"] == "ok"}
    assert "pack" not in fitting
    assert fitting[report["chosen"]]["peak_bytes"] <= report["budget_bytes"]
    assert fitting[report["chosen"]]["recompute_cost"] == min(
        result["recompute_cost"] for result in fitting.values()
    )


def test_nothing_fits():
    run = cli.run("compare", "tiny.json", "--budget", "1KiB", "--save-plan", "plan.json")
    assert run.status == 1
    assert "proved impossible" in run.stdout
    assert "Nothing fits the budget" in run.stdout
    assert not Path("plan.json").exists()


def test_fixed_offsets_that_clash_leave_no_plan():
    Path("clash.csv").write_text("id,lower,upper,size,offset\na,0,2,8,0\nb,1,3,8,4\n")
    run = cli.run("compare", "clash.csv")
    assert (run.status, "No plan to choose" in run.stdout) == (1, True)


def test_a_csv_plan_cannot_be_replayed():
    cli.run("compare", "tiny.json", "-s", "pack", "--save-plan", "plan.csv")
    assert "a CSV plan has no schedule" in cli.run("replay", "tiny.json", "plan.csv").stderr


def test_one_bad_file_does_not_stop_the_others():
    Path("cut.json").write_text(json.dumps(TINY)[:50])
    run = cli.run("compare", "cut.json", "gone.json", "tiny.json", "--json")
    assert (run.status, [trace["name"] for trace in run.json["traces"]]) == (2, ["tiny"])
    assert run.stderr.splitlines() == [
        "error: cut.json: line 1: the JSON is cut off",
        "error: gone.json: no such file or directory",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--budget lots", "'lots' is not a size"),
        ("--align 0", "alignment must be from 1"),
        ("--time-limit -1", "positive number of seconds"),
        ("-s pakc", "did you mean 'pack'?"),
        ("--pass inplace", "did you mean 'in-place'?"),
        ("--bugdet 1", "--budget-on"),
        ("-s pack --save-plan tiny.json", "would overwrite an input"),
        ("-s pack --save-plan tiny.json/plan.json", "tiny.json is a file, not a folder"),
        ("--baseline tiny.json", "not a report"),
        ("--baseline tiny.json --tolerance 2", "write it like 2%"),
    ],
)
def test_bad_usage(arguments, message):
    run = cli.run("compare", "tiny.json", *arguments.split())
    assert run.status == 2
    assert run.stderr.count(message) == 1


@pytest.mark.parametrize("argument", [".", "t*.json"])
def test_folders_and_wildcards(argument):
    traces = cli.run("compare", argument, "-s", "naive", "--json").json["traces"]
    assert [Path(trace["path"]).name for trace in traces] == ["tiny.json", "train.json"]


def test_saved_plans_replay_and_a_damaged_one_does_not():
    assert cli.run("compare", "tiny.json", "train.json", "--save-plan", "plans").status == 0
    assert cli.run("convert", "tiny.json", "again.json.gz").status == 0
    run = cli.run("replay", "again.json.gz", "plans/tiny.plan.json")
    assert (run.status, "verified; replay passed" in run.stdout) == (0, True)
    run = cli.run("replay", "train.json", "plans/tiny.plan.json")
    assert (run.status, "another trace" in run.stderr) == (2, True)

    plan = json.loads(Path("plans/tiny.plan.json").read_text())
    plan["placements"][3]["offset"] = plan["placements"][2]["offset"]
    Path("bad.json").write_text(json.dumps(plan))
    for flags, message in [([], "overlaps"), (["--no-verify"], "holds the wrong bytes")]:
        run = cli.run("replay", "tiny.json", "bad.json", *flags)
        assert (run.status, message in run.stderr) == (1, True)


def test_a_plan_after_passes_is_saved_with_its_trace():
    plain = [{k: v for k, v in buffer.items() if k != "overwrites"} for buffer in TINY["buffers"]]
    planner.save(trace_of(plain, [{**op, "elementwise": True} for op in TINY["ops"]]), "plain.json")
    cli.run("compare", "plain.json", "--pass", "in-place", "--save-plan", "p.json")
    assert planner.load_plan("p.json").peak_bytes == 5632
    assert cli.run("replay", "p.trace.json", "p.json").status == 0
    assert cli.run("replay", "plain.json", "p.json").status == 2


def test_several_streams_get_a_note():
    buffers = [{"id": str(i), "size": 8, "start": i, "end": i + 1, "stream": i} for i in (0, 1)]
    planner.save(trace_of(buffers), "streams.json")
    assert "on 2 streams" in cli.run("compare", "streams.json").stderr
    run = cli.run("compare", "streams.json", "--separate-streams", "-s", "pack", "--json")
    assert (run.stderr, run.json["traces"][0]["results"][0]["peak_bytes"]) == ("", 16)


def test_a_baseline_guards_against_growth():
    planner.save(spans((1000, 0, 1)), "model.json")
    Path("report.json").write_text(cli.run("compare", "model.json", "--json").stdout)
    guard = ["compare", "model.json", "--baseline", "report.json"]
    assert cli.run(*guard).status == 0
    planner.save(spans((1020, 0, 1)), "model.json")
    assert cli.run(*guard, "--tolerance", "2%").status == 0
    run = cli.run(*guard, "--tolerance", "1%")
    assert run.status == 1
    assert "the peak of pack grew by 20 B (+2.0%), from 1000 B to 1020 B" in run.stderr
    assert cli.run("compare", "tiny.json", "--baseline", "report.json").status == 2


def test_a_name_stays_text_everywhere():
    planner.save(trace_of(TINY["buffers"], TINY["ops"], name=HOSTILE_NAME), "odd.json")
    shown = HOSTILE_NAME.replace("\x1b", r"\x1b")
    arguments = ["compare", "odd.json", "-s", "pack"]
    assert cli.run(*arguments, "--save-plan", "plans/").stdout.startswith(shown + "\n")
    assert [path.name for path in Path("plans").iterdir()] == ["_.._bold_x_b_y_2J.plan.json"]
    [row] = csv.DictReader(cli.run(*arguments, "--format", "csv").stdout.splitlines())
    assert (row["name"], row["peak_bytes"]) == (f"'{shown}", "5632")
    assert r"\[bold\]x\|\<b\>\$y\$" in cli.run(*arguments, "--format", "markdown").stdout
    assert "&lt;b&gt;" in planner.evaluate("odd.json", "pack")._repr_html_()


def test_strategies_lists_options():
    assert "recomp_time_factor=1" in cli.run("strategies").stdout


@pytest.mark.parametrize("name", corpus.files("snapshots") + corpus.files("lifetimes"))
def test_other_peoples_files(name):
    run = cli.run("compare", corpus.path(name), "--json")
    [report] = run.json["traces"]
    assert (run.status, report["chosen"], report["replay"]["ok"]) == (0, "pack", True)
