"""Stops compiled code in worker threads, which never see Ctrl-C themselves."""

import threading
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


def raise_if_cancelled() -> None:
    event = getattr(_thread, "event", None)
    if event is not None and event.is_set():
        raise KeyboardInterrupt
