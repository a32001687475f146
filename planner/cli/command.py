"""What a module in this package defines in order to add a command."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Command:
    """`run` is a Typer function. It may return an exit status, or raise a PlannerError."""

    name: str
    run: Callable[..., int | None]
