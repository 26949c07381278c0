"""Canonicalizes JSON string escapes: `ó` can also be written `\\u00f3`, and `/` can be written `\\/`.

A grammar has one spelling for each character, so the model's escapes are rewritten to it before matching. Every
spelling is then valid wherever its character is: in a key, an enum, a pattern or a format. The reply itself keeps the
model's spelling.
"""

import json
import re
from typing import NamedTuple

from relufy.engine.grammar.syntax import quoted

CONTINUATIONS = b'"\\/bfnrtu0123456789acdeABCDEF'  # The bytes that can continue an escape sequence.
_QUOTE, _BACKSLASH = b'"\\'
_PAIR = rb"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_ESCAPE = re.compile(rb'\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}|' + _PAIR)
# The lowest and highest escape of each form. Completing a partial escape with their suffixes gives its range.
_EXTREMES = (rb"\u0000", rb"\ud7ff"), (rb"\ue000", rb"\uffff"), (rb"\ud800\udc00", rb"\udbff\udfff")


class Lexer(NamedTuple):
    """The lexical state of a partial JSON text."""

    in_string: bool = False
    escape: bytes = b""  # The bytes of an incomplete escape sequence.
    enabled: bool = True

    def read(self, data: bytes) -> tuple[bytes, "Lexer"] | None:
        """Return the canonical spelling of `data` and the next state, or None if it contains an invalid escape."""
        if not self.enabled:
            return data, self
        in_string = self.in_string
        escape = self.escape
        canonical = bytearray()
        for byte in data:
            if escape or (in_string and byte == _BACKSLASH):
                if _ESCAPE.fullmatch(escape := escape + bytes([byte])):
                    canonical += spelling(_code_point(escape))
                    escape = b""
                elif not code_points(escape):
                    return None
            else:
                canonical += spelling(byte) if in_string and byte == 0x7F else bytes([byte])
                in_string ^= byte == _QUOTE
        return bytes(canonical), Lexer(in_string, escape)


def spelling(code_point: int) -> bytes:
    return quoted(chr(code_point))[1:-1].encode()


def code_points(escape: bytes) -> list[range]:
    """Return the ranges of code points that an incomplete escape can still encode."""
    start, found = escape.lower(), []
    for lowest, highest in _EXTREMES:
        low = max(lowest, start + (rb"\u0000" + lowest[6:])[len(start) :])
        high = min(highest, start + (rb"\uffff" + highest[6:])[len(start) :])
        if all(each.startswith(start) and _ESCAPE.fullmatch(each) for each in (low, high)) and low <= high:
            found.append(range(_code_point(low), _code_point(high) + 1))
    return found


def _code_point(escape: bytes) -> int:
    return ord(json.loads(b'"%s"' % escape))
