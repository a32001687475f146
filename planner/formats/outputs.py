"""Writing files: whole or not at all, and never over something that the same command needs."""

import gzip
import io
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO

from planner.core.errors import InputError
from planner.formats.files import StrPath, naming_file, protect, role_of

_MOST_LINKS = 40  # as many as Linux follows


def check_output(path: StrPath) -> None:
    """Raise what writing to `path` would, so that a command can fail before its long work."""
    with naming_file(path):
        _existing(Path(path))


def _existing(path: Path) -> os.stat_result | None:
    """What is there now, provided that it may be replaced."""
    if blocking := next((folder for folder in path.parents if folder.is_file()), None):
        raise InputError(f"{blocking.name} is a file, not a folder")
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    if role := role_of(found):
        raise InputError(f"writing there would overwrite {role} of this command")
    if stat.S_ISDIR(found.st_mode):
        raise InputError("it is a folder")
    if _descriptor(path) is None and not os.access(path, os.W_OK):
        raise InputError("permission denied")
    return found


def _descriptor(path: Path) -> int | None:
    """The open file that a name such as /dev/stdout stands for."""
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def write_whole(path: StrPath, data: bytes) -> None:
    """Write all of `data` or nothing, gzipped if the name ends in .gz."""
    target = Path(path)
    if target.name.endswith(".gz"):
        data = gzip.compress(data, 6, mtime=0)
    with naming_file(path):
        old = _existing(target)
        if (descriptor := _descriptor(target)) is not None:
            # Opened again by name, a file that the shell appends to would be emptied.
            sys.stdout.flush()
            with os.fdopen(descriptor, "wb", closefd=False) as stream:
                stream.write(data)
            return
        if old is None or _can_be_swapped(target.resolve(), old):
            _swap_in(target.resolve(), data, old)
        else:
            target.write_bytes(data)
    protect(path, "another output")


def _can_be_swapped(target: Path, old: os.stat_result) -> bool:
    """A pipe, a device and a file with a second name would not be what they were."""
    return stat.S_ISREG(old.st_mode) and old.st_nlink == 1 and os.access(target.parent, os.W_OK)


def _swap_in(target: Path, data: bytes, old: os.stat_result | None) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{token_hex(8)}.partial")
    try:
        mode = 0o666 if old is None else 0o600
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
            stream.write(data)
        if old is not None:
            with suppress(PermissionError):  # only root may give a file away
                os.chown(partial, -1, old.st_gid)
                os.chown(partial, old.st_uid, -1)
            partial.chmod(stat.S_IMODE(old.st_mode))
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def writing_whole(path: StrPath) -> Iterator[BinaryIO]:
    """A stream whose bytes reach `path` only if the block finishes."""
    stream = io.BytesIO()
    yield stream
    write_whole(path, stream.getvalue())
