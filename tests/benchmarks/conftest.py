"""Gates compare two times taken in one run; no gate is an absolute time.

`make bench` enforces them. `make test` passes --benchmark-disable, which only checks that each
benchmark runs, on small inputs.
"""

import time

import pytest


class Gates:
    def __init__(self, benchmark, record):
        self._benchmark, self._record = benchmark, record
        self.enforced = not benchmark.disabled

    def size(self, full, smoke):
        return full if self.enforced else smoke

    def ours(self, function, rounds=5):
        """The result and the best seconds. Once for each test: it goes in the benchmark table."""
        result = self._benchmark.pedantic(function, rounds=rounds)
        return result, self._benchmark.stats.stats.min if self.enforced else 1.0

    def other(self, function, rounds=1):
        """The result and the best seconds of whatever ours is compared with."""
        best = float("inf")
        for _ in range(rounds if self.enforced else 1):
            began = time.perf_counter()
            result = function()
            best = min(best, time.perf_counter() - began)
        return result, best

    def show(self, line):
        """Put a figure in the summary at the end of the run."""
        if self.enforced:
            self._record("figure", line)

    def at_least(self, what, ratio, gate):
        self.show(f"{what}: {ratio:.4g} (gate: at least {gate:g})")
        assert not self.enforced or ratio >= gate

    def at_most(self, what, ratio, gate):
        self.show(f"{what}: {ratio:.4g} (gate: at most {gate:g})")
        assert not self.enforced or ratio <= gate


@pytest.fixture
def gates(benchmark, record_property):
    return Gates(benchmark, record_property)


def pytest_terminal_summary(terminalreporter):
    for outcome in ("passed", "failed"):
        for report in terminalreporter.getreports(outcome):
            for name, line in report.user_properties:
                if name == "figure":
                    terminalreporter.write_line(line)
