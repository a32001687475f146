"""Spreading independent jobs over threads, or over the caller's executor."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from typing import Any, TypeVar

from planner._native.cancel import cancelled_by
from planner.core import progress
from planner.core.errors import InputError

T = TypeVar("T")


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def run_all(
    function: Callable[..., T],
    arguments: Sequence[tuple[Any, ...]],
    *,
    description: str,
    jobs: int | None = None,
    executor: Executor | None = None,
) -> list[T]:
    """`function(*each)` for each of `arguments`, in order. Ctrl-C or an error stops the rest."""
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be at least 1, not {jobs}")
    with progress.task(description, len(arguments)) as advance:
        if executor is not None:
            return _gather([executor.submit(function, *each) for each in arguments], advance)
        threads = min(jobs or cores(), len(arguments))
        if threads <= 1:
            results = []
            for each in arguments:
                results.append(function(*each))
                advance(1)
            return results

        stop = threading.Event()

        def stoppable(each: tuple[Any, ...]) -> T:
            with cancelled_by(stop):
                return function(*each)

        with ThreadPoolExecutor(threads) as pool:
            try:
                return _gather([pool.submit(stoppable, each) for each in arguments], advance)
            finally:
                stop.set()


def _gather(futures: list[Future[T]], advance: progress.Advance) -> list[T]:
    try:
        for future in as_completed(futures):
            future.result()
            advance(1)
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()
