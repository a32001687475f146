"""Errors whose message is meant for the user, with the exit status that each one earns."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class PlannerError(Exception):
    exit_status = 1


class InputError(PlannerError, ValueError):
    """A file, an option or the environment is not usable as given."""

    exit_status = 2


class RowError(InputError):
    """A fault in one buffer or operator. A reader may restate it with its own line number."""

    def __init__(self, table: str, row: int, name: str, cause: str) -> None:
        super().__init__(table, row, name, cause)
        self.table, self.row, self.name, self.cause = table, row, name, cause

    def __str__(self) -> str:
        return f"{self.table}[{self.row}] ({quote(self.name)}): {self.cause}"


class NotApplicableError(PlannerError):
    """A strategy cannot work on this kind of trace."""


class BudgetError(PlannerError):
    """No plan was found that fits the budget. `least_bytes`, where known, is one that does."""

    result: object = None  # from `optimize`: what the step returned in the call that was recorded

    def __init__(self, message: str = "", least_bytes: int | None = None) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes


class InvalidPlanError(PlannerError):
    """The verifier or a replay found a fault in a plan."""


def quote(text: object, limit: int = 60) -> str:
    """A value from a file, made short and safe to print."""
    shown = repr(text)
    return shown if len(shown) <= limit else shown[: limit - 3] + "..."


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest choice, or else all of them."""
    known = list(choices)
    nearest = difflib.get_close_matches(word[:100].lower(), known, n=1)
    if nearest:
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(known)}" if known else "there are none"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise InputError(
            f"this needs {module}, which is not installed: "
            f"run pip install '.[{extra}]' in planner's checkout"
        ) from None
