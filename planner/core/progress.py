"""Long work says how far it is; whoever talks to the user decides whether to show that."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Advance = Callable[[float], None]
Display = Callable[[str, float | None], AbstractContextManager[Advance]]

_displays: list[Display] = []


@contextmanager
def task(description: str, total: float | None = None) -> Iterator[Advance]:
    """Yields a function to call with each amount of work done."""
    if _displays:
        with _displays[-1](description, total) as advance:
            yield advance
    else:
        yield lambda amount: None


@contextmanager
def shown_by(display: Display) -> Iterator[None]:
    _displays.append(display)
    try:
        yield
    finally:
        _displays.pop()
