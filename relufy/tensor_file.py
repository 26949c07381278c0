"""Saving a safetensors file like any other file."""

import errno
import os
import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file


def save_tensors(tensors: dict[str, torch.Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Write the tensors without copying them. The file gets the default permissions, and a failure is an OSError."""
    path.touch()  # This applies the umask. `save_file` would leave the file readable by its owner only.
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        code = int(found[1]) if (found := re.search(r"os error (\d+)", str(error))) else errno.EIO
        raise OSError(code, os.strerror(code) if found else str(error), str(path)) from error
    path.chmod(mode)
