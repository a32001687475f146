"""Reading a file: compression, encodings, limits, and which files a command needs."""

import gzip
import io
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import chardet
import ijson

from planner.core import progress
from planner.core.errors import InputError
from planner.core.units import format_bytes

StrPath = str | os.PathLike[str]

MAX_FILE_BYTES = 16 * 2**30
MAX_EXPANSION = 400  # gzip's own limit is about 1,000-fold, which only filler reaches
EXPANSION_ALLOWANCE = 8 * 2**20  # this much may expand by any factor

_TOO_LARGE = f"it is larger than the limit of {format_bytes(MAX_FILE_BYTES)}"
_HEAD_BYTES = 64 * 2**10
_CHUNK_BYTES = 4 * 2**20
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")

# For the command in progress, if any: what each file, known by device and inode, is to it.
_commands: list[dict[tuple[int, int], str]] = []


class _Metered(io.RawIOBase):
    """Enforces the size limit, reports progress and lets Ctrl-C in, a chunk at a time."""

    def __init__(self, raw: io.BufferedIOBase, gzipped: bool, advance: progress.Advance) -> None:
        self._stream = gzip.GzipFile(fileobj=raw) if gzipped else raw
        self._raw, self._advance = raw, advance
        self._count = self._stored = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._stream.readinto(memoryview(buffer)[:_CHUNK_BYTES])
        except EOFError:
            raise InputError(f"the gzip data is cut off after {self._count} bytes") from None
        except (zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"the gzip data is damaged near byte {self._count}: {error}") from None
        self._count += count
        stored = self._count if self._stream is self._raw else self._raw.tell()
        if self._count > MAX_FILE_BYTES:
            raise InputError(_TOO_LARGE)
        if self._count > EXPANSION_ALLOWANCE + stored * MAX_EXPANSION:
            raise InputError(f"it expands more than {MAX_EXPANSION}-fold, which is the limit")
        self._advance(stored - self._stored)
        self._stored = stored
        return count


class InputFile:
    """A file that may be gzipped, and whose text may be in Unicode or Windows-1252."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        # A pipe can be read only once, and recognising a format needs a second look.
        self._piped = None
        with self.path.open("rb") as stream:
            if not stream.seekable():
                self._piped = _Metered(stream, False, lambda _: None).readall()
        with self._raw() as raw:
            self._gzipped = raw.read(2) == b"\x1f\x8b"
            self.stored_bytes = raw.seek(0, os.SEEK_END)
        if self.stored_bytes > MAX_FILE_BYTES:
            raise InputError(_TOO_LARGE)

    def _raw(self) -> io.BufferedIOBase:
        return self.path.open("rb") if self._piped is None else io.BytesIO(self._piped)

    @property
    def name(self) -> str:
        """The file's name without its extensions."""
        return os.fsencode(Path(self.path.name.removesuffix(".gz")).stem).decode(errors="replace")

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """The decompressed bytes, as a stream."""
        description = f"Reading {self.path.name}"
        with self._raw() as raw, progress.task(description, self.stored_bytes) as advance:
            yield io.BufferedReader(_Metered(raw, self._gzipped, advance), _HEAD_BYTES)

    @cached_property
    def head(self) -> bytes:
        with self.open() as stream:
            return stream.read(_HEAD_BYTES)

    @cached_property
    def head_text(self) -> str:
        return _decoded(self.head)

    def json_fields(self) -> Iterator[tuple[str, Any]]:
        """The JSON keys near the start, at any depth, with their values; None for a container."""
        # Its compiled back end crashes on a number with thousands of digits.
        tokens = ijson.get_backend("python").basic_parse(self.head_text.encode(), buf_size=1024)
        with suppress(ijson.JSONError, ValueError, ArithmeticError):  # the head ends anywhere
            for (kind, key), (_, value) in pairwise(tokens):
                if kind == "map_key":
                    yield key, value

    @cached_property
    def json_keys(self) -> list[str]:
        return [key for key, _ in self.json_fields()]

    def utf8(self) -> bytes:
        """The whole text as UTF-8, with no byte-order mark."""
        protect(self.path)
        with self.open() as stream:
            return _decoded(b"".join(iter(lambda: stream.read(_CHUNK_BYTES), b""))).encode()


def _decoded(data: bytes) -> str:
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    return data.decode(found["encoding"] or "utf-8", errors="replace")


@contextmanager
def naming_file(path: StrPath) -> Iterator[None]:
    """Put the file's name in front of any complaint about it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except BrokenPipeError:
        raise  # its reader has had enough, which is no fault of the file
    except OSError as error:
        raise InputError(f"{path}: {(error.strerror or str(error)).lower()}") from None
    except RecursionError:
        raise InputError(f"{path}: its contents are nested too deeply") from None
    except MemoryError:
        raise InputError(f"{path}: there is not enough memory to hold it") from None


@contextmanager
def one_command() -> Iterator[None]:
    """Within it, no file that has been read or written may be replaced, by whatever name."""
    _commands.append({})
    try:
        yield
    finally:
        _commands.pop()


def protect(path: StrPath, role: str = "an input") -> None:
    """Say that the command in progress needs this file."""
    if _commands:
        with suppress(OSError):  # whoever opens it reports that
            if stat.S_ISREG((found := Path(path).stat()).st_mode):
                _commands[-1].setdefault((found.st_dev, found.st_ino), role)


def role_of(found: os.stat_result) -> str | None:
    """What a protected file is to the command in progress."""
    return _commands[-1].get((found.st_dev, found.st_ino)) if _commands else None
