"""Opening a trace in any format."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from planner.core.discovery import defined_in
from planner.core.errors import InputError, quote
from planner.core.trace import Trace
from planner.formats import trace_file
from planner.formats.files import InputFile, StrPath, naming_file, protect
from planner.formats.reader import Reader


@cache
def _readers() -> list[Reader]:
    return list(defined_in("planner.formats", Reader))


def load(path: StrPath, device: str | None = None) -> Trace:
    """Read a trace. Of several devices it takes `device`, or else the one with the highest peak."""
    device = f"cuda:{device}" if str(device).isdigit() else device
    protect(path)
    with naming_file(path), collector_paused():
        file = InputFile(path)
        trace = _reader_for(file).read(file, device)
        if device is not None and trace.device not in (None, device):
            raise InputError(f"it has no device {quote(device)}, only {quote(trace.device)}")
    object.__setattr__(trace, "path", str(path))  # `replace` would check the whole trace again
    return trace


def as_trace(trace: Trace | StrPath) -> Trace:
    return trace if isinstance(trace, Trace) else load(trace)


def _reader_for(file: InputFile) -> Reader:
    if len(file.head) < 1024 and not file.head_text.strip():
        raise InputError("the file is empty")
    if trace_file.READER.recognises(file):
        return trace_file.READER
    for reader in _readers():
        if reader.recognises(file):
            return reader
    if file.head_text.lstrip().startswith("{"):  # its `format` may come last, or be at fault
        return trace_file.READER
    names = ", ".join(reader.name for reader in _readers())
    raise InputError(f"unknown format, starting {quote(file.head[:20])}; planner reads: {names}")


@contextmanager
def collector_paused() -> Iterator[None]:
    """Readers make millions of containers and no cycles; collecting would double their time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
