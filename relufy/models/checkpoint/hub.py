"""Hub models that are read from a snapshot in the Hub cache: exports, and any model at a given revision."""

import os

from relufy.errors import UserError
from relufy.models.checkpoint.location import (
    CONFIG,
    MANIFEST,
    config_path,
    export_refused,
    is_export,
    is_hub_id,
    optional_file,
    weight_files,
)
from relufy.output import BOOKKEEPING, CARD, LICENSE_FILES

# Configs, weight indexes, the tokenizer's files and chat templates, and what a result inherits.
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", CARD, *LICENSE_FILES]
# A repository often has its weights in several formats, and only the first of these that it has is downloaded.
_WEIGHTS = ["model*.safetensors", "adapter_model.*", "predictors/*"], ["pytorch_model*.bin"]


def locate(name: str, revision: str | None = None, *, exports: bool = True, weights: bool = True) -> str:
    """Return a snapshot's folder, which then stands in for the name, or else the name as it is.

    Without `exports`, a Hub export is refused before its weights are downloaded.
    """
    if not is_hub_id(name):
        if revision is not None:
            raise UserError(f"--revision is for a model on the Hub, but {name} is a local path. Leave it out.")
        return name
    if revision is None and (optional_file(name, CONFIG) or not optional_file(name, MANIFEST)):
        return name
    folder = download(name, revision, _SMALL_FILES)
    commit = os.path.basename(folder)  # With it, all files agree even if the branch has just moved.
    if is_export(folder):
        if not exports:
            raise export_refused(name)
        return download(name, commit, ["*.safetensors"])
    for patterns in _WEIGHTS if weights else ():
        download(name, commit, patterns)
        if weight_files(config_path(folder)):
            break
    return folder


def download(name: str, revision: str | None, patterns: list[str]) -> str:
    """The Hub's client shows progress, resumes a dropped connection, and uses its cache when it is offline."""
    from huggingface_hub import snapshot_download

    try:
        return str(
            snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=f"{BOOKKEEPING}/*")
        )
    except Exception as error:  # The Hub client raises its own errors and those of its HTTP library.
        raise UserError(
            f"The hub did not give {name} at revision '{revision or 'main'}': {' '.join(str(error).split())}"
        ) from error
