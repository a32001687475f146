"""Running searches side by side. A model cannot be sent to another process, only inherited."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from planner.core.errors import InputError

Result = TypeVar("Result")


def _report(work: Callable[[], Any], sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    try:
        sender.send((work(), None))
    except Exception as error:
        sender.send((None, error))


@contextmanager
def started(work: Callable[[], Result]) -> Iterator[Callable[[], Result]]:
    """Gives a function that waits for the result. Leaving the block abandons the work."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(work, sender))

    def wait() -> Result:
        try:
            result, error = receiver.recv()
        except EOFError:
            raise InputError("a trial's process was killed, perhaps for lack of memory") from None
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    with receiver:
        with sender:
            process.start()
        try:
            yield wait
        finally:
            process.kill()
            process.join()
