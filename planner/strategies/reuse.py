"""Strategies that answer one request often need the same costly result. It is made once."""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from planner.strategies.strategy import Request

T = TypeVar("T")


@dataclass
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    made: tuple[Any, float] | None = None  # the result, and the seconds that it took


_entries: WeakKeyDictionary[Request, dict[Hashable, _Entry]] = WeakKeyDictionary()
_thread = threading.local()


def planning_clock() -> float:
    """Seconds, in which a reused result takes as long as it took to make."""
    return time.perf_counter() + float(getattr(_thread, "credit", 0))


def once(request: Request, key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, or what it gave under this key before. Results last as long as the request."""
    entry = _entries.setdefault(request, {}).setdefault(key, _Entry())
    asked = planning_clock()
    with entry.lock:
        if entry.made is None:
            began = planning_clock()
            entry.made = make(), planning_clock() - began
    result: T = entry.made[0]
    _thread.credit = asked + entry.made[1] - time.perf_counter()
    return result
