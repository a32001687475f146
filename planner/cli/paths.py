"""The files that a command line means, and names for what is written about each."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

from planner.core.errors import InputError

_TRACE_SUFFIXES = {".json", ".csv", ".tsv", ".log", ".pickle", ".pkl", ".gz"}


def expand(argument: str) -> list[str]:
    """A folder means the traces in it, and a wildcard is expanded where the shell did not."""
    path = Path(argument).expanduser()
    if path.is_dir():
        found = [str(entry) for entry in path.iterdir() if _looks_like_trace(entry)]
        if not found:
            suffixes = " ".join(sorted(_TRACE_SUFFIXES))
            raise InputError(f"{argument}: this folder holds no trace file ({suffixes})")
        return sorted(found)
    if path.exists() or not re.search(r"[*?\[]", argument):
        return [str(path) if argument.startswith("~") else argument]
    found = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 (it may be absolute)
    if not found:
        raise InputError(f"{argument}: no file matches this pattern")
    return found


def _looks_like_trace(path: Path) -> bool:
    is_plan = ".plan" in path.suffixes
    hidden = path.name.startswith(".")
    return path.is_file() and path.suffix.lower() in _TRACE_SUFFIXES and not (hidden or is_plan)


def file_stems(names: Iterable[str]) -> list[str]:
    """Safe, distinct file names. A trace's name comes from its file, so it may hold anything."""
    stems: dict[str, str] = {}
    for name in names:
        stem = base = re.sub(r"[^\w.-]+", "_", name).strip(".")[:100] or "trace"
        copies = 1
        while stem.lower() in stems:
            copies += 1
            stem = f"{base}-{copies}"
        stems[stem.lower()] = stem
    return list(stems.values())
