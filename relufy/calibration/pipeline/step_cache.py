"""`StepCache`: a job's intermediate results on disk, so that it holds few in memory and resumes after a kill."""

import json
import math
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch

from relufy.cache import checksum, read_entry, write_entry
from relufy.formats.groups import read_group, write_group
from relufy.formats.weights import Matrix
from relufy.hardware import release_memory
from relufy.models.checkpoint.fingerprint import digest
from relufy.output import release_mapped_files, sync

Result = Mapping[str, Any]  # Each value is a tensor, a `Matrix`, or something that JSON can hold.
_JSON = "json"


@dataclass(frozen=True)
class StepCache:
    """Each result is a file with a checksum, and is computed only if that file is missing or damaged."""

    root: Path
    subfolder: Path = Path()
    _verified: set[Path] = field(default_factory=set)

    @property
    def folder(self) -> Path:
        return self.root / self.subfolder

    def within(self, key: str) -> "StepCache":
        """Return the cache for results that are valid only for this `key`."""
        return replace(self, subfolder=self.subfolder / key)

    def get(self, name: str, compute: Callable[[], Result]) -> Result:
        if not self.has(name):
            self.put(name, compute())
        return self.read(name)

    def has(self, name: str) -> bool:
        path = self.folder / name
        if path not in self._verified and path.is_file() and read_entry(*self._entry(path)) == _checksum(path):
            self._verified.add(path)
        return path in self._verified

    def put(self, name: str, result: Result) -> None:
        tensors = {key: each for key, each in result.items() if isinstance(each, torch.Tensor | Matrix)}
        others = json.dumps({key: each for key, each in result.items() if key not in tensors})
        tensors[_JSON] = torch.frombuffer(bytearray(others.encode()), dtype=torch.uint8)
        self._write(self.folder / name, lambda path: write_group(path, tensors))

    def read(self, name: str) -> Result:
        """Return a result that the cache `has`. Its tensors are memory-mapped."""
        stored: dict[str, Any] = dict(read_group(self.folder / name))
        return json.loads(stored.pop(_JSON).numpy().tobytes()) | stored

    def ensure_file(self, path: Path, write: Callable[[Path], None]) -> None:
        """Cache a file of any format in `folder`."""
        if not self.has(path.name):
            self._write(path, write)

    def discard(self, name: str) -> None:
        """Delete a result, or all the results `within` a key."""
        path = self.folder / name
        self._verified.difference_update([each for each in self._verified if each.is_relative_to(path)])
        if path.is_dir():
            release_mapped_files()
            shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Return a tensor that is backed by a temporary file, so that the OS can page it out."""
        with TemporaryFile(dir=self.root) as file:
            # Writing it out makes a full disk an OSError now, and not a SIGBUS later.
            file.write(bytes(math.prod(shape) * dtype.itemsize))
            file.flush()
            return torch.from_numpy(np.memmap(file, np.uint8, "r+")).view(dtype).view(shape)

    def _write(self, path: Path, write: Callable[[Path], None]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write(draft := self.root / "draft")
        sync([draft])
        write_entry(*self._entry(path), _checksum(draft))
        draft.replace(path)
        self._verified.add(path)
        release_memory()  # A step has just ended.

    def _entry(self, path: Path) -> tuple[Path, str]:
        """Checksums have a folder of their own, so that a folder of cached files can become a job's output."""
        return self.root / "checksums", digest(path.relative_to(self.root).as_posix())


def _checksum(path: Path) -> bytes:
    return checksum(path).to_bytes(4)
