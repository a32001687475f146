"""Files that a release saved must open, whole, in every later one. Never edit these fixtures."""

import json
from pathlib import Path

import pytest

import planner
from planner.formats import plan_file, trace_file
from planner.report.baseline import Baseline

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_version_1():
    trace = planner.load(FIXTURES / "version1.trace.json")
    plan = planner.load_plan(FIXTURES / "version1.plan.json")
    assert plan.trace == trace.digest
    assert planner.verify(trace, plan).recompute_cost == 1602
    assert planner.replay(trace, plan).ok
    for name, written in [("trace", trace_file.encode(trace)), ("plan", plan_file.encode(plan))]:
        assert json.loads(written) == json.loads((FIXTURES / f"version1.{name}.json").read_text())


def test_a_version_1_report_still_serves_as_a_baseline_and_keeps_its_fields():
    report = planner.evaluate(FIXTURES / "version1.trace.json", "pack")
    baseline = Baseline(FIXTURES / "version1.report.json", tolerance=0)
    assert baseline.unmatched(report) == list(baseline.regressions(report)) == []
    [saved] = json.loads((FIXTURES / "version1.report.json").read_text())["traces"]
    [today] = report.to_dict()["traces"]
    assert saved.keys() <= today.keys()
    assert saved["replay"].keys() <= today["replay"].keys()
    assert saved["results"][0].keys() <= today["results"][0].keys()


@pytest.mark.parametrize(("version", "stall", "host_bytes"), [(2, 240, 200), (3, 432, 264)])
def test_plans_that_use_the_host(version, stall, host_bytes):
    trace = planner.load(FIXTURES / "version2.trace.json")
    path = FIXTURES / f"version{version}.plan.json"
    plan = planner.load_plan(path)
    figures = planner.verify(trace, plan)
    assert (plan.version, figures.stall_cost, figures.host_bytes) == (version, stall, host_bytes)
    assert planner.replay(trace, plan).ok
    assert json.loads(plan_file.encode(plan)) == json.loads(path.read_text())
