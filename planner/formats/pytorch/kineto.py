"""The JSON that `torch.profiler` exports, in Chrome's trace format."""

from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from planner.core.errors import InputError
from planner.formats import typed_json
from planner.formats.files import InputFile

T = TypeVar("T")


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
    """JSON that PyTorch wrote, whose other fields are ignored; and a note if it needed repair."""
    try:
        return msgspec.json.decode(data, type=kind, strict=False), []
    except msgspec.ValidationError as error:
        raise _misfit(error, "") from None
    except msgspec.DecodeError as error:
        fault = typed_json.syntax_error(data, error)
        # PyTorch writes names and paths without escaping them. Any other damage is refused.
        is_whole = data.rstrip().endswith((b"}", b"]"))
        if not is_whole or not typed_json.is_in_string(data, error):
            raise fault from None

    import json_repair

    try:
        repaired = json_repair.loads(data.decode(), skip_json_loads=True)
        document = msgspec.json.decode(msgspec.json.encode(repaired), type=kind, strict=False)
    except ValueError:
        raise fault from None
    return document, [f"its names are not escaped, so the JSON was repaired ({fault})"]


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
