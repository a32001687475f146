"""The HTML report of a million buffers, in the processor time of the browser's main thread."""

import pytest

import planner
from planner.report.pages import save_comparison_page
from tests.support import browser
from tests.support.problems import deep_step


@pytest.mark.slow
def test_a_million_buffers(gates, tmp_path):
    for name, buffers in ("small", 1000), ("large", gates.size(10**6, 1000)):
        report = planner.evaluate(deep_step(buffers), ["first-fit", "sharing"], replay="off")
        save_comparison_page(tmp_path / f"{name}.html", report.traces, [None])

    def seconds(name):
        with browser.chromium() as chromium:
            page = browser.Report(chromium)
            session = page.page.context.new_cdp_session(page.page)
            session.send("Performance.enable", {"timeDomain": "threadTicks"})
            actions = {
                "open": lambda: page.open(tmp_path / f"{name}.html"),
                "zoom": lambda: page.zoom("arena", (0.4, 0.4), (0.6, 0.6)),
                "search": lambda: page.search("123"),
                "pick a moment": lambda: page.click("memory", 0.3, 0.1),
                "switch plans": lambda: page.choose("layout", index=1),
            }
            spent = {}
            for action, run in actions.items():
                run()
                metrics = {
                    m["name"]: m["value"] for m in session.send("Performance.getMetrics")["metrics"]
                }
                spent[action] = metrics["ThreadTime"] - sum(spent.values())
            assert page.complaints == []
            return spent

    small, (large, _) = seconds("small"), gates.ours(lambda: seconds("large"), rounds=1)
    gates.show("a million buffers: " + ", ".join(f"{a} {s:.2f} s" for a, s in large.items()))
    gates.at_most("opening them, times a thousand buffers", large["open"] / small["open"], 2.5)
