"""Results go to stdout; progress, notes and errors to stderr."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import msgspec
from rich.console import Console

from planner.core.errors import InputError
from planner.core.progress import Advance
from planner.core.text import printable
from planner.report.render.document import Document
from planner.report.render.terminal import print_document

if TYPE_CHECKING:
    from rich.progress import Progress


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with status 1


# Without markup, a name from a trace stays text. Style through rich.text.Text instead.
out = _Console(markup=False, emoji=False, highlight=False)
err = _Console(markup=False, emoji=False, highlight=False, stderr=True)

_QUIET_SECONDS = 0.3  # work that ends sooner shows no bar


def note(message: str) -> None:
    _tell(f"note: {message}", "dim")


def error(message: object) -> None:
    _tell(f"error: {message}", "red")


def _tell(line: str, style: str) -> None:
    """If nobody can be told, the work still goes on."""
    try:
        err.print(printable(line), soft_wrap=True, style=style)
    except OSError:
        _silence(sys.stderr)


def drop_unwritten() -> None:
    """Output that cannot be written would fail again at exit, with another message and status."""
    try:
        sys.stdout.flush()
    except OSError:
        _silence(sys.stdout)


def _silence(stream: TextIO) -> None:
    with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def saving_first(*saves: Callable[[], object]) -> Iterator[None]:
    """Save, then print in the block. None of them is skipped because another fails."""
    failures: list[InputError | BrokenPipeError] = []
    for save in saves:
        try:
            save()
        except (InputError, BrokenPipeError) as failure:
            failures.append(failure)
    try:
        yield
    finally:
        refusals = [failure for failure in failures if isinstance(failure, InputError)]
        for refusal in refusals[:-1]:
            error(refusal)
        if failures:
            raise (refusals or failures)[-1]


def show(document: Document) -> None:
    print_document(document, out)


def print_json(document: Any) -> None:
    # A file's name may hold bytes that are no characters, which JSON parsers refuse.
    valid = json.dumps(msgspec.to_builtins(document), ensure_ascii=False).encode(errors="replace")
    print(json.dumps(json.loads(valid), indent=2))  # ASCII, so any terminal takes it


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
