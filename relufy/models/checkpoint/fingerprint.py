"""Telling one model from another by what its files hold."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from relufy.errors import UserError
from relufy.models.checkpoint.file_hash import file_hash
from relufy.models.checkpoint.gguf.parts import parts_of
from relufy.models.checkpoint.location import (
    adapter_path,
    base_of,
    config_path,
    is_gguf,
    read_json_object,
    weight_files,
)


def digest(*values: object) -> str:
    """Return a short hash of values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:15]


def fingerprint(name: str) -> str:
    """Return a hash of a folder's config, weights and adapter. A hub model is known by its commit."""
    if is_gguf(name):
        return digest(*_of_weights(parts_of(Path(name))))
    config, adapter = config_path(name), adapter_path(name)
    parts = [_of_files(config, weight_files(config)) if os.path.exists(base_of(name)) else config.parent.name]
    if adapter:
        weights = sorted(adapter.parent.glob("adapter_model.*"))
        parts.append(_of_files(adapter, weights) if os.path.exists(name) else adapter.parent.name)
    return digest(*parts)


def _of_files(config: Path, weights: list[Path]) -> str:
    return digest(read_json_object(config), *_of_weights(weights))


def _of_weights(weights: list[Path]) -> list[str]:
    try:
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(file_hash, weights))
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is missing. Copy or download the model again.") from error
