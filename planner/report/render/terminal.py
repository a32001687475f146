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


def print_document(document: Document, console: Console) -> None:
    previous: Block = Gap()
    for block in document:
        if isinstance(block, Heading | Gap) and previous != Gap():
            console.print()
        for line in _lines(block, console):
            line.rstrip()
            console.print(line, soft_wrap=True)
        previous = block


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
                break_long_words=False,  # so that a path or a setting can be copied
                break_on_hyphens=False,
            )
            return [Text(_INDENT * indented + line, _STYLES[style]) for line in lines]
        case Code(text):
            return [Text(_INDENT + printable(line)) for line in text.splitlines()]
        case Table():
            table = Padding(_table(block), (0, 0, 0, len(_INDENT)), expand=False)
            return [
                Text.assemble(*((part.text, part.style or "") for part in line))
                for line in console.render_lines(table, pad=False)
            ]
    return []


def _table(table: Table) -> RichTable:
    drawn = RichTable(
        box=box.SIMPLE_HEAD,
        show_header=bool(table.headings),
        show_edge=False,
        pad_edge=False,
        padding=(0, 0, 0, 1),
    )
    for align, heading in zip(table.align, table.headings or [""] * len(table.align), strict=True):
        if align == ">":
            drawn.add_column(Text(printable(heading)), justify="right", no_wrap=True)
        else:
            drawn.add_column(Text(printable(heading)), overflow="fold")
    for row in table.cells():
        drawn.add_row(*(Text(printable(cell.text), _STYLES[cell.style]) for cell in row))
    return drawn
