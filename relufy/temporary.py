"""Gives libraries a temporary folder on systems that have none, such as a container with a read-only root."""

import os
import tempfile

SHARED_MEMORY = "/dev/shm"  # Docker keeps this writable.


def ensure_temporary_folder() -> None:
    """Set a fallback temporary folder if the system has none.

    Importing torch or transformers looks one up and creates a subfolder in it, although neither writes anything there.
    """
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        tempfile.tempdir = SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else os.path.dirname(__file__)
        # This folder already exists, so torch need not create one.
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", tempfile.tempdir)
