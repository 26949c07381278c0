"""Results that are kept on disk as they are made, so that a job holds few at a time and can go on after a kill."""

import gc
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from relufy.cache import is_intact, seal
from relufy.formats.assembly import Tensors
from relufy.formats.storage import map_group


class Work:
    """Each result has a name, and is made only if it is missing or damaged."""

    def __init__(self, root: Path) -> None:
        self.root, self._verified = root, set[str]()

    def within(self, key: str) -> "Work":
        """Return a place for results that hold only as long as `key` does."""
        return Work(self.root / key)

    def tensors(self, name: str, make: Callable[[], Tensors]) -> Tensors:
        """Return them mapped."""

        def write(folder: Path) -> None:
            save_file({key: tensor.contiguous() for key, tensor in make().items()}, folder / "tensors.safetensors")

        return map_group(self.folder(name, write), "tensors")

    def value(self, name: str, make: Callable[[], Any]) -> Any:
        """Return something that JSON can hold."""

        def write(folder: Path) -> None:
            (folder / "value.json").write_text(json.dumps(make()))

        return json.loads((self.folder(name, write) / "value.json").read_bytes())

    def discard(self, folder: Path) -> None:
        """Delete a result. It loses its name first, so that half of it never passes for whole."""
        gc.collect()  # An engine is part of cycles, and Windows moves no file that it still maps.
        shutil.rmtree(bin := self.root / "discarded", ignore_errors=True)
        shutil.rmtree(folder.rename(bin))

    def folder(self, name: str, write: Callable[[Path], None]) -> Path:
        """A result is asked for many times, so its checksums are read only at the first."""
        folder = self.root / name
        if not (folder.exists() if name in self._verified else is_intact(folder)):
            for stale in folder, (draft := self.root / f"{name}.partial"):
                shutil.rmtree(stale, ignore_errors=True)
            draft.mkdir(parents=True)
            write(draft)
            seal(draft)
            draft.rename(folder)
        self._verified.add(name)
        return folder
