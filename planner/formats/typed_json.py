"""Typed JSON documents: fast when the file is exact, forgiving or explicit when it is not."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from planner.core.errors import InputError, quote, suggest

T = TypeVar("T")

_PLACED_ERROR = re.compile(r"(?:JSON is malformed: )?(.*) \(byte (\d+)\)")  # msgspec's message


def parse(data: bytes, first_line: int = 1) -> Any:
    """Untyped JSON. A syntax error names its line."""
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError as error:
        fault = syntax_error(data, error, first_line)
    if b"NaN" in data or b"Infinity" in data:  # not JSON, but Python writes them; kept as text
        with suppress(ValueError):
            return msgspec.json.decode(json.dumps(json.loads(data, parse_constant=str)))
    raise fault


def syntax_error(data: bytes, error: msgspec.DecodeError, first_line: int = 1) -> InputError:
    if not data.strip():
        return InputError("the file is empty")
    if "truncated" in str(error):
        line = first_line + data.rstrip().count(b"\n")
        return InputError(f"line {line}: the JSON is cut off")
    found = _PLACED_ERROR.search(str(error))
    if not found:
        return InputError(f"invalid JSON: {error}")
    at = int(found[2])
    line, place = first_line + data.count(b"\n", 0, at), at - data.rfind(b"\n", 0, at)
    text = data[at : at + 20].partition(b"\n")[0].decode(errors="replace")
    return InputError(f"line {line}, column {place}: invalid JSON at {quote(text)}: {found[1]}")


def decode_exact(data: bytes, kind: type[T], format_name: str, newest_version: int) -> T | None:
    """One of our own files, or None unless it is exactly a `kind`."""
    try:
        document = msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError:
        return None
    header: Any = document
    _check_header(header.format, header.version, format_name, newest_version)
    return document


def decode(data: bytes, kind: type[T], format_name: str, newest_version: int) -> T:
    """One of our own files, however it was saved."""
    if (document := decode_exact(data, kind, format_name, newest_version)) is not None:
        return document

    loose = parse(data)
    if not isinstance(loose, dict):
        raise InputError(f"expected a JSON object with format {format_name!r}")
    # A file of another kind or a later version is reported as that, not by its first odd field.
    header = {_field_name(key): value for key, value in loose.items()}
    _check_header(header.get("format"), header.get("version"), format_name, newest_version)
    try:
        return msgspec.convert(_tidy(loose, inspect.type_info(kind), ""), kind, strict=False)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).replace("`", "").partition(" - at $.")
        raise InputError(f"{place or 'top level'}: {cause[0].lower()}{cause[1:]}") from None


def _check_header(name: object, version: object, format_name: str, newest: int) -> None:
    if name is None:
        raise InputError(f'unknown format: this JSON has no "format": "{format_name}" field')
    if str(name).strip().lower() != format_name:
        raise InputError(f"format: expected {format_name!r}, but this is {quote(name)}")
    if version is None:
        raise InputError(f'top level: "version" is missing; the current one is {newest}')
    if str(version).removesuffix(".0") not in map(str, range(1, newest + 1)):
        raise InputError(
            f"version: {quote(version)} is not one that this release reads (up to {newest})"
        )


def _field_name(key: str) -> str:
    return re.sub(r"[ -]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key.strip())).lower()


def _tidy(value: Any, kind: inspect.Type, place: str) -> Any:
    """Undo what editors and exporters do: other letter case in keys, and numbers for names."""
    if isinstance(kind, inspect.UnionType):
        wanted = [option for option in kind.types if not isinstance(option, inspect.NoneType)]
        return _tidy(value, wanted[0], place) if len(wanted) == 1 else value
    if isinstance(kind, inspect.StructType) and isinstance(value, dict):
        return _tidy_object(value, kind.fields, place)
    if isinstance(kind, inspect.ListType | inspect.VarTupleType) and isinstance(value, list):
        return [_tidy(item, kind.item_type, f"{place}[{i}]") for i, item in enumerate(value)]
    if isinstance(kind, inspect.StrType) and type(value) in (int, float):
        return str(value).removesuffix(".0")
    if isinstance(kind, inspect.IntType) and type(value) in (str, float):
        return _whole_number(value, place)
    return value


def _tidy_object(
    value: dict[str, Any], fields: Iterable[inspect.Field], place: str
) -> dict[str, Any]:
    known = {field.encode_name: field for field in fields}
    tidied: dict[str, Any] = {}
    for key, item in value.items():
        name = key if key in known else _field_name(key)
        where = place or "top level"
        if name not in known:
            raise InputError(f"{where}: unknown field {quote(key)}; {suggest(key, known)}")
        if name in tidied:
            raise InputError(f"{where}: the field {name!r} is given twice")
        if item is not None or known[name].required:
            tidied[name] = _tidy(item, known[name].type, f"{place}.{name}".lstrip("."))
    return tidied


def _whole_number(value: str | float, place: str) -> int:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?\d{1,30}(\.0{1,2})?\s*", value):
        return int(value.partition(".")[0])
    raise InputError(f"{place}: {quote(value)} is not a plain whole number")


def encode(document: msgspec.Struct, tables: Iterable[str]) -> bytes:
    """Compact JSON with each row of the named lists on a line of its own, so that diffs read."""
    encoder = msgspec.json.Encoder()
    lines = []
    for field in msgspec.structs.fields(document):
        value = getattr(document, field.name)
        if not field.required and (value is None or value in ([], {})):
            continue
        if field.name in tables and value:
            text = b"[\n" + encoder.encode_lines(value)[:-1].replace(b"\n", b",\n") + b"\n]"
        else:
            text = encoder.encode(value)
        lines.append(b'"%s":%s' % (field.encode_name.encode(), text))
    return b"{" + b",\n".join(lines) + b"}\n"
