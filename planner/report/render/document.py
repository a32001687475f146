"""What a result has to say, in blocks that any output format can show.

Every string is plain text. The formats escape it, so a name from a trace is safe anywhere.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

Style = Literal["plain", "strong", "faint", "good", "bad"]


@dataclass(frozen=True)
class Heading:
    """It starts a section, so it has an empty line above it."""

    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str
    style: Style = "plain"
    indented: bool = False


@dataclass(frozen=True)
class Code:
    """Lines to be copied. They are never wrapped."""

    text: str


@dataclass(frozen=True)
class Gap:
    """An empty line on a terminal."""


@dataclass(frozen=True)
class Cell:
    text: str
    style: Style = "plain"


Row = Sequence[str | Cell]


@dataclass(frozen=True)
class Table:
    """`align` has a `<` for each column of words, which may wrap, and a `>` for each of figures."""

    align: str
    rows: Sequence[Row]
    headings: Sequence[str] = ()

    def cells(self) -> list[list[Cell]]:
        return [[Cell(c) if isinstance(c, str) else c for c in row] for row in self.rows]


Block = Heading | Paragraph | Code | Gap | Table
Document = Iterable[Block]


def styled(texts: Iterable[str], style: Style) -> list[Cell]:
    """A table's row in one style."""
    return [Cell(text, style) for text in texts]
