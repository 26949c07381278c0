"""An output folder that never looks finished too early, and loses neither the user's files nor its last result."""

import gc
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from relufy.errors import UserError, check_version

BOOKKEEPING = ".relufy"
RECORD_VERSION = 1
LOCKS_MAPPED_FILES = os.name == "nt"
# Inside the bookkeeping folder: files that are being written, a training run that will replace the output, and what
# a job has done so far.
STAGING, REPLACEMENT, WORK = "partial", "replacement", "work"
# A folder is a model only while it has one of these, so they are the last to arrive and the first to go.
MARKERS = ("config.json", "manifest.json")
CARD = "README.md"  # a user's own stays, and ours is then left out
# A result inherits the original's. As with the card, a user's own stay.
LICENSE_FILES = [
    f"{spelling}*"
    for name in ("license", "licence", "copying", "notice", "use_policy", "usage_policy")
    for spelling in (name.upper(), name.capitalize(), name)
]
# What a job reads, as (what it is, its path or name).
Inputs = Iterable[tuple[str, str]]


class Output:
    """A locked folder, with a record of the files that relufy wrote in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._record = path / BOOKKEEPING / "files.json"
        self._journal = path / BOOKKEEPING / "moving.json"
        self._finished = False  # Whether the job has got as far as moving its files in.

    @property
    def written(self) -> set[str]:
        return self._inside(self._read(self._record, "files")[0]) if self._record.exists() else set()

    @property
    def replacement(self) -> "Output":
        """The folder in which a long job works while the old output stays whole. `promote` ends that."""
        return Output(self.path / BOOKKEEPING / REPLACEMENT)

    def claim(self, names: Iterable[str]) -> None:
        """Record files that are about to be written."""
        written, names = self.written, set(names)
        for name in sorted(names - written):
            if (self.path / name).exists():
                raise UserError(f"{self.path / name} is in the way, and relufy did not write it. Move it elsewhere.")
        self._write(self._record, files=sorted(written | names))

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of `names` that relufy wrote, and the folders that this leaves empty."""
        written = self.written
        doomed = written & set(names)
        for name in sorted(doomed, key=_is_marker, reverse=True):
            (self.path / name).unlink(missing_ok=True)
            for folder in Path(name).parents[:-1]:
                with suppress(OSError):
                    (self.path / folder).rmdir()
        self._write(self._record, files=sorted(written - doomed))

    @contextmanager
    def staged(self, *, replace: bool = False) -> Iterator[Path]:
        """Yield a hidden folder, and move its files in once all are whole. `replace` drops all earlier output."""
        staging = self.path / BOOKKEEPING / STAGING
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        try:
            yield staging
            names = {file.relative_to(staging).as_posix() for file in staging.rglob("*") if file.is_file()}
            self._move_in(STAGING, names, replace)
        finally:
            if not self._journal.exists():
                shutil.rmtree(staging, ignore_errors=True)

    def publish(self, folder: Path) -> None:
        """Replace all earlier output with the files of a folder within `resumable`'s."""
        with self.staged(replace=True) as staging:
            staging.rmdir()
            release_mapped_files()
            folder.rename(staging)

    @contextmanager
    def resumable(self, key: str) -> Iterator[Path]:
        """Yield a hidden folder for the jobs with this `key`. It lasts until any job finishes in this output."""
        folder = self.path / BOOKKEEPING / WORK / key
        new = not folder.is_dir()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            yield folder
        except UserError:
            # A refused command leaves nothing behind, but must not delete an earlier job's work, or a finished one's.
            if new and not self._finished:
                shutil.rmtree(folder, ignore_errors=True)
                with suppress(OSError):
                    folder.parent.rmdir()
            raise

    def discard_work(self) -> None:
        """Delete all that `resumable` has kept."""
        if (root := self.path / BOOKKEEPING / WORK).exists():
            release_mapped_files()
            shutil.rmtree(root, ignore_errors=True)

    def promote(self) -> None:
        """Put the finished `replacement` in the place of all earlier output."""
        self._move_in(REPLACEMENT, self.replacement.written, replace=True)

    def finish_moving(self) -> None:
        """Carry out the journal, if there is one. Every step can be repeated, so a kill at any point loses nothing."""
        if not self._journal.exists():
            return
        folder, new, stale, replace = self._read(self._journal, "folder", "new", "stale", "replace")
        source, new = self.path / BOOKKEEPING / str(folder), self._inside(new)
        # Readers call this too, on folders from anywhere, so the journal may reach nothing outside.
        moved = {f"{BOOKKEEPING}/{folder}/{name}" for name in (*new, "any")}
        if folder not in (STAGING, REPLACEMENT) or self._inside(moved) != moved:
            raise UserError(f"{self._journal} leads outside its folder. Delete it.")
        waiting = sorted((name for name in new if (source / name).exists()), key=_is_marker)
        for name in filter(_is_marker, waiting):
            (self.path / name).unlink(missing_ok=True)
        self.remove(set(stale) - new)
        for name in waiting:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).replace(self.path / name)
        for leftover in [source, self.replacement.path] if replace else [source]:
            shutil.rmtree(leftover, ignore_errors=True)
        self._journal.unlink()

    def _move_in(self, folder: str, names: set[str], replace: bool) -> None:
        written, self._finished = self.written, True
        notices = {name for name in names if name == CARD or is_license_file(name)}
        names = names - {name for name in notices - written if (self.path / name).exists()}
        # They must be on the disk before the old ones go, in case the power fails.
        sync(self.path / BOOKKEEPING / folder / name for name in names)
        self.claim(names)
        self._write(self._journal, folder=folder, new=sorted(names), stale=sorted(written) * replace, replace=replace)
        self.finish_moving()

    def _inside(self, names: Iterable[str]) -> set[str]:
        root = self.path.resolve()
        return {name for name in names if (self.path / name).parent.resolve().is_relative_to(root)}

    @staticmethod
    def _read(path: Path, *keys: str) -> list[Any]:
        try:
            stored = json.loads(path.read_bytes())
            version, *values = (stored[key] for key in ("format_version", *keys))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise UserError(f"{path} is damaged. Choose another --out.") from error
        check_version(version, RECORD_VERSION, path)
        return values

    @staticmethod
    def _write(path: Path, **values: Any) -> None:
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps({"format_version": RECORD_VERSION, **values}))
        draft.replace(path)


def is_license_file(name: str) -> bool:
    return any(fnmatchcase(name, each) for each in LICENSE_FILES) and not name.endswith((".py", ".safetensors"))


def _is_marker(name: str) -> bool:
    return Path(name).name in MARKERS


def _lock_of(path: Path) -> FileLock:
    return FileLock(path / BOOKKEEPING / "lock")


def recover(path: Path) -> None:
    """Complete an output whose command was killed while it moved the finished files in."""
    if os.path.exists((output := Output(path))._journal):
        with suppress(Timeout), _lock_of(path).acquire(blocking=False):
            output.finish_moving()


def check_output(path: Path, inputs: Inputs, *, overwrite: bool, hint: str = "--overwrite") -> None:
    """Refuse an `--out` that writing to would harm."""
    root = path.resolve()
    for what, name in inputs:
        # A folder's files may be links that lead into --out.
        links = filter(Path.is_symlink, Path(name).iterdir()) if os.path.isdir(name) else ()
        if os.path.exists(name) and any(each.resolve().is_relative_to(root) for each in (Path(name), *links)):
            raise UserError(f"--out {path} holds the {what} ({name}). Choose another folder.")
    recover(path)
    if not path.exists():
        return
    if not path.is_dir():
        raise UserError(f"--out {path} is a file. Give a folder.")
    if all(entry.name == BOOKKEEPING for entry in path.iterdir()):
        return
    if not Output(path).written:
        raise UserError(f"--out {path} is not empty, and relufy did not write it. Choose a new or empty folder.")
    if not overwrite:
        raise UserError(f"--out {path} is not empty. Choose another folder, or pass {hint}.")


@contextmanager
def open_output(path: Path, inputs: Inputs, *, overwrite: bool, hint: str = "--overwrite") -> Iterator[Output]:
    """Check and lock `path`. A job that fails before writing anything leaves nothing behind."""
    check_output(path, inputs, overwrite=overwrite, hint=hint)
    existed = path.exists()
    try:
        (path / BOOKKEEPING).mkdir(parents=True, exist_ok=True)
        lock = _lock_of(path).acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another relufy command is writing to {path}. Wait for it, or choose another --out.") from None
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise UserError(f"Cannot write to --out {path}: {error.strerror}. Choose another folder.") from error
    output = Output(path)
    try:
        with lock:
            yield output
            output.discard_work()
    finally:
        if not output.written and not (path / BOOKKEEPING / WORK).exists():
            shutil.rmtree(path / BOOKKEEPING, ignore_errors=True)
            if not existed:
                with suppress(OSError):
                    path.rmdir()


def release_mapped_files() -> None:
    """Call this before moving or deleting files that garbage in reference cycles may still map."""
    if LOCKS_MAPPED_FILES:
        gc.collect()


def sync(files: Iterable[Path]) -> None:
    """Return once the files' contents are on the disk."""
    for path in files:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
