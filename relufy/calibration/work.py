"""Results that are kept on disk as they are made, so that a job holds few at a time and can go on after a kill."""

import gc
import shutil
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import save_file

from relufy.formats.assembly import Tensors
from relufy.formats.storage import map_group
from relufy.output import sync


class Work:
    """Each result has a name, and is made only if it is not there yet."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def tensors(self, name: str, make: Callable[[], Tensors]) -> Tensors:
        """Return them mapped."""

        def write(folder: Path) -> None:
            save_file({key: tensor.contiguous() for key, tensor in make().items()}, folder / "tensors.safetensors")

        return map_group(self.folder(name, write), "tensors")

    def discard(self, folder: Path) -> None:
        """Delete a result. It loses its name first, so that half of it never passes for whole."""
        gc.collect()  # An engine is part of cycles, and Windows moves no file that it still maps.
        shutil.rmtree(bin := self.root / "discarded", ignore_errors=True)
        shutil.rmtree(folder.rename(bin))

    def folder(self, name: str, write: Callable[[Path], None]) -> Path:
        if not (folder := self.root / name).exists():
            shutil.rmtree(draft := self.root / f"{name}.partial", ignore_errors=True)
            draft.mkdir()
            write(draft)
            sync(filter(Path.is_file, draft.iterdir()))  # If the power fails, no empty file may pass for whole.
            draft.rename(folder)
        return folder
