"""Stops compiled code at a time limit, and in worker threads, which never see Ctrl-C themselves."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_thread = threading.local()


@contextmanager
def cancelled_by(event: threading.Event) -> Iterator[None]:
    """Compiled code called in this block raises KeyboardInterrupt once `event` is set."""
    _thread.event = event
    try:
        yield
    finally:
        _thread.event = None


@contextmanager
def stopped_after(seconds: float | None) -> Iterator[None]:
    """Compiled code called in this block raises TimeoutError once that much time has passed."""
    _thread.deadline = None if seconds is None else time.monotonic() + seconds
    try:
        yield
    finally:
        _thread.deadline = None


def raise_if_cancelled() -> None:
    event = getattr(_thread, "event", None)
    if event is not None and event.is_set():
        raise KeyboardInterrupt
    deadline = getattr(_thread, "deadline", None)
    if deadline is not None and time.monotonic() > deadline:
        raise TimeoutError
