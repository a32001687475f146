"""A document as Markdown or as a fragment of HTML."""

import html
import textwrap
from collections.abc import Iterable

from planner.core.text import markdown_cell, printable
from planner.report.render.document import Block, Code, Document, Heading, Paragraph, Table


def as_markdown(document: Document) -> str:
    return "\n\n".join(filter(None, map(_markdown, document))) + "\n"


def _markdown(block: Block) -> str:
    def line(texts: Iterable[str]) -> str:
        return f"| {' | '.join(map(markdown_cell, texts))} |"

    match block:
        case Heading(text):
            return f"### {markdown_cell(text)}"
        case Paragraph(text):
            return markdown_cell(text)
        case Code(text):
            return textwrap.indent(_printable_lines(text), "    ")
        case Table(align, _, headings):
            rule = "".join("|--:" if each == ">" else "|:--" for each in align) + "|"
            rows = (line(cell.text for cell in row) for row in block.cells())
            return "\n".join([line(headings or [""] * len(align)), rule, *rows])
    return ""


def as_html(document: Document) -> str:
    """Each element's class is its style. Bold and alignment also work with no style sheet."""
    return "\n".join(filter(None, map(_html, document)))


def _html(block: Block) -> str:
    match block:
        case Heading(text):
            return _element("h4", text)
        case Paragraph(text, style):
            return _element("p", text, style)
        case Code(text):
            return f"<pre>{html.escape(_printable_lines(text))}</pre>"
        case Table(align, _, headings):
            rows = [[("th", text, "plain") for text in headings]] if headings else []
            rows += [[("td", cell.text, cell.style) for cell in row] for row in block.cells()]
            lines = (
                "".join(_element(*cell, each) for cell, each in zip(row, align, strict=True))
                for row in rows
            )
            return "<table>\n" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table>"
    return ""


def _element(tag: str, text: str, style: str = "plain", align: str = "<") -> str:
    look = "text-align:right;white-space:nowrap" if align == ">" else "text-align:left"
    look += ";font-weight:bold" * (style == "strong")
    return f'<{tag} class="{style}" style="{look}">{html.escape(printable(text))}</{tag}>'


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.splitlines()))
