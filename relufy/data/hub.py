"""Lists dataset files on the Hugging Face Hub at a fixed revision, and reads them with retries during an outage."""

import io
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

from relufy.errors import JobStopped, UserError, first_line

RETRY_TIMEOUT_S = 120
RETRY_INTERVAL_S = 5
log = logging.getLogger(__name__)


def train_split(repository: str) -> list[str]:
    from datasets import load_dataset_builder

    try:
        splits = load_dataset_builder(repository).config.data_files
    except Exception as error:  # datasets re-raises the errors of the Hub client and its HTTP library.
        raise _unreadable_error(repository, error) from error
    if "train" not in splits:
        raise UserError(
            f"The data set {repository} has no train split, only {', '.join(splits)}. "
            f"Name its files, like hf://datasets/{repository}/*.parquet."
        )
    return list(splits["train"])


def matching_files(address: str) -> list[str]:
    """Return the files that match an hf:// file, folder or glob, pinned to the repository's current commit."""
    from huggingface_hub import HfApi

    try:
        place = _file_system().resolve_path(address)
        commit = HfApi().repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha
        pinned = f"{place.root.partition('@')[0]}@{commit}/{place.path_in_repo}".rstrip("/")
        found = _file_system().glob(pinned, detail=True)
        for folder in [name for name, details in found.items() if details["type"] == "directory"]:
            found |= _file_system().find(folder, detail=True)
    except Exception as error:  # The Hub client raises its own errors and those of its HTTP library.
        raise _unreadable_error(address, error) from error
    return sorted(f"hf://{name}" for name, details in found.items() if details["type"] == "file")


def total_bytes(addresses: Iterable[str]) -> int:
    """Return the total size of the files. It lists their folders, so that one request covers many files."""
    names = {address.removeprefix("hf://") for address in addresses}
    folders = {name.rpartition("/")[0] for name in names}
    entries = (entry for folder in folders for entry in _with_retries(_file_system().ls, folder))
    return sum(entry["size"] for entry in entries if entry["name"] in names)


class RemoteFile(io.RawIOBase):
    def __init__(self, address: str) -> None:
        self._address = address
        self._position = 0
        self._size = _with_retries(_file_system().size, address)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        end = min(self._position + len(buffer), self._size)
        content = _with_retries(_file_system().cat_file, self._address, start=start, end=end) if start < end else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def _with_retries(request: Callable[..., Any], address: str, **options: Any) -> Any:
    """Call `request`, retrying on failure. The Hub client gives up after about 20 s, too soon for a multi-day run."""
    started, warned = time.monotonic(), False
    while True:
        try:
            return request(address, **options)
        except Exception as error:  # The Hub client raises its own errors and those of its HTTP library.
            status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
            if status in (401, 403, 404):
                raise UserError(f"The hub refuses {address}: {' '.join(str(error).split())}") from error
            if time.monotonic() - started > RETRY_TIMEOUT_S:
                raise JobStopped(
                    f"{address} has been unreachable for {RETRY_TIMEOUT_S} s ({first_line(error)})."
                ) from error
            if not warned:
                log.warning(
                    f"{address} is unreachable ({first_line(error)}). Trying again, for up to {RETRY_TIMEOUT_S} s."
                )
            warned = True
            time.sleep(RETRY_INTERVAL_S)


def _file_system() -> Any:
    from huggingface_hub import HfFileSystem

    return HfFileSystem()  # fsspec keeps one instance, with its listings.


def _unreadable_error(name: str, error: Exception) -> UserError:
    return UserError(
        f"--data {name} is not a local file, and cannot be read from the hub ({' '.join(str(error).split())[:400]}). "
        "Give local files, or use --data self."
    )
