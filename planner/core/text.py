"""Text for people. Names come from files, so they are made harmless wherever they are shown."""

import re


def printable(text: str) -> str:
    """Control characters, which could drive a terminal, become their escape sequences."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def markdown_cell(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~!$])", r"\\\1", printable(text))


def csv_cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
