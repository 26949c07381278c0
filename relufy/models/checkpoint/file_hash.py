"""The SHA-256 of a file. It is computed once, and then remembered for as long as the file's stamp stays the same."""

import hashlib
import os
import time
from functools import cache
from pathlib import Path

from relufy.cache import read_entry, write_entry

_KIND = "hashes"
REMEMBERED_BYTES = 1 << 26  # A smaller file is hashed in a moment, so each process does that for itself.
# Some file systems keep times in steps of two seconds. A file that was written in this step may change unnoticed.
SETTLED_SECONDS = 2

Stamp = tuple[int, int, int, int]


def stamp_of(path: Path) -> Stamp:
    """Return values that change whenever the file is written or replaced."""
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def file_hash(path: Path) -> str:
    return _hash(path.resolve(), stamp_of(path))


@cache
def _hash(path: Path, stamp: Stamp) -> str:
    key, heading = hashlib.sha256(os.fsencode(path)).hexdigest()[:32], f"{stamp} ".encode()
    if (stored := read_entry(_KIND, key)) and stored.startswith(heading):
        return stored.removeprefix(heading).decode()
    _, size, *times = stamp
    settled = time.time() - max(times) / 1e9 >= SETTLED_SECONDS
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if settled and size >= REMEMBERED_BYTES:
        write_entry(_KIND, key, heading + found.encode())
    return found
