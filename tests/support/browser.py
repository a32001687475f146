"""A report in a real browser."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


class Report:
    """Keeps every complaint of the page, and every request but that for the file itself."""

    def __init__(self, browser, scheme="light"):
        self.page = page = browser.new_page(
            viewport={"width": 1280, "height": 900}, color_scheme=scheme
        )
        self.complaints, self.requests = [], []
        page.set_default_timeout(120_000)
        page.on("console", lambda m: m.type == "error" and self.complaints.append(m.text))
        page.on("pageerror", lambda error: self.complaints.append(str(error)))
        page.on("dialog", lambda dialog: self.complaints.append(dialog.dismiss()))
        page.on("request", lambda r: r.is_navigation_request() or self.requests.append(r.url))

    def open(self, path):
        self.page.goto(path.as_uri())
        return self.settled()

    def settled(self):
        self.page.wait_for_selector("body[aria-busy=false]")
        return self

    def text(self, selector):
        return self.page.locator(selector).text_content()

    def choose(self, control, **option):
        self.page.select_option(f"#{control}", **option)
        self.settled()

    def search(self, words):
        self.page.fill("#search", words)
        return self.settled().text("#found")

    def point(self, chart, across, up):
        """Where on the screen these shares of a chart's axes are."""
        self.page.locator(f"#{chart}").evaluate("chart => chart.scrollIntoView({block: 'center'})")
        box = self.page.locator(f"#{chart} .nsewdrag").bounding_box()
        return box["x"] + across * box["width"], box["y"] + (1 - up) * box["height"]

    def hover(self, chart, across, up):
        self.page.mouse.move(*self.point(chart, across, up))
        return self.text("#tooltip") if self.page.is_visible("#tooltip") else None

    def click(self, chart, across, up):
        self.page.mouse.move(*self.point(chart, across, up))
        self.page.wait_for_selector(f"#{chart} .hoverlayer .legend")
        self.page.mouse.down()
        self.page.mouse.up()
        self.settled()

    def zoom(self, chart, corner, opposite):
        plot = f"document.querySelector('#{chart}.js-plotly-plot, #{chart} .js-plotly-plot')"
        before = self.page.evaluate(f"{plot}.layout.xaxis.range[0]")
        start, end = self.point(chart, *corner), self.point(chart, *opposite)
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=2)
        self.page.mouse.up()
        self.page.wait_for_function(f"() => {plot}.layout.xaxis.range[0] !== {before}")
        return self.page.evaluate(f"{plot}.layout.xaxis.range")

    def series(self, chart):
        """The heights of each of a chart's series, by name."""
        plot = self.page.locator(f"#{chart}.js-plotly-plot, #{chart} .js-plotly-plot")
        return dict(plot.evaluate("plot => plot.data.map(each => [each.name, each.y])"))
