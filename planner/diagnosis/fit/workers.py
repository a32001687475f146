"""Running searches side by side. A model cannot be sent to another process, only inherited."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from planner.core.errors import InputError

Result = TypeVar("Result")

_jobs: list[Callable[[], Any]] = []  # in a worker


def _start_worker(jobs: Sequence[Callable[[], Any]], near: Connection, far: Connection) -> None:
    """The pipe closes when the parent has had enough or has died, by whatever signal."""

    def exit_with_parent() -> None:
        wait([near])
        os._exit(1)

    _jobs[:] = jobs
    far.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run(job: int) -> Any:
    return _jobs[job]()


@contextmanager
def started(
    jobs: Sequence[Callable[[], Result]], processes: int
) -> Iterator[Sequence[Callable[[], Result]]]:
    """Gives a function for each job that waits for its result. Leaving abandons the rest.

    With no processes to spare, each job runs in this one when it is waited for.
    """
    if not (processes := min(processes, len(jobs))):
        yield jobs
        return
    context = multiprocessing.get_context("fork")
    near, far = context.Pipe(duplex=False)
    try:
        pool = ProcessPoolExecutor(processes, context, _start_worker, (jobs, near, far))
        with pool, near, far:
            yield [pool.submit(_run, job).result for job in range(len(jobs))]
    except BrokenExecutor:
        raise InputError("a trial's process was killed, perhaps for lack of memory") from None
