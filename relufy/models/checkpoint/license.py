"""The license files and the card metadata that a result inherits from the model that it was made from."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from relufy.encoding import decode
from relufy.errors import UserError
from relufy.models.checkpoint.hub import download
from relufy.models.checkpoint.location import adapter_path, base_of, config_path, is_hub_id
from relufy.models.checkpoint.originals import find_original
from relufy.models.history import History
from relufy.output import CARD, LICENSE_FILES, is_license_file

_INHERITED_KEYS = "license*", "language", "extra_gated_*"
_MAY_LACK = "The result may lack its license, so add that before you publish it."
log = logging.getLogger(__name__)


def inherit_license(name: str, history: History, folder: Path) -> dict[str, Any]:
    """Copy the license files of the model `name` to `folder`, and return the metadata for the new card."""
    metadata, files = dict[str, Any](), dict[str, Path]()
    try:
        for source in _sources(name):
            metadata = _metadata(source / CARD) | metadata
            files |= {each.name: each for each in source.iterdir() if _is_license(each)}
    except (UserError, OSError) as error:  # A long job must not lose its result because its input has gone.
        log.warning(f"{_MAY_LACK} {error}")
    # The checkpoints of earlier releases inherited nothing, and recorded no revision.
    if history.steps and not (metadata or files or history.original_revision):
        with suppress(UserError):
            if (original := find_original(history, name)) != name:
                return inherit_license(original, replace(history, steps=()), folder)
    for file in files.values():
        shutil.copyfile(file, folder / file.name)
    return metadata


def _is_license(file: Path) -> bool:
    """Results get published, so a link counts only if it leads to another license or into the Hub's cache."""
    if not (is_license_file(file.name) and file.is_file()):
        return False
    return is_license_file(file.resolve().name) or "blobs" in file.resolve().parts


def _sources(name: str) -> Iterator[Path]:
    """Yield an adapter's folder, and then its base model's."""
    base = base_of(name)
    for model, file in (name, adapter_path(name)), (base, config_path(base)):
        if file:
            if is_hub_id(model):
                _fetch_terms(model, file.parent)
            yield file.parent


@cache
def _fetch_terms(name: str, snapshot: Path) -> None:
    try:
        download(name, snapshot.name, [CARD, *LICENSE_FILES])
    except UserError as error:
        log.warning(f"{_MAY_LACK} {error}")


def _metadata(card: Path) -> dict[str, Any]:
    from huggingface_hub import RepoCard

    if not card.is_file():
        return {}
    try:
        found = RepoCard(decode(card.read_bytes(), str(card))).data.to_dict()
    except (ValueError, yaml.YAMLError) as error:
        log.warning(f"The result's card names no license, since the metadata of {card} cannot be read: {error}")
        return {}
    return {key: value for key, value in found.items() if any(fnmatchcase(str(key), each) for each in _INHERITED_KEYS)}
