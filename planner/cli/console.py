"""Results go to stdout; progress, notes and errors to stderr."""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import msgspec
from rich.console import Console

from planner.core.progress import Advance
from planner.core.text import printable
from planner.report.render.document import Document
from planner.report.render.terminal import print_document

if TYPE_CHECKING:
    from rich.progress import Progress

# Without markup, a name from a trace stays text. Style through rich.text.Text instead.
out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

_QUIET_SECONDS = 0.3  # work that ends sooner shows no bar


def note(message: str) -> None:
    err.print(f"note: {printable(message)}", soft_wrap=True, style="dim")


def error(message: object) -> None:
    err.print(f"error: {printable(str(message))}", soft_wrap=True, style="red")


def show(document: Document) -> None:
    print_document(document, out)


def print_json(document: Any) -> None:
    print(json.dumps(msgspec.to_builtins(document), indent=2))  # ASCII, so any terminal takes it


@contextmanager
def stdout_kept_clean() -> Iterator[None]:
    """What a user's strategy prints from C or a child process goes to stderr."""
    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(results, 1)
        os.close(results)


class ProgressBars:
    """A `planner.core.progress.Display` for a terminal."""

    def __init__(self) -> None:
        self._bars: Progress | None = None
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self, description: str, total: float | None) -> Iterator[Advance]:
        began, done, task = time.monotonic(), 0.0, None

        def advance(amount: float) -> None:
            nonlocal done, task
            with self._lock:
                done += amount
                if task is None and err.is_terminal and time.monotonic() - began > _QUIET_SECONDS:
                    task = self._started().add_task(printable(description), total=total)
                if task is not None:
                    self._started().update(task, completed=done)

        try:
            yield advance
        finally:
            with self._lock:
                if task is not None:
                    bars = self._started()
                    bars.remove_task(task)
                    if not bars.tasks:
                        bars.stop()
                        self._bars = None

    def _started(self) -> "Progress":
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

        if self._bars is None:
            columns = TextColumn("{task.description}", markup=False), BarColumn()
            self._bars = Progress(
                *columns, TaskProgressColumn(), console=err, transient=True, redirect_stdout=False
            )
            self._bars.start()
        return self._bars
