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


def is_profile(file: InputFile) -> bool:
    head = file.head_text.lstrip()
    if head.startswith("["):  # Chrome's older form: the list of events alone
        return head[1:].lstrip().startswith("{") and '"ph"' in head
    return head.startswith("{") and ('"traceEvents"' in head or '"deviceProperties"' in head)


def read_profile(file: InputFile) -> Profile:
    if file.head_text.lstrip().startswith("["):
        return Profile(decode_foreign(file.utf8(), list[Event]))
    return decode_foreign(file.utf8(), Profile)


def decode_foreign(data: bytes, kind: type[T]) -> T:
    """JSON that another program wrote, whose other fields are ignored."""
    try:
        return msgspec.json.decode(data, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise _misfit(error, "") from None
    except msgspec.DecodeError as error:
        raise typed_json.syntax_error(data, error) from None


def _misfit(error: msgspec.DecodeError, within: str) -> InputError:
    cause, _, place = str(error).replace("`", "").partition(" - at $")
    return InputError(f"{(within + place).lstrip('.') or 'top level'}: {cause}")


def typed_events(
    profile: Profile, field: str, values: tuple[str, ...], arguments: type[T]
) -> Iterator[tuple[Event, T]]:
    """The events whose `field` is one of `values`, with checked times and arguments."""
    decoder = msgspec.json.Decoder(arguments, strict=False)
    for index, event in enumerate(profile.trace_events):
        if getattr(event, field) in values:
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
