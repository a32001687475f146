"""The files that a command line means, and names for what is written about each."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from planner.core.errors import InputError
from planner.formats.files import naming_file

_TRACE_SUFFIXES = {".json", ".csv", ".tsv", ".log", ".pickle", ".pkl", ".gz"}


def expand(argument: str) -> list[str]:
    """A folder means the traces in it, and a wildcard is expanded where the shell did not."""
    with naming_file(argument):
        return _expand(argument)


def _expand(argument: str) -> list[str]:
    path = Path(os.path.expanduser(argument))  # noqa: PTH111 (Path's raises for an unknown user)
    if path.is_dir():
        found = [str(entry) for entry in path.iterdir() if _looks_like_trace(entry)]
        if not found:
            suffixes = " ".join(sorted(_TRACE_SUFFIXES))
            raise InputError(f"this folder holds no trace file ({suffixes})")
        return sorted(found)
    if path.exists() or not re.search(r"[*?\[]", argument):
        return [str(path) if argument.startswith("~") else argument]
    found = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 (it may be absolute)
    if not found:
        raise InputError("no file matches this pattern")
    return found


def _looks_like_trace(path: Path) -> bool:
    is_plan = ".plan" in path.suffixes
    hidden = path.name.startswith(".")
    return path.is_file() and path.suffix.lower() in _TRACE_SUFFIXES and not (hidden or is_plan)


def file_stems(names: Iterable[str]) -> list[str]:
    """Safe, distinct file names. A trace's name comes from its file, so it may hold anything."""
    stems: dict[str, str] = {}
    for name in names:
        safe = re.sub(r"[^\w.-]+", "_", name).strip(".")[:100]
        stem = base = safe.encode()[:200].decode(errors="ignore") or "trace"
        copies = 1
        while stem.lower() in stems:
            copies += 1
            stem = f"{base}-{copies}"
        stems[stem.lower()] = stem
    return list(stems.values())
