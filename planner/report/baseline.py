"""Guarding a model's memory: today's report against a saved one."""

from collections.abc import Iterator

import msgspec

from planner.core.errors import InputError, quote
from planner.core.units import format_bytes
from planner.formats import typed_json
from planner.formats.files import InputFile, StrPath, naming_file
from planner.report.outcomes import Report
from planner.report.results import TraceReport


# Only what is compared is declared, so a report from any release opens.
class _SavedResult(msgspec.Struct):
    strategy: str
    status: str
    peak_bytes: int | None = None
    recompute_overhead: float | None = None
    overhead: float | None = None  # not in the first release


class _SavedTrace(msgspec.Struct):
    name: str
    live_bytes: int
    results: list[_SavedResult]
    path: str | None = None


class _SavedReport(msgspec.Struct):
    traces: list[_SavedTrace]


def parse_tolerance(text: str) -> float:
    """`2%` or `0.02`."""
    try:
        share = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        share = -1
    if not 0 <= share < (1e6 if "%" in text else 1):
        raise InputError(f"{quote(text)} is not a tolerance: write it like 2%")
    return share


class Baseline:
    def __init__(self, path: StrPath, tolerance: float) -> None:
        self.tolerance = tolerance
        with naming_file(path):
            saved = typed_json.parse(InputFile(path).utf8())
            try:
                self._traces = msgspec.convert(saved, _SavedReport, strict=False).traces
            except msgspec.ValidationError as error:
                raise InputError(f"not a report from `compare --json`: {error}") from None

    def _match(self, now: TraceReport) -> _SavedTrace | None:
        by_path = [saved for saved in self._traces if now.path and saved.path == now.path]
        by_name = [saved for saved in self._traces if saved.name == now.name]
        return by_path[0] if by_path else by_name[0] if len(by_name) == 1 else None

    def unmatched(self, report: Report) -> list[str]:
        return [trace.name for trace in report.traces if self._match(trace) is None]

    def regressions(self, report: Report) -> Iterator[str]:
        """One line for each figure that grew by more than the tolerance."""
        for trace in report.traces:
            if saved := self._match(trace):
                yield from (f"{trace.name}: {line}" for line in self._compare(saved, trace))

    def _compare(self, saved: _SavedTrace, now: TraceReport) -> Iterator[str]:
        yield from self._growth("the live peak", saved.live_bytes, now.live_bytes)
        before = {result.strategy: result for result in saved.results}
        for new in now.results:
            old = before.get(new.strategy)
            if old is None:
                continue
            if old.status == "ok" and new.status != "ok":
                yield f"{new.strategy} was ok, and is now {new.status}"
            yield from self._growth(f"the peak of {new.strategy}", old.peak_bytes, new.peak_bytes)
            was, overhead = old.overhead, new.overhead
            if was is None:
                was, overhead = old.recompute_overhead, new.recompute_overhead
            # Measured on the whole step's time: costs vary a little between recordings.
            if was is not None and overhead and 1 + overhead > (1 + was) * (1 + self.tolerance):
                yield f"the overhead of {new.strategy} grew from {was:.2%} to {overhead:.2%}"

    def _growth(self, what: str, was: int | None, now: int | None) -> Iterator[str]:
        if was is not None and now is not None and now - was > was * self.tolerance:
            share = f" ({now / was - 1:+.1%})" if was else ""
            growth = f"{format_bytes(now - was)}{share}"
            yield f"{what} grew by {growth}, from {format_bytes(was)} to {format_bytes(now)}"
