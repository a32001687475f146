"""A document on a terminal, or as a plain string."""

import io
import textwrap

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from planner.core.text import printable
from planner.report.render.document import Block, Code, Document, Gap, Heading, Paragraph, Table

_STYLES = {"plain": "", "strong": "bold", "faint": "dim", "good": "green", "bad": "red"}
_INDENT = "  "
_NARROWEST = 12  # for a column of words


def print_document(document: Document, console: Console) -> None:
    started = gap_due = False
    for block in document:
        gap_due |= isinstance(block, Heading | Gap)
        for line in _lines(block, console):
            if started and gap_due:
                console.print()
            line.rstrip()
            console.print(line, soft_wrap=True)
            started, gap_due = True, False


def as_text(document: Document, width: int = 80) -> str:
    stream = io.StringIO()
    console = Console(file=stream, width=width, force_jupyter=False, color_system=None)
    print_document(document, console)
    return stream.getvalue()


def _lines(block: Block, console: Console) -> list[Text]:
    match block:
        case Heading(text):
            return _lines(Paragraph(text, "strong"), console)
        case Paragraph(text, style, indented):
            lines = textwrap.wrap(
                printable(text),
                max(console.width - len(_INDENT) * indented, 1),
                subsequent_indent=_INDENT * text.startswith("- "),
                break_long_words=False,  # so that a path or a setting can be copied
                break_on_hyphens=False,
            )
            return [Text(_INDENT * indented + line, _STYLES[style]) for line in lines]
        case Code(text):
            return [Text(_INDENT + printable(line)) for line in text.splitlines()]
        case Table():
            table = Padding(_table(block, console.width), (0, 0, 0, len(_INDENT)), expand=False)
            return [
                Text.assemble(*((part.text, part.style or "") for part in line))
                for line in console.render_lines(table, pad=False)
            ]
    return []


def _table(table: Table, width: int) -> RichTable:
    headings = table.headings or [""] * len(table.align)
    texts = [headings, *([cell.text for cell in row] for row in table.cells())]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    spare = width - len(_INDENT) - sum(widths)
    gaps = len(widths) - 1
    # Figures are never cut. Columns move closer if that is enough, and else the words wrap.
    figures = sum(size + 2 for size, align in zip(widths, table.align, strict=True) if align == ">")
    drawn = RichTable(
        box=box.SIMPLE_HEAD,
        show_header=bool(table.headings),
        show_edge=False,
        pad_edge=False,
        padding=(0, 0, 0, 0 if gaps <= spare < 2 * gaps else 1),
    )
    has_room = figures + _NARROWEST * table.align.count("<") < width
    for align, heading in zip(table.align, headings, strict=True):
        drawn.add_column(
            Text(printable(heading)),
            justify="right" if align == ">" else "left",
            no_wrap=align == ">" and has_room,
            overflow="fold",
        )
    for row in table.cells():
        drawn.add_row(*(Text(printable(cell.text), _STYLES[cell.style]) for cell in row))
    return drawn
