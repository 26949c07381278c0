"""The user's cache. A key covers all that decides an entry's contents, and an entry is verified whenever it is read.

The cache is optional: one that is damaged, deleted or read-only costs only time.
"""

import json
import os
import zlib
from contextlib import suppress
from functools import partial, reduce
from pathlib import Path
from uuid import uuid4

from relufy.output import sync

SEAL = "checksums.json"
CHECKSUM_BYTES = 1 << 18  # This much is read at a time, which stays in a core's cache.


def cache_folder() -> Path:
    """It may not exist, or be writable. Raises OSError for a user who has no home, as in some containers."""
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "relufy"
    except RuntimeError as error:
        raise FileNotFoundError("This user has no home folder.") from error


def read_entry(kind: str | Path, key: str) -> bytes | None:
    """Return what `write_entry` stored, or None if it is missing or damaged.

    `kind` is the name of a folder in the cache, or the path of one elsewhere.
    """
    try:
        stored = (_folder_of(kind) / key).read_bytes()
    except OSError:
        return None
    return stored[4:] if stored[:4] == _header(key, stored[4:]) else None


def write_entry(kind: str | Path, key: str, content: bytes) -> None:
    with suppress(OSError):
        (folder := _folder_of(kind)).mkdir(parents=True, exist_ok=True)
        draft = folder / f"{key}.{uuid4().hex}.partial"
        try:
            draft.write_bytes(_header(key, content) + content)
            draft.replace(folder / key)
        finally:
            draft.unlink(missing_ok=True)


def seal(folder: Path) -> None:
    """Record the checksums of a folder's files, for `is_intact`, and flush them all to the disk."""
    (folder / SEAL).write_text(json.dumps(_checksums(folder)))
    sync(filter(Path.is_file, folder.rglob("*")))


def is_intact(folder: Path) -> bool:
    """Return whether the folder holds exactly the files that it was sealed with."""
    try:
        return json.loads((folder / SEAL).read_bytes()) == _checksums(folder)
    except (OSError, ValueError):
        return False


def checksum(path: Path) -> int:
    """Return the file's CRC-32. It is read and not mapped, so that it does not count toward the process's memory."""
    with path.open("rb", buffering=0) as file:
        return reduce(lambda crc, part: zlib.crc32(part, crc), iter(partial(file.read, CHECKSUM_BYTES), b""), 0)


def _folder_of(kind: str | Path) -> Path:
    return kind if isinstance(kind, Path) else cache_folder() / kind


def _checksums(folder: Path) -> dict[str, int]:
    files = (each for each in folder.rglob("*") if each.is_file() and each != folder / SEAL)
    return {file.relative_to(folder).as_posix(): checksum(file) for file in files}


def _header(key: str, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(4)
