"""Parses and formats token counts and byte sizes."""

import operator
import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import takewhile

from relufy.errors import UserError

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def parse_count(text: str | int) -> int:
    """Parse a token count such as `4096`, `500k`, `1.5M` or `30B`."""
    match = re.fullmatch(r"(\d+(?:_\d+)*(?:\.\d+)?) ?([kmbt]?)", str(text).strip().lower())
    count = Decimal(match[1]) * _UNITS[match[2]] if match else Decimal(0)
    if count < 2 or count != int(count):
        raise UserError(f"'{text}' is not a count of two tokens or more. Write it like 4096, 500k or 30B.")
    if count > 10**18:
        raise UserError(f"{count:.1e} tokens is more than any dataset holds.")
    return int(count)


def parse_size(text: str | int) -> int:
    """Parse a size in bytes, given as a plain number or like `500MB`, `8GB` or `7.5GiB`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(text).strip().lower())
    if not match:
        raise UserError(f"'{text}' is not a size. Write it like 500MB, 8GB or 7.5GiB.")
    return int(Decimal(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def size_text(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def common_prefix(ours: Iterable[object], theirs: Iterable[object]) -> int:
    """Return the length of the common prefix of two sequences, such as token ids or strings."""
    return sum(takewhile(bool, map(operator.eq, ours, theirs)))
