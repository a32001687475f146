"""Lifetimes as a table with the columns id, lower, upper and size, as minimalloc writes them."""

import csv
import io
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Any

import numpy as np

from planner.core.columns import NONE, Column, column
from planner.core.errors import InputError, RowError, quote, suggest
from planner.core.tables import Buffers
from planner.core.trace import Trace
from planner.formats.files import InputFile
from planner.formats.reader import Reader

_DELIMITERS = "\t;|, "  # the least likely to be part of a name come first
_REQUIRED = ("lower", "upper", "size")
_COLUMNS = {
    **{name: name for name in ("id", *_REQUIRED, "offset", "alignment", "gaps", "hint")},
    **{"buffer": "id", "buffer_id": "id", "name": "id"},
    **{"start": "lower", "begin": "lower", "end": "upper"},
}
_BLANK = {"offset": NONE, "alignment": 1}
_TITLE_LINES = 50
_SNIFFED_LETTERS = 300  # the sniffer is far slower than linear on a line full of quotes


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    cells: list[str]


def _key(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lstrip("#").strip().strip('"').lower())


def _find_header(text: str) -> _Header | None:
    """The first line that names two of our columns; a title may stand above it."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    for number, line in enumerate(islice(io.StringIO(text, newline=None), _TITLE_LINES), start=1):
        if line.lstrip().startswith(("{", "[")) or "\0" in line:
            break
        try:
            unpadded = re.sub(r"(?<=[,;])\s+", "", line.strip(" \n"))
            delimiter = sniffer.sniff(unpadded[:_SNIFFED_LETTERS], _DELIMITERS).delimiter
            [cells] = csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True)
        except csv.Error:
            continue
        named = {_COLUMNS.get(_key(cell)) for cell in cells} - {None}
        if len(named) > 2 or (len(named) == 2 and len(cells) <= 4 and delimiter != " "):
            return _Header(number, delimiter, cells)
    return None


class _Table:
    def __init__(self, text: bytes, header: _Header) -> None:
        self.header = header
        self.notes: list[str] = []
        self.position = self._positions()
        self._text = text
        self.cells = self._parse_plain() or self._parse_carefully()

    def fault(self, row: int, cause: str) -> InputError:
        return InputError(f"line {self.lines[row]}: {cause}")

    def _positions(self) -> dict[str, int]:
        position: dict[str, int] = {}
        place, keys = f"line {self.header.line}", list(map(_key, self.header.cells))
        for index, key in enumerate(keys):
            if key == "name" and "id" in keys:
                continue
            if key in _COLUMNS and position.setdefault(_COLUMNS[key], index) != index:
                raise InputError(f"{place}: two columns give {_COLUMNS[key]!r}")
        for index, key in enumerate(keys):
            if key and index not in position.values():
                hint = suggest(key, [name for name in _COLUMNS if _COLUMNS[name] not in position])
                if hint.startswith("did") and key != "name":
                    raise InputError(f"{place}: unknown column {quote(key)}; {hint}")
                self.notes.append(f"the column {quote(key)} is ignored")
        for name in _REQUIRED:
            if name not in position:
                raise InputError(f"{place}: there is no {name!r} column (id, lower, upper, size)")
        return position

    def _below_header(self) -> io.BytesIO:
        stream = io.BytesIO(self._text)
        for _ in range(self.header.line):
            stream.readline()
        return stream

    def _parse_plain(self) -> list[Any] | None:
        """Several times faster than the csv module, for a file as a program writes it."""
        stream, width = self._below_header(), len(self.header.cells)
        first = stream.tell()
        if any(self._text.find(byte, first) >= 0 for byte in (b'"', b" ")):
            return None
        numeric = {self.position[name] for name in _REQUIRED}
        row_type = [(str(i), np.int64 if i in numeric else object) for i in range(width)]
        try:
            with warnings.catch_warnings(action="error"):  # older NumPy truncates 4.096, warning
                rows = np.loadtxt(
                    stream, row_type, None, self.header.delimiter, ndmin=1, encoding="utf-8"
                )
        except (ValueError, Warning):
            return None
        if len(rows) != self._text.count(b"\n", first, -1) + 1:  # it skips blank lines
            return None
        self.lines: Sequence[int] = range(self.header.line + 1, self.header.line + 1 + len(rows))
        return [
            rows[str(i)].copy() if i in numeric else rows[str(i)].tolist() for i in range(width)
        ]

    def _parse_carefully(self) -> list[Any]:
        stream = io.TextIOWrapper(self._below_header(), "utf-8", newline="")
        reader = csv.reader(stream, delimiter=self.header.delimiter, skipinitialspace=True)
        width, needed = len(self.header.cells), max(self.position[n] for n in _REQUIRED) + 1
        header = [cell.strip() for cell in self.header.cells]
        rows, lines = [], []
        try:
            for cells in reader:
                row, line = [cell.strip() for cell in cells], self.header.line + reader.line_num
                is_comment = bool(row) and row[0].startswith(("#", "```")) and len(row) < needed
                if not any(row) or row == header or is_comment:
                    continue
                if len(row) < needed:
                    raise InputError(f"line {line}: the row is cut off after {len(row)} values")
                if any(row[width:]):
                    raise InputError(
                        f"line {line}: {len(row)} values for {width} columns; "
                        "does a number have a thousands separator, as in 4,096?"
                    )
                rows.append(row[:width] + [""] * (width - len(row)))
                lines.append(line)
        except csv.Error as error:
            raise InputError(f"line {self.header.line + reader.line_num}: {error}") from None
        if not rows:
            raise InputError(f"line {self.header.line}: there are no rows below the header")
        self.lines = lines
        return [list(values) for values in zip(*rows, strict=True)]

    def integers(self, name: str) -> Column:
        cells = self.cells[self.position[name]]
        if isinstance(cells, np.ndarray):
            return cells
        try:
            values = column(np.fromiter(map(int, cells), np.int64, len(cells)))
            if name != "offset" or values.min() >= 0:
                return values
        except (ValueError, OverflowError):
            pass
        return column([self._integer(row, name, cell) for row, cell in enumerate(cells)])

    def _integer(self, row: int, name: str, cell: str) -> int:
        if not cell and name in _BLANK:
            return _BLANK[name]
        try:
            value = _whole_number(cell)
        except ValueError as error:
            raise self.fault(row, f"{name} {error}") from None
        if name == "offset" and value < 0:
            raise self.fault(row, f"offset {value} is negative")
        return value

    def ids(self) -> Sequence[str]:
        if "id" not in self.position:
            return list(map(str, range(len(self.lines))))
        ids: list[str] = self.cells[self.position["id"]]
        if "" in ids:
            raise self.fault(ids.index(""), "id is missing")
        if re.fullmatch(r"(grand )?(total|sum)s?:?", ids[-1], re.IGNORECASE) and len(ids) > 2:
            size = self.integers("size")
            if size[-1] == size[:-1].sum():
                raise self.fault(-1, f"{quote(ids[-1])} is the sum of the rows above; remove it")
        return ids


def _whole_number(cell: str) -> int:
    """A number as a spreadsheet may have written it, unless that leaves its value in doubt."""
    if not cell:
        raise ValueError("is missing")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}([,.' \xa0\u202f]\d{3})+", cell):
        raise ValueError(f"{quote(cell)} is ambiguous: write it with no thousands separator")
    found = re.fullmatch(r"[-+]?\d{1,40}(?:[.,](\d{0,40}))?(?:[eE]\+?(\d{1,2}))?", cell)
    if not found or (value := Fraction(cell.replace(",", "."))).denominator != 1:
        raise ValueError(f"{quote(cell)} is not a whole number")
    if abs(value) >= 2**62:
        raise ValueError(f"{quote(cell)} overflows")
    # Spreadsheets round to 0.00E+00 in their scientific format, and to six digits from 1E+11 on.
    decimals, exponent = len(found[1] or ""), int(found[2] or 0)
    if exponent > decimals and (decimals == 2 or exponent >= 11):
        raise ValueError(f"{quote(cell)} may have been rounded: write it in full")
    return int(value)


def _read(file: InputFile, device: str | None) -> Trace:
    text = file.utf8().replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    header = _find_header(file.head_text)
    assert header
    table = _Table(text, header)
    if "gaps" in table.position:
        for row, cell in enumerate(table.cells[table.position["gaps"]]):
            if cell:
                raise table.fault(row, "the 'gaps' column is not supported; split the buffer")
    if "hint" in table.position:
        table.notes.append("the column 'hint' is ignored: it only guides minimalloc's search")

    end = table.integers("upper")
    if _key(header.cells[table.position["upper"]]) == "end":
        end = end + 1
        table.notes.append(
            "'end' is read as the last step, as in minimalloc; name the column 'upper' if it is "
            "the first step after the lifetime"
        )
    columns = {name: table.integers(name) for name in ("size", *_BLANK) if name in table.position}
    buffers = Buffers.of(table.ids(), None, start=table.integers("lower"), end=end, **columns)
    try:
        return Trace(buffers, name=file.name, source={"recorder": "csv"}, notes=tuple(table.notes))
    except RowError as error:
        raise table.fault(error.row, f"buffer {quote(error.name)}: {error.cause}") from None


READER = Reader("lifetime CSV", lambda file: _find_header(file.head_text) is not None, _read)
