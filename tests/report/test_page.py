"""The HTML report, used in a browser as a reader would use it."""

import pytest

import planner
from planner.report.pages import save_comparison_page
from planner.report.series import Overheads
from tests.support import browser, cli
from tests.support.corpus import ROOT
from tests.support.reports import layered, report_with_offloading
from tests.support.traces import trace_of
from tests.support.training import training_with_weights

HOSTILE = "</script><img src=x onerror=alert(1)><b>&amp;<!--%{y}"


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as launched:
        yield launched


@pytest.fixture
def opened(chromium, tmp_path):
    """Runs a command with --html, or opens the page as it is. No page may complain or fetch."""
    reports = []

    def open_page(*arguments, scheme="light"):
        if arguments:
            assert cli.run(*arguments, "--html", tmp_path / "page.html").status == 0
        reports.append(browser.Report(chromium, scheme))
        return reports[-1].open(tmp_path / "page.html")

    yield open_page
    for report in reports:
        assert (report.complaints, report.requests) == ([], [])
        report.page.close()


def test_a_comparison_can_be_explored(opened, tmp_path):
    planner.save(trace := layered(), tmp_path / "t.json")
    report = opened("compare", tmp_path / "t.json", "-s", "naive", "-s", "dtr", "--budget", "70%")
    assert "Chosen: dtr" in report.text(".of-trace")
    assert "recomputed" in report.series("arena")
    assert report.series("overhead").keys() == {"dtr", "lower bound in the recorded order"}

    report.choose("layout", label="as recorded")
    stacked = [heights for name, heights in report.series("memory").items() if name != "budget"]
    assert max(map(sum, zip(*stacked, strict=True))) * 2**20 == trace.live_bytes
    assert "the peak" in report.text("#moment")
    report.click("memory", 2 / 16, 0.2)
    assert report.text("#moment") == "4.00 MiB is live at operator 2 (layer)"
    report.choose("grouping", label="module")
    assert "layers.*.mlp" in report.series("memory")
    report.page.locator("#flame .slice", has_text="layers ·").click()
    assert "live ·" not in report.settled().text("#flame")

    # Under `naive`, the buffers lie one above the other in the order of their making.
    report.choose("layout", index=1)
    assert report.text("#arena-title") == "The arena of naive"
    assert report.hover("arena", 0.02, 0.9) is None
    assert report.hover("arena", 0.3, 0.18).splitlines()[:5] == [
        "a3: 1.00 MiB",
        "bfloat16 [512, 1024]",
        "activation",
        "module layers.2.mlp",
        "net.py:7",
    ]
    assert report.zoom("arena", (0.25, 0.14), (0.5, 0.27)) == pytest.approx([4, 8], abs=0.1)
    assert report.search("LAYERS.2.mlp activation") == "1 of 17 blocks"
    assert report.hover("arena", 0.5, 0.5).startswith("a3:")  # the zoom has stayed


def test_transfers_and_checkpointing_are_marked(opened, tmp_path):
    curves = Overheads({"joint": [(3, 0.5), (4, 0.0)]}, [], checkpointing=(3, 0.75))
    save_comparison_page(tmp_path / "page.html", [report_with_offloading()], [curves])
    report = opened()
    assert {"copy to the host", "copy to the device", "fetched from the host"} <= set(
        report.series("arena")
    )
    assert max(report.series("memory")["on the host"]) == 1
    assert report.series("overhead")["checkpointing every block"] == [0.75]


def test_sources_on_the_host_are_counted_from_start_to_finish(opened, tmp_path):
    trace = training_with_weights(6)
    [report] = planner.evaluate(
        trace, "joint:effort=0.05", "25%", link="1GB/s", replay="off"
    ).traces
    save_comparison_page(tmp_path / "page.html", [report], [None])
    on_host = opened().series("memory")["on the host"]
    assert report.plan.on_host and on_host[0] == on_host[-1] > 0


def test_a_snapshot_shows_its_heap_in_the_dark(opened):
    report = opened("explain", ROOT / "traces/snapshots/out-of-memory.pickle.gz", scheme="dark")
    assert "at a failed request" in report.text("#heap-section")
    third = 1 - (2 * 274 + 246 / 2) / 1780  # by the MiB of the segments above it, and of all
    assert report.hover("heap", 0.4, third).startswith("Free: 219.73 MiB")
    assert "it pins the segment of 246.00 MiB" in report.hover("heap", 0.93, third)
    assert report.text("#memory .annotation-text") == "peak 1.56 GiB"
    report.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    report.page.click(".copyable button")
    report.page.wait_for_selector(".copyable button:text('Copied')")
    copied = report.page.evaluate("navigator.clipboard.readText()")
    assert copied == "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    background = "getComputedStyle(document.body).backgroundColor"
    dark = report.page.evaluate(background)
    report.page.click("#theme")
    assert (dark, report.settled().page.evaluate(background)) == (
        "rgb(15, 19, 24)",
        "rgb(244, 245, 247)",
    )


def test_names_stay_text_in_a_difference(opened, tmp_path):
    planner.save(trace_of([], name=HOSTILE), tmp_path / "a.json")
    planner.save(layered(name=HOSTILE, module=HOSTILE, line="<i>.py:1"), tmp_path / "b.json")
    report = opened("diff", tmp_path / "a.json", tmp_path / "b.json")
    assert report.page.title() == f"From {HOSTILE} to {HOSTILE}"
    assert HOSTILE in report.text("#summary")
    assert "<i>.py:1" in report.text("#changes")
    report.choose("grouping", label="module")
    assert HOSTILE in report.text("#flame")
    assert report.page.locator("img, b, i").count() == 0
    report.choose("trace", index=1)
    assert report.text("#moment").startswith("0 B is live")
