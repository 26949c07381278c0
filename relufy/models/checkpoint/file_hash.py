"""Computes the SHA-256 of a file, and caches it for as long as the file's inode, size and timestamps are unchanged."""

import hashlib
import os
import time
from functools import cache
from pathlib import Path

from relufy.cache import read_entry, write_entry

_KIND = "hashes"
MIN_CACHED_BYTES = 1 << 26  # Smaller files hash quickly, so their hashes are cached only within a process.
# Some file systems store timestamps at two-second resolution, so a file written more recently may change undetected.
TIMESTAMP_RESOLUTION_SECONDS = 2

Stamp = tuple[int, int, int, int]


def file_stamp(path: Path) -> Stamp:
    """Return values that change whenever the file is written or replaced."""
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def file_hash(path: Path) -> str:
    return _hash(path.resolve(), file_stamp(path))


@cache
def _hash(path: Path, stamp: Stamp) -> str:
    key = hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
    heading = f"{stamp} ".encode()
    if (stored := read_entry(_KIND, key)) and stored.startswith(heading):
        return stored.removeprefix(heading).decode()
    _, size, *times = stamp
    settled = time.time() - max(times) / 1e9 >= TIMESTAMP_RESOLUTION_SECONDS
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if settled and size >= MIN_CACHED_BYTES:
        write_entry(_KIND, key, heading + found.encode())
    return found
