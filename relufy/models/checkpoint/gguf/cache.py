"""Stores the checkpoint unpacked from a GGUF file in the user's cache, or in a temporary folder as a fallback.

Entries are keyed by the file's content hash. Each holds the sealed checkpoint and a list of the source files that it
has been used for.
"""

import atexit
import hashlib
import json
import logging
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from relufy.cache import cache_folder, is_intact, seal
from relufy.errors import JobStopped, UserError
from relufy.models.checkpoint.file_hash import Stamp, file_hash, file_stamp
from relufy.models.checkpoint.gguf.parts import parts_of

CACHE_VERSION = 4  # Increment this whenever the same file would unpack to a different result.
UNUSED_DAYS = 30
CHECKPOINT, SOURCES, WARNINGS = "checkpoint", "sources.json", "warnings.json"
TEMPORARY_PREFIX = "relufy-gguf-"
log = logging.getLogger(__name__)

# Maps (file, key) to the checkpoint that this process has verified, and the stamps of its files at that time.
_verified: dict[tuple[Path, str], tuple[Path, dict[Path, Stamp]]] = {}
_verifying = threading.Lock()


def unpacked(name: str) -> str:
    """Return the checkpoint folder for a GGUF file, unpacking the file first if the folder is missing or corrupt."""
    file = Path(name).absolute()
    key = _key_of(file)
    with _verifying:
        if known := _verified.get((file, key)):
            folder, stamps = known
            if stamps and stamps == _stamps(folder):
                return str(folder)
        folder = _find_or_unpack(file, key)
        _verified[file, key] = folder, _stamps(folder)
    if not known:
        for warning in json.loads((folder / WARNINGS).read_bytes()):
            log.warning(f"{file.name} {warning}")
    return str(folder)


def _key_of(file: Path) -> str:
    return _key(" ".join(file_hash(each.resolve()) for each in parts_of(file)))


@cache
def _key(content_hash: str) -> str:
    versions = CACHE_VERSION, *map(version, ("gguf", "tokenizers", "transformers"))
    return hashlib.sha256(f"{content_hash} {versions}".encode()).hexdigest()[:32]


def _stamps(folder: Path) -> dict[Path, Stamp]:
    with suppress(OSError):
        return {file: file_stamp(file) for file in folder.iterdir()}
    return {}


def _find_or_unpack(file: Path, key: str) -> Path:
    try:
        return _checkpoint_in(cache_folder() / "gguf" / key, file)
    except OSError as error:
        reason = error.strerror or str(error).rstrip(".")
    log.warning(f"The cache cannot be written ({reason}), so each run unpacks {file.name} into a temporary folder.")
    try:
        return _checkpoint_in(_temporary_folder()[0] / key, file)
    except OSError as error:
        raise JobStopped(
            f"Cannot unpack {file} into a temporary folder either: {error.strerror}. Set XDG_CACHE_HOME to a writable "
            "folder with room for two bytes per weight."
        ) from error


def _checkpoint_in(entry: Path, file: Path) -> Path:
    """Return the entry's checkpoint, creating it if needed. Reading takes no lock, so a read-only cache works."""
    if not is_intact(folder := entry / CHECKPOINT):
        entry.parent.mkdir(parents=True, exist_ok=True)
        _prune(entry.parent)
        with _lock_of(entry):
            if not is_intact(folder):  # Another process may have created it while this one waited for the lock.
                _create_entry(entry, file)
    with suppress(OSError), _lock_of(entry).acquire(blocking=False):
        _record_use(entry, file)
    return folder


def _create_entry(entry: Path, file: Path) -> None:
    # This is imported lazily because it imports transformers, which running an export does not need.
    from relufy.models.checkpoint.gguf.unpack import unpack

    shutil.rmtree(entry, ignore_errors=True)
    (staging := entry / "partial").mkdir(parents=True)
    try:
        (staging / WARNINGS).write_text(json.dumps(unpack(file, staging)))
        if _key_of(file) != entry.name:
            raise UserError(f"{file} changed while it was read. Try again once it is completely written.")
        seal(staging)
        _record_use(entry, file)
        staging.rename(entry / CHECKPOINT)
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise


def _record_use(entry: Path, file: Path) -> None:
    """Add `file` to the entry's source list. The list's modification time records when the entry was last used."""
    (entry / SOURCES).write_text(json.dumps(_unchanged_sources(entry) | {str(file): _size_and_time(file)}))


def _unchanged_sources(entry: Path) -> dict[str, list[int] | None]:
    with suppress(OSError, ValueError, TypeError):
        listed = dict(json.loads((entry / SOURCES).read_bytes()))
        return {path: found for path, found in listed.items() if found == _size_and_time(Path(path))}
    return {}


def _size_and_time(file: Path) -> list[int] | None:
    with suppress(OSError):
        return [(found := file.stat()).st_size, found.st_mtime_ns]
    return None


def _prune(root: Path) -> None:
    """Delete the entries that are long unused, and those whose source files are all deleted, changed or unknown."""
    for entry in {each.with_suffix("") for each in root.iterdir()}:
        with suppress(OSError), _lock_of(entry).acquire(blocking=False):  # filelock's Timeout is an OSError.
            if not _unchanged_sources(entry) or time.time() - (entry / SOURCES).stat().st_mtime > UNUSED_DAYS * 86_400:
                shutil.rmtree(entry, ignore_errors=True)
                entry.with_suffix(".lock").unlink()


def _lock_of(entry: Path) -> FileLock:
    return FileLock(entry.with_suffix(".lock"))


@cache
def _temporary_folder() -> tuple[Path, FileLock]:
    """Return a folder that lives as long as this process, and the lock that marks it as in use."""
    for lock_file in Path(tempfile.gettempdir()).glob(f"{TEMPORARY_PREFIX}*/owner"):
        # If the lock is free, its owner was killed.
        with suppress(OSError), FileLock(lock_file).acquire(blocking=False):
            shutil.rmtree(lock_file.parent, ignore_errors=True)
    folder = Path(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (lock := FileLock(folder / "owner", thread_local=False)).acquire()
    atexit.register(lock.release)
    return folder / "gguf", lock
