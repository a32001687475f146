"""What a module in this package defines in order to add a trace format."""

from collections.abc import Callable
from dataclasses import dataclass

from planner.core.trace import Trace
from planner.formats.files import InputFile


@dataclass(frozen=True)
class Reader:
    name: str
    # Looks at `file.head` or `file.head_text` only. The formats' tests must exclude one another.
    recognises: Callable[[InputFile], bool]
    # Takes the device asked for, if any. Raises InputError with the place and the cause.
    read: Callable[[InputFile, str | None], Trace]
