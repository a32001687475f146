"""Byte counts and durations, as people type and read them."""

import re
from fractions import Fraction

from planner.core.errors import InputError, quote

MAX_BYTES = 2**60  # leaves int64 room for rounding and for the sum of any two

_UNITS: dict[str, int | Fraction] = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgtp", start=1):
    _UNITS |= {_prefix: 1024**_power, f"{_prefix}ib": 1024**_power, f"{_prefix}b": 1000**_power}

_QUANTITY = re.compile(r"(\d{1,30}\.?\d{0,30}|\.\d{1,30})(e\+?\d{1,2})?\s*([a-z%]*)")


def parse_bytes(text: float | str) -> int:
    """Read `4096`, `6GiB` or `1.5 GB`."""
    return int(parse_quantity(text, shares=False)[0])


def parse_quantity(text: float | str, shares: bool) -> tuple[Fraction, bool]:
    """Bytes or, where `shares` allows it, a share such as `50%`; and whether it is a share."""
    if isinstance(text, float) and 1024 <= text <= MAX_BYTES:  # a smaller one may mean a share
        return Fraction(text), False
    match = _QUANTITY.fullmatch(str(text).strip().lower().replace("_", ""))
    if match and shares and match[3] == "%":
        return Fraction(match[1] + (match[2] or "")) / 100, True
    examples = "4096, 512MiB or 6GiB" + (", or a share such as 50%" if shares else "")
    if not match or match[3] not in _UNITS:
        raise InputError(f"{quote(text)} is not a size: write it like {examples}")
    count = Fraction(match[1] + (match[2] or "")) * _UNITS[match[3]]
    if match[3] in ("", "b") and count.denominator != 1:
        raise InputError(f"{quote(text)} is not a whole number of bytes: write it like {examples}")
    return Fraction(within_limit(count, text)), False


def within_limit(count: Fraction, text: object) -> int:
    if count > MAX_BYTES:
        raise InputError(f"{quote(text)} is above the limit of {format_bytes(MAX_BYTES)}")
    return int(count)


def format_bytes(count: float) -> str:
    if abs(count) < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB"):
        count /= 1024
        if abs(count) < 1024:
            return f"{count:.2f} {unit}"
    return f"{count / 1024:.2f} EiB"


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.0f} ms" if seconds >= 0.1 else f"{seconds * 1e3:.1f} ms"


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
