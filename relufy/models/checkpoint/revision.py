"""A Hub model at a branch, tag or commit."""

import os

from relufy.errors import UserError
from relufy.models.checkpoint.location import config_path, public_name, weight_files

# Configs, weight indexes, and the tokenizer's files and chat templates.
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
# A repository often has its weights in several formats, and only the first of these that it has is downloaded.
_WEIGHTS = ["model*.safetensors", "adapter_model.*"], ["pytorch_model*.bin"]


def fetch_revision(name: str, revision: str, *, weights: bool = True) -> str:
    """Return the model's folder in the Hub cache, which then stands in for its name."""
    if os.path.exists(name) or public_name(name) != name:
        raise UserError(f"--revision is for a model on the Hub, but {name} is a local path. Leave it out.")
    folder = _download(name, revision, _SMALL_FILES)
    for patterns in _WEIGHTS if weights else ():
        # The folder is named by its commit, so all files agree even if the branch has just moved.
        _download(name, os.path.basename(folder), patterns)
        if weight_files(config_path(folder)):
            break
    return folder


def _download(name: str, revision: str, patterns: list[str]) -> str:
    from huggingface_hub import snapshot_download

    try:
        return str(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The Hub client raises its own errors and those of its HTTP library.
        raise UserError(
            f"The hub did not give {name} at revision '{revision}': {' '.join(str(error).split())}"
        ) from error
