"""Detects the encoding of user files and decodes them."""

import codecs
import io
import json
import logging
from collections.abc import Callable, Iterator
from itertools import chain
from typing import IO, Any

from charset_normalizer import from_bytes

from relufy.errors import UserError

WINDOWS_1252 = "cp1252"  # Excel and Notepad call this encoding "ANSI" in Western Europe and the Americas.
log = logging.getLogger(__name__)


def detect_encoding(start: bytes, name: str, whole: bool = True) -> str:
    """Detect the encoding of a file from its first bytes, `start`. `whole` says that they are the entire file.

    Statistical detection runs only on invalid Unicode, because it mistakes some UTF-8 for UTF-16 or Windows-1252.
    """
    encoding = json.detect_encoding(start)
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(start, whole)
    except UnicodeDecodeError as error:
        if encoding != "utf-8" or not from_bytes(start, cp_isolation=[WINDOWS_1252]):
            raise not_text_error(name, error.reason) from error
        return WINDOWS_1252
    if text.count("\0") > 1 + len(text) // 100:
        raise not_text_error(name, "it is full of NULs")
    return encoding


def decode(content: bytes, name: str) -> str:
    if (encoding := detect_encoding(content, name)) == WINDOWS_1252:
        log.warning(f"{name} is not UTF-8, so it is read as Windows-1252.")
    return content.decode(encoding)


def open_text(file: io.BufferedReader, block_bytes: int, name: str, on_windows_1252: Callable[[], None]) -> IO[str]:
    """Decode a file lazily, so that a huge file costs only as much as is read from it."""
    return io.TextIOWrapper(
        io.BufferedReader(_Utf8Reader(_decode_blocks(file, block_bytes, name, on_windows_1252))), "utf-8"
    )


def _decode_blocks(file: io.BufferedReader, size: int, name: str, on_windows_1252: Callable[[], None]) -> Iterator[str]:
    """Yield decoded blocks. ASCII is valid in UTF-8 and Windows-1252, so the first non-ASCII block decides."""
    # Each block extends to the end of its line, because a trailing "é" could be the first byte of a UTF-8 character.
    for block in (blocks := iter(lambda: file.read(size) + file.readline(size), b"")):
        if (encoding := detect_encoding(block, name, whole=not file.peek(1))) == WINDOWS_1252:
            on_windows_1252()
        if encoding == "utf-8" and block.isascii():
            yield block.decode()
        else:
            yield from codecs.iterdecode(chain([block], blocks), encoding)


class _Utf8Reader(io.RawIOBase):
    def __init__(self, texts: Iterator[str]) -> None:
        self._texts = texts
        self._pending = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (count := self._pending.readinto(buffer)):
            self._pending = io.BytesIO(next(self._texts, "").encode())
        return count or self._pending.readinto(buffer)


def not_text_error(name: str, reason: str) -> UserError:
    return UserError(f"{name} is not UTF-8, UTF-16 or Windows-1252 text ({reason}). Save it as UTF-8.")
