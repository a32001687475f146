"""Choosing one device of a recording that may hold the host's memory too."""

from collections.abc import Mapping

from planner.core.errors import InputError, quote
from planner.core.units import format_bytes

HOST = "cpu"


def choose_device(peaks: Mapping[str, int], wanted: str | None) -> tuple[str, list[str]]:
    """The device asked for, or else the accelerator with the highest peak; and any note."""
    if wanted is not None and wanted not in peaks:
        raise InputError(f"it has no device {quote(wanted)}, only {', '.join(map(quote, peaks))}")
    device = wanted or max(peaks, key=lambda name: (name != HOST, peaks[name]))
    others = ", ".join(f"{d} ({format_bytes(peak)})" for d, peak in peaks.items() if d != device)
    if wanted is not None or not others:
        return device, []
    return device, [f"using {device} ({format_bytes(peaks[device])}); --device picks {others}"]


def default_alignment(device: str) -> int:
    return 1 if device == HOST else 512
