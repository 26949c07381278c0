"""A temporary folder for the libraries, on a system that has none, such as a container with a read-only root."""

import os
import tempfile

SHARED_MEMORY = "/dev/shm"  # Docker leaves it writable.


def ensure_temporary_folder() -> None:
    """Importing torch or transformers asks for one and makes a folder in it, though neither then writes there."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        tempfile.tempdir = SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else os.path.dirname(__file__)
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", tempfile.tempdir)  # This one exists already.
