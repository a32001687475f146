"""Reading and writing bytes: compression, encodings, limits, and whole-or-nothing output."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from secrets import token_hex
from typing import Any, BinaryIO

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
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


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
    """A file that may be gzipped, and whose text may be in any Unicode encoding."""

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
        return Path(self.path.name.removesuffix(".gz")).stem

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
        return self.head.decode(self._encoding, errors="replace")

    @cached_property
    def _encoding(self) -> str:
        for mark, encoding in _MARKS.items():
            if self.head.startswith(mark):
                return encoding
        zeros = [byte == 0 for byte in self.head[:4]]
        if zeros == [False, True, False, True]:
            return "utf-16-le"
        return "utf-16-be" if zeros == [True, False, True, False] else "utf-8"

    def utf8(self) -> bytes:
        """The whole text as UTF-8, with no byte-order mark."""
        with self.open() as stream:
            data = b"".join(iter(lambda: stream.read(_CHUNK_BYTES), b""))
        if self._encoding == "utf-8" and data.isascii():
            return data
        try:
            return data.decode(self._encoding).encode()
        except UnicodeDecodeError as error:
            if self._encoding != "utf-8":
                raise InputError(f"byte {error.start} is not valid {self._encoding}") from None
            return data.decode("cp1252", errors="replace").encode()  # as Windows programs save


@contextmanager
def naming_file(path: StrPath) -> Iterator[None]:
    """Put the file's name in front of any complaint about it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {(error.strerror or str(error)).lower()}") from None
    except RecursionError:
        raise InputError(f"{path}: its contents are nested too deeply") from None
    except MemoryError:
        raise InputError(f"{path}: there is not enough memory to hold it") from None


@contextmanager
def writing_whole(path: StrPath) -> Iterator[BinaryIO]:
    """A stream whose bytes reach `path` only if the block finishes."""
    with naming_file(path):
        if Path(path).exists() and not Path(path).is_file():  # such as /dev/stdout
            with Path(path).open("wb") as stream:
                yield stream
            return
        target = Path(path).resolve()
        if blocking := next((folder for folder in target.parents if folder.is_file()), None):
            raise InputError(f"{blocking.name} is a file, not a folder")
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{token_hex(8)}.partial")
        try:
            with partial.open("xb") as stream:
                yield stream
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def write_whole(path: StrPath, data: bytes) -> None:
    """Write all of `data` or nothing, gzipped if the name ends in .gz."""
    with writing_whole(path) as stream:
        stream.write(gzip.compress(data, 6, mtime=0) if str(path).endswith(".gz") else data)
