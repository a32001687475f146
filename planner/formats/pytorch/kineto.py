"""The JSON that `torch.profiler` exports, in Chrome's trace format."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from planner.core.errors import InputError
from planner.formats import typed_json
from planner.formats.files import InputFile

T = TypeVar("T")

# A field's text, which ends at the quote before the next field. It never takes in another field.
_RAW_NAME = re.compile(rb'(":[ \t]*)"((?:[^"\n]|"(?!:))*?)"(?=\s*(?:,\s*"[^"\n]*"\s*:|\}))')


class Event(msgspec.Struct, gc=False):
    """Loosely typed, because most events are of no use here and must not get in the way."""

    name: Any = None
    cat: Any = None
    pid: Any = None
    tid: Any = None
    ts: Any = None
    dur: Any = 0
    args: msgspec.Raw = msgspec.Raw(b"{}")


class Profile(msgspec.Struct, rename="camel"):
    trace_events: list[Event]
    device_properties: Any = None


def _is_bare_list(file: InputFile) -> bool:
    """Chrome's older form is the list of events alone."""
    return file.head_text.lstrip().startswith("[")


def is_profile(file: InputFile) -> bool:
    marks = ("ph",) if _is_bare_list(file) else ("traceEvents", "deviceProperties")
    return not set(file.json_keys).isdisjoint(marks)


def read_profile(file: InputFile) -> Profile:
    return read_profile_with_notes(file)[0]


def read_profile_with_notes(file: InputFile) -> tuple[Profile, list[str]]:
    if not _is_bare_list(file):
        return decode_foreign(file.utf8(), Profile)
    events, notes = decode_foreign(file.utf8(), list[Event])
    return Profile(events), notes


def decode_foreign(data: bytes, kind: type[T]) -> tuple[T, list[str]]:
    """JSON that PyTorch wrote, whose other fields are ignored; and a note if it needed repair.

    PyTorch puts labels and paths between quotes as they are. Only those are escaped, and the
    parser stays strict, so a file with any other damage is refused.
    """
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(data, type=kind, strict=False), []
    data = _RAW_NAME.sub(lambda name: name[1] + msgspec.json.encode(name[2].decode()), data)
    try:
        document = msgspec.json.decode(data, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise _misfit(error, "") from None
    except msgspec.DecodeError as error:
        raise typed_json.syntax_error(data, error) from None
    return document, ["its names are not escaped, so the JSON was repaired"]


def _misfit(error: msgspec.DecodeError, within: str) -> InputError:
    cause, _, place = str(error).replace("`", "").partition(" - at $")
    return InputError(f"{(within + place).lstrip('.') or 'top level'}: {cause}")


def typed_events(
    profile: Profile, field: str, values: tuple[str, ...], arguments: type[T]
) -> Iterator[tuple[Event, T]]:
    """The events whose `field` is one of `values`, with checked times and arguments."""
    decoder = msgspec.json.Decoder(arguments, strict=False)
    for index, event in enumerate(profile.trace_events):
        if str(getattr(event, field)).strip() in values:
            place = f"traceEvents[{index}]"
            event.ts, event.dur = _time(event.ts, f"{place}.ts"), _time(event.dur, f"{place}.dur")
            try:
                yield event, decoder.decode(event.args)
            except msgspec.DecodeError as error:
                raise _misfit(error, f"{place}.args") from None


def _time(value: Any, place: str) -> float:
    try:
        if abs(microseconds := float(value)) < 1e17:
            return microseconds
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{place}: expected a time in microseconds")
