"""From a user's bytes to text."""

import codecs
import json
import logging

from charset_normalizer import from_bytes

from relufy.errors import UserError

WESTERN = "cp1252"  # Excel and Notepad call it ANSI, in western Europe and the Americas.
log = logging.getLogger(__name__)


def encoding_of(start: bytes, name: str, whole: bool = True) -> str:
    """Return the encoding of a file that begins with `start`, which may be the `whole` of it.

    Valid Unicode is never put to a statistical guess, which takes some UTF-8 for UTF-16 or Windows-1252.
    """
    encoding = json.detect_encoding(start)
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(start, whole)
    except UnicodeDecodeError as error:
        if encoding != "utf-8" or not from_bytes(start, cp_isolation=[WESTERN]):
            raise not_text(name, error.reason) from error
        return WESTERN
    if text.count("\0") > 1 + len(text) // 100:
        raise not_text(name, "it is full of NULs")
    return encoding


def decode(content: bytes, name: str) -> str:
    if (encoding := encoding_of(content, name)) == WESTERN:
        log.warning(f"{name} is not UTF-8, so it is read as Windows-1252.")
    return content.decode(encoding)


def not_text(name: str, reason: str) -> UserError:
    return UserError(f"{name} is not UTF-8, UTF-16 or Windows-1252 text ({reason}). Save it as UTF-8.")
